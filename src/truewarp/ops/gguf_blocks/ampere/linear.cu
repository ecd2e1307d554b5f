#include "../product.cuh"

namespace truewarp::gguf {
namespace {

bool multiply(const Call& call) {
  return switch_format(call.format, [&](auto known) { return portably<decltype(known)>(call); });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gguf_linear, weight_only::exported<multiply>);

}  // namespace truewarp::gguf
