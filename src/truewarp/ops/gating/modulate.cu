// A block takes one row. Diffusion models' widths, such as 3,072 and 5,120, would leave much of a team of a
// power of two idle, so it has just the warps that the width needs.
#include "../activation/activate.cuh"
#include "squares.cuh"

namespace truewarp {
namespace {

// Loading the modulation along with x saves a trip to memory, but takes registers. Of blocks larger than
// this, too few would then run at once.
constexpr int kMaxEarlyThreads = 256;

template <typename T>
struct Job {
  Norm norm;
  Rows<T> x, scale, shift, gate, out;
};

// A butterfly within each warp, then one over the warps. It may be called once in a kernel.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float of_warp[kMaxThreads / kWarpSize];
  value = warp_reduce(value, Sum{});
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? of_warp[lane] : 0.0f, Sum{});
}

template <typename T>
__device__ __forceinline__ float sigmoid(float x) {
  return sizeof(T) == 2 ? fast_reciprocal(1.0f + fast_exp2(x * -kLog2E)) : 1.0f / (1.0f + expf(-x));
}

template <typename T>
struct Modulation {
  HeldPacks<T> scale, shift, gate;

  __device__ HeldPacks<T> apply(HeldPacks<T> x, float inverse_rms) const {
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      Floats values = widen(x[pack]);
      const Floats scales = widen(scale[pack]), shifts = widen(shift[pack]), gates = widen(gate[pack]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float update = fmaf(values[i] * inverse_rms, 1.0f + scales[i], shifts[i]);
        values[i] = fmaf(sigmoid<T>(gates[i]), update, values[i]);
      }
      x[pack] = round_to<T>(values);
    }
    return x;
  }
};

template <typename T, bool kWhole, bool kEarly>
__global__ void __launch_bounds__(kMaxThreads) modulate_row(const __grid_constant__ Job<T> job) {
  using Own = Share<kHeldPacks, kWhole>;
  admit_next_kernel();
  const uint32_t row = blockIdx.x;
  const Own share{static_cast<int>(threadIdx.x) * kPackSize, static_cast<int>(blockDim.x) * kPackSize};
  Row<T> x = job.x[row], scale = job.scale[row], shift = job.shift[row], gate = job.gate[row],
         out = job.out[row];
  scale.width = shift.width = gate.width = out.width = x.width;
  const auto modulation = [&](Own part) {
    return Modulation<T>{part.load(scale), part.load(shift), part.load(gate)};
  };
  await_inputs();
  const HeldPacks<T> held = share.load(x);
  const Modulation<T> early = kEarly ? modulation(share) : Modulation<T>{};
  if (kEarly) scheduling_fence();

  const float inverse_rms = job.norm.scale(block_sum(own_squares(share, held, x)));
  share.store(out, (kEarly ? early : modulation(share)).apply(held, inverse_rms));
#pragma unroll 1
  for (Own rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
    rest.store(out, modulation(rest).apply(rest.load(x), inverse_rms));
}

void modulate(Tensor x, Tensor scale, Tensor shift, Tensor gate, double eps, Tensor out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const int64_t width = x.size(-1);
    const Job<T> job{Norm(width, eps, 0.0), Rows<T>(x),    Rows<T>(scale),
                     Rows<T>(shift),        Rows<T>(gate), Rows<T>(out)};
    const int64_t needed = ceil_div(width, kHeldPacks * kPackSize * kWarpSize) * kWarpSize;
    const bool whole =
        in_whole_packs(job.x, job.scale, job.shift, job.gate, job.out) && needed <= kMaxThreads;
    const auto kernel = !whole                       ? modulate_row<T, false, false>
                        : needed <= kMaxEarlyThreads ? modulate_row<T, true, true>
                                                     : modulate_row<T, true, false>;
    launch(kernel, x, job.x.count(), clamp(needed, kWarpSize, kMaxThreads), job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(modulate, modulate);

}  // namespace truewarp
