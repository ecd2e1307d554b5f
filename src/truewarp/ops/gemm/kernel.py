"""The GPU's matrix product: one program to an output tile, with K summed from first to last."""

import triton
import triton.language as tl


@triton.jit
def _tile_position(rows, columns, BAND: tl.constexpr):
    """Walk down bands of rows, so that programs running together share both operands in the L2 cache."""
    band, within = tl.program_id(0) // (BAND * columns), tl.program_id(0) % (BAND * columns)
    height = tl.minimum(rows - band * BAND, BAND)
    return band * BAND + within % height, within // height


@triton.jit
def compute_tile(
    x, weight, bias, out, tile_m, tile_n, M, N, K, x_strides, weight_strides, bias_stride, out_strides,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Compute a tile of `x @ weight.T + bias`, or if TRANSPOSED of `weight @ x.T`, which has the same bits.

    Hopper's matrix instruction is 64 rows tall, so with few tokens the weights take that side.
    """
    m = tl.cast(tile_m, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.cast(tile_n, tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_block = x + m[:, None] * x_strides[0] + k.to(tl.int64)[None, :] * x_strides[1]
    weight_block = weight + n[:, None] * weight_strides[0] + k.to(tl.int64)[None, :] * weight_strides[1]

    total = tl.zeros((BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        # Zeros past K leave a sum exactly as it is, so BLOCK_K does not show in the result.
        inside = k[None, :] < K - start
        inputs = tl.load(x_block, mask=(m[:, None] < M) & inside, other=0.0)
        weights = tl.load(weight_block, mask=(n[:, None] < N) & inside, other=0.0)
        if x.dtype.element_ty == tl.float32:
            # One chain of K fp32 roundings is too inexact, so each block is summed apart. There is only
            # one fp32 tile. A plain addition would be folded back into the dot's accumulator.
            total = tl.fma(tl.dot(inputs, weights.T, input_precision="ieee"), 1.0, total)
        elif TRANSPOSED:
            total = tl.dot(weights, inputs.T, total)
        else:
            total = tl.dot(inputs, weights.T, total)
        x_block += BLOCK_K * tl.cast(x_strides[1], tl.int64)
        weight_block += BLOCK_K * tl.cast(weight_strides[1], tl.int64)

    if TRANSPOSED:
        total = total.T
    if bias is not None:
        total += tl.load(bias + n * bias_stride, mask=n < N).to(tl.float32)[None, :]
    out_block = out + m[:, None] * out_strides[0] + n[None, :] * out_strides[1]
    tl.store(out_block, total, mask=(m[:, None] < M) & (n[None, :] < N))


@triton.jit(do_not_specialize=["M"])
def linear_kernel(
    x, weight, bias, out, M, N, K, x_strides, weight_strides, bias_stride, out_strides,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    tile_m, tile_n = _tile_position(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), 8)
    compute_tile(
        x, weight, bias, out, tile_m, tile_n, M, N, K, x_strides, weight_strides, bias_stride, out_strides,
        BLOCK_M, BLOCK_N, BLOCK_K, TRANSPOSED,
    )  # fmt: skip
