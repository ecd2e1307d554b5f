// Stores each token's latent and rotary key in its row of the cache.
#include "write.cuh"

namespace truewarp {
namespace {

template <typename T>
struct Write {
  RowArray<T, 1> latent, rotary;
  RowWriter<T> writer;
};

template <typename T>
__global__ void __launch_bounds__(RowWriter<T>::kThreads) write_rows(const __grid_constant__ Write<T> write) {
  admit_next_kernel();
  await_inputs();
  const int token = blockIdx.x, channel = threadIdx.x * kRunSize;
  const bool is_latent = channel < kLatentWidth;
  const Row<T> source = is_latent ? write.latent.row(token) : write.rotary.row(token);
  const int column = is_latent ? channel : channel - kLatentWidth;
  const quantization::Run<T> run = {load(source, column), load(source, column + kPackSize)};
  write.writer.write(write.writer.place_of(token), run);
}

void write_latent(Tensor latent, Tensor rotary, Tensor slots, int block, Tensor cache, MaybeTensor scales) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    const Write<T> write{RowArray<T, 1>(latent), RowArray<T, 1>(rotary), {slots, block, cache, scales}};
    launch(write_rows<T>, latent, latent.size(0), RowWriter<T>::kThreads, write);
  };
  latent.dtype().code == kDLBfloat ? run(__nv_bfloat16{}) : run(__half{});
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_latent, write_latent);

}  // namespace truewarp
