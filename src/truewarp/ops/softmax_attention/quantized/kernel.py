"""The two products of attention's Triton loop, on a tile of a quantised cache.

A tile is (rows of codes, their stride, scales, zeros, place). The scales and zeros are each a pointer and
three strides, and the place is the keys' pages, slots and head. Only keys that are `stored` are read.
"""

import triton
import triton.language as tl

from truewarp.ops.softmax_attention.ragged import load_channels
from truewarp.ops.softmax_attention.softmax import absorb, weigh

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _load_per_key(part, place, stored):
    rows = part[0] + place[0] * part[1] + place[1] * part[2] + place[2] * part[3]
    return (tl.load(rows) if stored is None else tl.load(rows, mask=stored, other=0)).to(tl.float32)


@triton.jit
def _from_e4m3(codes):
    """GPUs before Ada have no FP8 type, so the codes come as bytes."""
    bits = codes.to(tl.int32)
    size = ((bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 1.329227995784916e36  # 2^120
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), tl.where(bits < 0x80, size, size * -1.0))


@triton.jit
def _load_nibbles(rows, stride, stored, DIM: tl.constexpr, PADDED_DIM: tl.constexpr):
    """The order is that of weight_only/packing.py."""
    pairs = load_channels(rows, stride, stored, DIM // 2, PADDED_DIM // 2)
    runs = tl.reshape(tl.join(pairs & 15, pairs >> 4), (rows.shape[0], PADDED_DIM // 32, 8, 4))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (rows.shape[0], PADDED_DIM))


@triton.jit
def _decode(tile, stored, like, DIM: tl.constexpr):
    """Return the tile as `dequantize` would, in the dtype and the padded width of `like`."""
    rows, stride, scales, zeros, place = tile
    if zeros is not None:
        steps = _load_nibbles(rows, stride, stored, DIM, like.shape[1]).to(tl.float32)
        steps -= _load_per_key(zeros, place, stored)[:, None]
    elif rows.dtype.element_ty == tl.int8:
        steps = load_channels(rows, stride, stored, DIM, like.shape[1]).to(tl.float32)
    else:
        steps = _from_e4m3(load_channels(rows, stride, stored, DIM, like.shape[1]))
    decoded = (steps * _load_per_key(scales, place, stored)[:, None]).to(like.dtype)
    if _IS_COMPILED and like.dtype != tl.float32:
        # If Triton sees that an operand was loaded as bytes, it deals the terms of each sum to the matrix
        # instructions in another order, and the bits are no longer plain attention's. This hides it.
        decoded = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [decoded], like.dtype, False, 2)
    return decoded


@triton.jit
def to_int8(x):
    """Return the codes and the scale of each row, as `quantize` does."""
    wide = x.to(tl.float32)
    # As integers, sizes keep their order and NaN comes last.
    peak = tl.max(wide.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scale = tl.where(peak < float("inf"), tl.maximum(peak * (1 / 127), 1.1754943508222875e-38), float("nan"))
    # A sum with 1.5 * 2^23 leaves the nearest integer in its low bits.
    rounded = wide * tl.div_rn(1.0, scale)[:, None] + 12582912.0
    return rounded.to(tl.int32, bitcast=True).to(tl.int8), scale


@triton.jit
def score_codes(q, int8_q, tile, stored, DIM: tl.constexpr):
    """`int8_q` is what `to_int8` made of `q`, or None."""
    if int8_q is None:
        scores = tl.dot(q, _decode(tile, stored, q, DIM).T, input_precision="ieee")
    else:
        rows, stride, scales, _, place = tile
        sums = tl.dot(int8_q[0], load_channels(rows, stride, stored, DIM, q.shape[1]).T, out_dtype=tl.int32)
        scores = sums.to(tl.float32) * _load_per_key(scales, place, stored)[None, :] * int8_q[1][:, None]
    return scores


@triton.jit
def absorb_codes(state, scores, scale, q, int8_weights, tile, stored, DIM: tl.constexpr):
    """Like `absorb`. With `int8_weights`, the weights take the values' scales and are then quantised."""
    if int8_weights is None:
        state = absorb(state, scores, _decode(tile, stored, q, DIM), scale)
    else:
        rows, stride, scales, _, place = tile
        top, mass, weights, shrink = weigh(state, scores, scale)
        codes, step = to_int8(weights * _load_per_key(scales, place, stored)[None, :])
        sums = tl.dot(codes, load_channels(rows, stride, stored, DIM, q.shape[1]), out_dtype=tl.int32)
        state = top, mass, tl.fma(sums.to(tl.float32), step[:, None], state[2] * shrink[:, None])
    return state
