#include "rotate.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

void rope(Tensor q, Tensor k, Tensor positions, Tensor cos_sin, bool interleaved, Tensor q_out,
          Tensor k_out) {
  const Indices position_of(positions);
  const Rows<const float> table(cos_sin);
  const int64_t heads[] = {q.size(1), k.size(1)};
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> inputs[] = {Rows<const T>(q), Rows<const T>(k)};
    const Rows<T> outputs[] = {Rows<T>(q_out), Rows<T>(k_out)};
    parallel_for(q.size(0), 2 * (heads[0] + heads[1]) * q.size(2), [&](int64_t token) {
      const Row<const float> angles = angles_at(table, position_of[token]);
      for (int tensor = 0; tensor < 2; ++tensor) {
        for (int64_t row = token * heads[tensor]; row < (token + 1) * heads[tensor]; ++row) {
          rotate(inputs[tensor][row], angles, interleaved, outputs[tensor][row]);
        }
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope, rope);

}  // namespace truewarp
