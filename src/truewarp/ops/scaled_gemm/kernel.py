"""The 8-bit product on any GPU: one program to an output tile. reference.py gives the arithmetic."""

import triton
import triton.language as tl

from truewarp.ops.grouped_gemm.kernel import find_tile


@triton.jit
def _widen(codes):
    """Return e4m3 codes, given as bytes, in fp16. Their bits are those of an fp16 256 times smaller."""
    bits = codes.to(tl.uint16)
    small = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), small * 256).to(tl.float16)


@triton.jit
def _sum_products(inputs, zeros, weights, earlier):
    """Return `earlier` plus int8's exact sums, or FP8's sums alone."""
    if inputs.dtype == tl.int8:
        sums = tl.dot(inputs, weights.T, earlier, out_dtype=tl.int32)
        if zeros is not None:
            sums -= zeros.to(tl.int32)[:, None] * tl.sum(weights.to(tl.int32), 1)[None, :]
    elif inputs.dtype == tl.uint8:
        sums = tl.dot(_widen(inputs), _widen(weights).T)
    else:
        sums = tl.dot(inputs, weights.T)
    return sums


@triton.jit(do_not_specialize=["rows", "experts", "weight_rows"])
def scaled_linear_kernel(
    x, x_scales, x_zeros, weight, weight_scales, bias, offsets, out, rows, experts, N, K, weight_rows,
    x_strides, x_scale_strides, zero_strides, weight_strides, weight_scale_strides, bias_stride, out_strides,
    X_GROUP: tl.constexpr, WEIGHT_GROUP: tl.constexpr, SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EXPERTS: tl.constexpr,
):  # fmt: skip
    """BLOCK_K is SPAN, unless that is 0. The weight and its scales have three strides, the expert's first."""
    down, across = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    if offsets is None:
        expert, first, count = 0, down.to(tl.int64) * BLOCK_M, rows - down * BLOCK_M
    else:
        expert, first, count = find_tile(down, offsets, experts, rows, BLOCK_M, EXPERTS)
    if count <= 0:
        return
    m, n = first + tl.arange(0, BLOCK_M), across.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    in_rows, in_columns = tl.arange(0, BLOCK_M) < count, n < N
    k = tl.arange(0, BLOCK_K).to(tl.int64)
    x_block = x + m[:, None] * x_strides[0] + k[None, :] * x_strides[1]
    weight += expert * weight_strides[0]
    weight_block = weight + n[:, None] * weight_strides[1] + k[None, :] * weight_strides[2]
    by_row = x_scales + m * x_scale_strides[0]
    by_column = weight_scales + expert * weight_scale_strides[0] + n // weight_rows * weight_scale_strides[1]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    exact = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, K, BLOCK_K):
        inside = k[None, :] < K - start
        inputs = tl.load(x_block, mask=in_rows[:, None] & inside, other=0.0)
        weights = tl.load(weight_block, mask=in_columns[:, None] & inside, other=0.0)
        group = tl.cast(start // X_GROUP if X_GROUP else 0, tl.int64)
        zeros = None
        if x_zeros is not None:
            zeros = tl.load(x_zeros + m * zero_strides[0] + group * zero_strides[1], mask=in_rows)
        sums = _sum_products(inputs, zeros, weights, exact)
        if SPAN:
            scale = tl.full((1, 1), 1.0, tl.float32)
            if X_GROUP:
                scale = scale * tl.load(by_row + group * x_scale_strides[1], mask=in_rows)[:, None]
            if WEIGHT_GROUP:
                further = tl.cast(start // WEIGHT_GROUP, tl.int64) * weight_scale_strides[2]
                scale = scale * tl.load(by_column + further, mask=in_columns)[None, :]
            total = tl.fma(sums.to(tl.float32), tl.broadcast_to(scale, (BLOCK_M, BLOCK_N)), total)
        else:
            exact = sums
        x_block += BLOCK_K * tl.cast(x_strides[1], tl.int64)
        weight_block += BLOCK_K * tl.cast(weight_strides[2], tl.int64)

    if not SPAN:
        total = exact.to(tl.float32)
    if not X_GROUP:
        total *= tl.load(by_row, mask=in_rows)[:, None]
    if not WEIGHT_GROUP:
        total *= tl.load(by_column, mask=in_columns)[None, :]
    if bias is None:
        total += 0.0
    else:
        total += tl.load(bias + n * bias_stride, mask=in_columns).to(tl.float32)[None, :]
    out_block = out + m[:, None] * out_strides[0] + n[None, :] * out_strides[1]
    tl.store(out_block, total, mask=in_rows[:, None] & in_columns[None, :])
