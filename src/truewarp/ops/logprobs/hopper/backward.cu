// Computes a tile of logits again, and turns them into their gradients while they are still in registers.
// The bits are those of `linear` into fp32 and then `logit_gradients`, with a fifth of the memory traffic.
#include "../../gemm/hopper/choose.h"
#include "../../gemm/hopper/kernel.cuh"
#include "../../gemm/hopper/launch.cuh"
#include "../gradient.cuh"

namespace truewarp::gemm {
namespace {

// A vocabulary is always wide enough for the widest tile.
constexpr int kWidth = 256, kChunks = 1;
constexpr StageShape kShapes[] = {{kWidth, kChunks}};

struct Arguments {
  Product product;
  const RowTerms* terms;
  int first;
};

// A lane's sums lie in two rows, eight apart: in each four, two neighbours of one row and then of the other.
template <typename T>
class Gradients {
 public:
  __device__ Gradients(const Arguments& arguments, Corner corner) : arguments_(arguments) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = corner.row + 8 * half + threadIdx.x % kWarpSize / 4;
      terms_[half] = arguments.terms[min(row, arguments.product.out.rows - 1)];
    }
  }

  __device__ __forceinline__ void operator()(Corner corner, uint32_t room,
                                             float (&logits)[kWidth / 2]) const {
    const int first = arguments_.first + corner.column + threadIdx.x % 4 * 2;
    const int tokens[] = {static_cast<int>(terms_[0].token) - first,
                          static_cast<int>(terms_[1].token) - first};
    store_rounded<T, kWidth>(arguments_.product, corner, room, [&](int i) {
      const int half = i / 2 % 2, column = i / 4 * 8 + i % 2;
      return logit_gradient(terms_[half], logits[i], tokens[half] == column);
    });
  }

 private:
  const Arguments& arguments_;
  RowTerms terms_[2];
};

template <typename T>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    linear_logit_gradients(const __grid_constant__ Arguments arguments) {
  compute_tiles<T, kWidth, kChunks>(arguments.product,
                                    [&](Corner corner) { return Gradients<T>(arguments, corner); });
}

// `out` has the operands' dtype. The weight's first row is that of token `first`.
bool logit_gradients(Tensor hidden_tensor, Tensor weight_tensor, Tensor terms, int64_t first,
                     Tensor out_tensor) {
  const auto hidden = Matrix::of(hidden_tensor), weight = Matrix::of(weight_tensor),
             out = Matrix::of(out_tensor);
  if (!can_load(hidden, 1) || !can_load(weight, 1) || !is_in_pairs(out)) return false;
  const Plan plan = choose_plan(problem_of(*hidden, 1, *out), kShapes);
  const Arguments arguments{product_of(plan, *hidden, *weight, {}, *out), terms_in(terms),
                            static_cast<int>(first)};
  const bool is_bf16 = hidden_tensor.dtype().code == kDLBfloat;
  launch_plan(is_bf16 ? linear_logit_gradients<__nv_bfloat16> : linear_logit_gradients<__half>, plan,
              hidden_tensor, arguments);
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_logit_gradients, logit_gradients);

}  // namespace truewarp::gemm
