// Chooses the dp4a kernel's tile, which changes only the time.
#include "dp4a_kernel.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::scaled_gemm::dp4a {
namespace {

// With few rows the weights' reading is all that counts: narrow tiles fill the device, and long steps keep
// enough bytes on their way.
using FewestRows = Tile<4, 32, 1, 1, 512>;
using FewRows = Tile<4, 32, 4, 1, 512>;
using SomeRows = Tile<8, 16, 4, 4, 256>;
using ManyRows = Tile<16, 16, 8, 4, 128>;

template <typename Shape>
void run(Product product, const MaybeTensor& offsets, bool has_spans, Tensor out) {
  const int64_t across = ceil_div(product.columns, Shape::kColumns);
  int64_t tiles;
  if (offsets.has_value()) {
    product.groups = Groups(offsets.value(), product.rows, Shape::kRows, across);
    tiles = product.groups.most_tiles();
  } else {
    product.tiles_down = ceil_div(product.rows, Shape::kRows);
    tiles = product.tiles_down * across;
  }
  launch(has_spans ? multiply<Shape, true> : multiply<Shape, false>, out, tiles, Shape::kThreads, product);
}

void linear(Tensor x, Tensor x_scales, MaybeTensor x_zeros, Tensor weight, Tensor weight_scales,
            MaybeTensor bias, MaybeTensor offsets, int x_group, int weight_rows, int weight_group,
            Tensor out) {
  constexpr int64_t kMaxSize = 1 << 30;
  const int64_t rows = out.size(0), columns = out.size(1);
  if (std::max({rows, columns, x.size(1)}) > kMaxSize)
    TVM_FFI_THROW(ValueError) << "an int8 product may have 2^30 rows and columns on this GPU";
  if (rows == 0 || columns == 0) return;
  const int span = span_of(is_fp8(x), x_group, weight_group);
  const Product product{Codes(x),
                        Codes(weight),
                        Scales(x_scales, x_zeros, weight_scales, x_group, weight_rows, weight_group),
                        AnyFloats(bias),
                        AnyFloats(out),
                        static_cast<int>(rows),
                        static_cast<int>(columns),
                        span - 1u,
                        offsets.has_value(),
                        {}};
  const bool has_spans = span > 0 || x_zeros.has_value();

  const int64_t experts = offsets.has_value() ? std::max<int64_t>(weight.size(0), 1) : 1;
  // Experts' loads are uneven, and each further tile reads the expert's weights again.
  const int64_t usual_rows = experts > 1 ? ceil_div(3 * rows, 2 * experts) : rows;
  const auto fills_device = [&](int tile_rows, int tile_columns) {
    return ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns) >= multiprocessors(out);
  };
  if (usual_rows <= FewestRows::kRows) return run<FewestRows>(product, offsets, has_spans, out);
  if (usual_rows <= FewRows::kRows || !fills_device(SomeRows::kRows, SomeRows::kColumns))
    return run<FewRows>(product, offsets, has_spans, out);
  if (usual_rows <= 3 * SomeRows::kRows || !fills_device(ManyRows::kRows, ManyRows::kColumns))
    return run<SomeRows>(product, offsets, has_spans, out);
  run<ManyRows>(product, offsets, has_spans, out);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(dp4a_scaled_linear, linear);

}  // namespace truewarp::scaled_gemm::dp4a
