#include "../product.cuh"

namespace truewarp::gguf {
namespace {

bool multiply(const Call& call) {
  return switch_format(call.format, [&](auto known) { return on_hopper<decltype(known)>(call); });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_gguf_linear, weight_only::exported<multiply>);

}  // namespace truewarp::gguf
