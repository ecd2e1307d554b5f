// Picks a tile for Hopper's sparse product, which changes only the time, and launches it.

#include "kernel.cuh"

namespace truewarp::sparse_gemm {
namespace {

struct Plan {
  void (*kernel)(Product);
  int rows, columns, threads, shared_bytes;
  // What a step takes on an H100. It serves only to rank the plans.
  int cycles;
};

template <typename Shape>
Plan plan_of(int cycles) {
  return {linear_kernel<Shape>,         Shape::kRows, Shape::kColumns, Shape::kThreads,
          sizeof(typename Shape::Ring), cycles};
}

const Plan& choose_plan(int64_t rows, int64_t columns, int multiprocessors) {
  static const Plan plans[] = {
      plan_of<Tile<16, 1, 1>>(400), plan_of<Tile<32, 1, 1>>(430),   plan_of<Tile<64, 1, 1>>(570),
      plan_of<Tile<64, 2, 1>>(900), plan_of<Tile<128, 2, 1>>(1050), plan_of<Tile<128, 2, 2>>(1800),
  };
  const auto cycles = [&](const Plan& plan) {
    return ceil_div(ceil_div(rows, plan.rows) * ceil_div(columns, plan.columns), multiprocessors) *
           plan.cycles;
  };
  return *std::min_element(std::begin(plans), std::end(plans),
                           [&](const Plan& a, const Plan& b) { return cycles(a) < cycles(b); });
}

// Describes `width` columns of a matrix of bytes, from `first` on, in boxes of `box_words` by `box_rows`.
CUtensorMap map_words(Tensor bytes, int64_t first, int64_t width, uint32_t box_words, uint32_t box_rows) {
  const DLTensor start{static_cast<char*>(bytes.data_ptr()) + first, bytes.device(), 0, {kDLUInt, 32, 1}};
  const hopper::Extent words{width / 4, 1, box_words}, rows{bytes.size(0), bytes.stride(0) / 4, box_rows};
  const auto swizzle = box_words == kTileWords ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  return hopper::tensor_map<4>(Tensor(&start), {words, rows, {1, 0, 1}, {1, 0, 1}}, swizzle);
}

bool can_load(Tensor bytes) {
  return hopper::can_map<2>(bytes,
                            {{{bytes.size(1), bytes.stride(1), 0}, {bytes.size(0), bytes.stride(0), 0}}});
}

bool linear(Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, MaybeTensor bias, Tensor out) {
  if (!can_load(x) || !can_load(weight)) return false;
  const int64_t rows = x.size(0), columns = weight.size(0), depth = x.size(1);
  const int resident = multiprocessors(out);
  const Plan& plan = choose_plan(rows, columns, resident);

  // The copy engine is slow to fill in rows beyond the edge. What a lower box leaves in shared memory reaches
  // only totals that are never stored.
  const int x_rows = std::min<int64_t>(plan.rows, rows);
  const Product product{
      map_words(x, 0, depth, kTileWords, x_rows),
      map_words(weight, 0, depth / 2, kTileWords, plan.columns),
      map_words(weight, depth / 2, depth / 8, kStepWords, plan.columns),
      Output(x_scales, weight_scales, bias, out),
      static_cast<int>(ceil_div(depth, kStep)),
      x_rows * kStep + plan.columns * 4 * (kTileWords + kStepWords),
      static_cast<int>(ceil_div(rows, plan.rows)),
      static_cast<int>(ceil_div(columns, plan.columns)),
  };
  const int blocks = std::min(product.tiles_down * product.tiles_across, resident);
  launch(plan.kernel, out, blocks, plan.threads, product, plan.shared_bytes);
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_sparse_linear, linear);

}  // namespace truewarp::sparse_gemm
