// A cluster takes a row. A sample gives a floor that somewhat more than k scores should reach, one pass
// shortlists those, and the exact cut is found among them. A floor that proves too high costs more passes,
// and never changes the result.
#include "radix.cuh"
#include "shortlist.cuh"

namespace truewarp::selection {
namespace {

// With the rest, these fit in the 64 KB of shared memory that every device allows.
constexpr int kNotes = 7168;

template <typename T>
struct Arguments {
  Rows<T> scores;
  Indices lengths;
  Rows<int32_t> out;
  int warp_notes;
};

// Every block of a cluster draws the same sample, a pack for each thread, and so finds the same floor.
template <typename T>
__device__ __forceinline__ float guess_floor(const Row<T>& row, uint32_t k, Selector<T>& selector) {
  const uint32_t packs = static_cast<uint32_t>(row.width) / kPackSize;
  if (packs <= blockDim.x || k >= row.width) return kLowestScore;
  // The jitter keeps the sample from falling in step with a pattern in the scores.
  const uint32_t jitter = threadIdx.x * 0x9E3779B1u >> 16;
  const uint32_t fraction = (threadIdx.x << 16 | jitter) << (__clz(blockDim.x) - 15);
  const Floats sample = widen(load(row, __umulhi(fraction, packs) * kPackSize));
  uint32_t keys[kPackSize];
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) keys[i] = Keys<T>::of(sample[i]);
  const float expected = __fdividef(static_cast<float>(k) * blockDim.x, packs);
  const uint32_t with_margin = expected + 4 * expected * rsqrtf(expected) + kPackSize;
  Cut cut{kLowestScore};
  selector.template find_cut<false>(kLowestScore, with_margin, with_margin / 8, cut, [&](auto visit) {
#pragma unroll
    for (uint32_t key : keys) visit(key);
  });
  return cut.score;
}

__device__ __forceinline__ int warps_in_cluster() { return Cluster::size() * blockDim.x / kWarpSize; }
__device__ __forceinline__ int warp_in_cluster() {
  return (Cluster::rank() * blockDim.x + threadIdx.x) / kWarpSize;
}

// Counts the scores above the cut in the low half, and those that equal it in the high half.
template <typename Count, int kCount>
__device__ __forceinline__ Count tally(const Run<kCount>& run, float cut) {
  Count count = 0;
#pragma unroll
  for (float score : run.scores) count += score > cut ? 1 : score == cut ? Count{1} << 4 * sizeof(Count) : 0;
  return count;
}

template <typename T>
__device__ __forceinline__ void write_kept(const Shortlist<T>& shortlist, Cut cut, const Row<int32_t>& out) {
  __shared__ uint64_t of_warp[kMaxClusterSize * kMaxThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = warp_in_cluster();
  uint64_t own = 0, earlier = 0;
  shortlist.for_each_run([&](const auto& run) { own += tally<uint64_t>(run, cut.score); });
  own = warp_reduce(own, Sum{});
  if (lane < Cluster::size()) *Cluster::in_block(lane, &of_warp[warp]) = own;
  Cluster::sync();
#pragma unroll 1
  for (int other = lane; other < warp; other += kWarpSize) earlier += of_warp[other];
  earlier = warp_reduce(earlier, Sum{});

  uint32_t earlier_above = earlier, earlier_ties = earlier >> 32;
  shortlist.for_each_run([&](const auto& run) {
    const Prefix<uint32_t> step = warp_prefix(tally<uint32_t>(run, cut.score));
    uint32_t above = earlier_above + (step.before & 0xFFFF), ties = earlier_ties + (step.before >> 16);
    uint32_t column = run.column;
#pragma unroll
    for (float score : run.scores) {
      if (score > cut.score || (score == cut.score && ties < cut.ties))
        out[above + min(ties, cut.ties)] = column;
      above += score > cut.score;
      ties += score == cut.score;
      ++column;
    }
    earlier_above += step.total & 0xFFFF;
    earlier_ties += step.total >> 16;
  });
  if (warp != warps_in_cluster() - 1) return;
  for (int64_t place = earlier_above + min(earlier_ties, cut.ties) + lane; place < out.width;
       place += kWarpSize)
    out[place] = -1;
}

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, 1) select(const __grid_constant__ Arguments<T> arguments) {
  extern __shared__ Note notes[];
  __shared__ typename Selector<T>::Shared shared;
  admit_next_kernel();
  Selector<T> selector(shared);
  const uint32_t k = arguments.out.width();
  Row<T> row = arguments.scores[Cluster::index()];
  await_inputs();
  row.width = clamp(arguments.lengths[Cluster::index()], 0, row.width);
  Shortlist<T> shortlist(row, warp_in_cluster(), warps_in_cluster(),
                         notes + threadIdx.x / kWarpSize * arguments.warp_notes, arguments.warp_notes);

  Cut cut{kLowestScore, kAllTies};
  for (float floor = guess_floor(row, k, selector);; floor = kLowestScore) {
    shortlist.collect(floor);
    __syncthreads();
    const bool found = selector.template find_cut<true>(floor, k, 0, cut, [&](auto visit) {
      shortlist.for_each_run([&](const auto& run) {
#pragma unroll
        for (float score : run.scores) visit(Keys<T>::of(score));
      });
    });
    if (found || floor == kLowestScore) break;
  }
  write_kept(shortlist, cut, arguments.out[Cluster::index()]);
}

void top_k(Tensor scores, MaybeTensor lengths, int64_t /*k*/, Tensor out) {
  switch_float(scores, [&](auto element) {
    using T = decltype(element);
    const int64_t width = scores.size(-1), rows = Rows<int32_t>(out).count();
    const int threads = std::max(power_of_two_for(width / 32, kMaxThreads), Selector<T>::kDigits);
    // A block's share must be long enough to repay the cluster's barriers.
    int cluster = power_of_two_for(width / (32 * threads), largest_cluster(select<T>, scores));
    while (cluster > 1 && cluster * rows > multiprocessors(scores)) cluster /= 2;
    const Arguments<T> arguments{
        Rows<T>(scores), lengths.has_value() ? Indices(lengths.value()) : Indices(NumberOrTensor(width)),
        Rows<int32_t>(out), kNotes * kWarpSize / threads};
    launch(select<T>, scores, rows * cluster, threads, arguments, kNotes * sizeof(Note), cluster);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(top_k, top_k);

}  // namespace truewarp::selection
