#include "normalize.h"
#include "truewarp/cpu/threads.h"
#include "usual.h"

namespace truewarp {
namespace {

void normalize_rows(Tensor x, Tensor weight, double eps, double weight_offset, Tensor out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> inputs(x), weights(weight);
    const Rows<T> outputs(out);
    if (inputs.width() == 0) return;
    parallel_for(inputs.count(), 2 * inputs.width(), [&](int64_t row) {
      normalize(inputs[row], weights[row % weights.count()], eps, weight_offset, outputs[row]);
    });
  });
}

void rms_norm(Tensor x, Tensor weight, MaybeTensor second, MaybeTensor second_weight, double eps,
              double weight_offset, Tensor out, MaybeTensor second_out) {
  normalize_rows(x, weight, eps, weight_offset, out);
  if (second_out.has_value()) {
    normalize_rows(second.value(), second_weight.value(), eps, weight_offset, second_out.value());
  }
}

bool try_rms_norm(Tensor x, Tensor weight, double eps, double weight_offset, Tensor out) {
  if (!is_usual_norm(x, weight, eps, weight_offset, out)) return false;
  rms_norm(x, weight, {}, {}, eps, weight_offset, out, {});
  return true;
}

void add_rms_norm(Tensor x, Tensor residual, Tensor weight, double eps, double weight_offset, Tensor out,
                  Tensor total) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> inputs(x), residuals(residual), weights(weight), stored_totals(total);
    const Rows<T> outputs(out), totals(total);
    if (inputs.width() == 0) return;
    parallel_for(inputs.count(), 3 * inputs.width(), [&](int64_t row) {
      const Row<const T> left = inputs[row], right = residuals[row];
      const Row<T> sum = totals[row];
      for (int64_t column = 0; column < sum.width; column += kLanes) {
        store(sum, column, load(left, column) + load(right, column));
      }
      normalize(stored_totals[row], weights[row % weights.count()], eps, weight_offset, outputs[row]);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(try_rms_norm, try_rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_rms_norm, add_rms_norm);

}  // namespace truewarp
