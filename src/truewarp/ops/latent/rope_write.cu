// What DeepSeek-V4 does between its projections and its attention. A token's first block stores its latent,
// and in each of the others a warp takes one head of the query. A lane holds one run of channels.
#include "../normalization/normalize.cuh"
#include "../rotary/rotate.cuh"
#include "write.cuh"

namespace truewarp {
namespace {

constexpr int kBlockHeads = 2, kFirstRotatedLane = (kLatentWidth - kRotaryWidth) / kRunSize;
static_assert(kLatentWidth == kWarpSize * kRunSize);

template <typename T>
struct RopeWrite {
  RowArray<T, 2> q, out;
  RowArray<T, 1> latent;
  Indices positions;
  AngleTable table;
  Norm norm;
  RowWriter<T> writer;
  int heads;
  Divisor token_blocks;
};

// A butterfly over the packs, from the farthest to the nearest, is the order in which `rms_norm` sums this
// width.
template <typename T>
__device__ __forceinline__ Packs<T, 2> normalized(const Norm& norm, const Packs<T, 2>& run) {
  const float squares =
      warp_reduce(sum_of_squares(run[0]), Sum{}) + warp_reduce(sum_of_squares(run[1]), Sum{});
  const Pack<T> ones = round_to<T>({1, 1, 1, 1, 1, 1, 1, 1});
  return norm.scaled(run, norm.scale(squares), {ones, ones});
}

template <typename T>
__global__ void __launch_bounds__(kBlockHeads* kWarpSize)
    rope_write(const __grid_constant__ RopeWrite<T> work) {
  static_assert(RowWriter<T>::kThreads == kBlockHeads * kWarpSize);
  admit_next_kernel();
  const int token = blockIdx.x / work.token_blocks, part = blockIdx.x % work.token_blocks;
  const int lane = threadIdx.x % kWarpSize, head = (part - 1) * kBlockHeads + threadIdx.x / kWarpSize;
  const bool is_query = part > 0;
  if (head >= work.heads) return;
  // The latent's second warp reads past the end, and so holds the zeros that fill the cache's row.
  const Row<T> source = is_query ? work.q.row(token, head) : work.latent.row(token);
  const int channel = (is_query ? lane : threadIdx.x) * kRunSize;
  await_inputs();
  const int64_t position = work.positions[token];
  Packs<T, 2> run = {load(source, channel), load(source, channel + kPackSize)};
  const Place place = is_query ? Place{} : work.writer.place_of(token);
  if (is_query) run = normalized(work.norm, run);
  if (lane >= kFirstRotatedLane && channel < kLatentWidth)
    run = rotated<true>(run,
                        work.table.at(position, Share<1, false>{(lane - kFirstRotatedLane) * kPackSize, 0}));
  if (!is_query) return work.writer.write(place, run);

  const Row<T> out = work.out.row(token, head);
  store(out, channel, run[0]);
  store(out, channel + kPackSize, run[1]);
  if (lane < kRotaryWidth / kPackSize) store(out, kLatentWidth + lane * kPackSize, Pack<T>{});
}

void rope_write_latent(Tensor q, Tensor latent, Tensor positions, Tensor cos_sin, Tensor slots, double eps,
                       int block, Tensor out, Tensor cache, MaybeTensor scales) {
  const int heads = q.size(1), token_blocks = 1 + ceil_div(heads, kBlockHeads);
  const auto run = [&](auto element) {
    using T = decltype(element);
    const RopeWrite<T> work{
        RowArray<T, 2>(q),    RowArray<T, 2>(out),        RowArray<T, 1>(latent),        Indices(positions),
        AngleTable(cos_sin),  Norm(kLatentWidth, eps, 0), {slots, block, cache, scales}, heads,
        Divisor(token_blocks)};
    launch(rope_write<T>, q, q.size(0) * token_blocks, kBlockHeads * kWarpSize, work);
  };
  q.dtype().code == kDLBfloat ? run(__nv_bfloat16{}) : run(__half{});
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_latent, rope_write_latent);

}  // namespace truewarp
