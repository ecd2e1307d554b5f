"""The grouped product on any GPU. Each program finds its expert, and then is one of the dense kernel's."""

import triton
import triton.language as tl

from truewarp.ops.gemm.kernel import compute_tile


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _bounds(offsets, experts, rows, EXPERTS: tl.constexpr):
    """Return each expert's first and end row. EXPERTS is a power of two, and at least `experts`."""
    each = tl.arange(0, EXPERTS)
    firsts = tl.associative_scan(tl.load(offsets + tl.minimum(each, experts)), 0, _larger)
    firsts = tl.minimum(tl.maximum(firsts, 0), rows)
    ends = tl.minimum(tl.maximum(tl.load(offsets + tl.minimum(each + 1, experts)), firsts), rows)
    return firsts, ends


@triton.jit
def find_tile(down, offsets, experts, rows, BLOCK_M: tl.constexpr, EXPERTS: tl.constexpr):
    """Return the expert, first row and count of rows of the tile `down` from the top. Past the last, none."""
    firsts, ends = _bounds(offsets, experts, rows, EXPERTS)
    tiles = tl.cdiv(ends - firsts, BLOCK_M)
    within = down - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)
    expert = tl.max(tl.where(owns, tl.arange(0, EXPERTS), 0))
    first = tl.max(tl.where(owns, firsts + within * BLOCK_M, 0))
    count = tl.minimum(tl.max(tl.where(owns, ends, 0)) - first, BLOCK_M)
    return expert.to(tl.int64), first.to(tl.int64), count


@triton.jit(do_not_specialize=["rows", "experts"])
def grouped_linear_kernel(
    x, weight, offsets, out, rows, experts, N, K, x_strides, expert_stride, weight_strides, out_strides,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr,
):  # fmt: skip
    down, across = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    expert, first, count = find_tile(down, offsets, experts, rows, BLOCK_M, EXPERTS)
    if count > 0:
        compute_tile(
            x + first * x_strides[0], weight + expert * expert_stride, None, out + first * out_strides[0],
            0, across, count, N, K, x_strides, weight_strides, 1, out_strides,
            BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED,
        )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "experts"])
def expert_gradient_kernel(
    upstream, x, offsets, out, rows, experts, N, K, upstream_strides, x_strides, expert_stride, out_strides,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """One program sums a tile of an expert's gradient over all its rows, which are the operands' columns."""
    tiles_across = tl.cdiv(K, BLOCK_N)
    tiles = tl.cdiv(N, BLOCK_M) * tiles_across
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    firsts, ends = _bounds(offsets, experts, rows, EXPERTS)
    owns = tl.arange(0, EXPERTS) == expert
    first, count = tl.max(tl.where(owns, firsts, 0)).to(tl.int64), tl.max(tl.where(owns, ends - firsts, 0))
    compute_tile(
        upstream + first * upstream_strides[1], x + first * x_strides[1], None,
        out + expert.to(tl.int64) * expert_stride, tile // tiles_across, tile % tiles_across, N, K, count,
        upstream_strides, x_strides, 1, out_strides, BLOCK_M, BLOCK_N, BLOCK_K, False,
    )  # fmt: skip
