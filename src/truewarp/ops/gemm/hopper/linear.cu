// Takes the calls that Hopper's kernel can serve. The others go to Triton's, which gives the same bits.
#include <tvm/ffi/string.h>

#include <map>

#include "choose.h"
#include "launch.cuh"

namespace truewarp::gemm {
namespace {

// Choosing weighs 80 plans, and a model asks the same few questions in every layer.
const Plan& remembered_plan(const Problem& problem) {
  constexpr size_t kMaxPlans = 4096;
  thread_local std::map<std::array<int64_t, 6>, Plan> plans;
  const auto& [rows, columns, depth, halves, sliceable, multiprocessors] = problem;
  const std::array<int64_t, 6> key{rows, columns, depth, halves, sliceable, multiprocessors};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMaxPlans) plans.clear();
  return plans.emplace(key, choose_plan(problem)).first->second;
}

bool multiply(Tensor x_tensor, Tensor weight_tensor, const MaybeTensor& bias, int halves, Tensor out_tensor) {
  const auto x = Matrix::of(x_tensor), weight = Matrix::of(weight_tensor), out = Matrix::of(out_tensor);
  if (!can_load(x, 1) || !can_load(weight, halves) || !is_in_pairs(out)) return false;
  if (bias.has_value() && !is_in_pairs(Matrix::of(bias.value()))) return false;

  run(remembered_plan(problem_of(*x, halves, *out)), *x, *weight, bias, *out);
  return true;
}

bool linear(Tensor x, Tensor weight, MaybeTensor bias, bool /*fp32_out*/, Tensor out) {
  return multiply(x, weight, bias, 1, out);
}

bool gated_linear(Tensor x, Tensor weight, MaybeTensor bias, tvm::ffi::String kind, Tensor out) {
  return kind == "silu" && multiply(x, weight, bias, 2, out);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_linear, linear);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_gated_linear, gated_linear);

}  // namespace truewarp::gemm
