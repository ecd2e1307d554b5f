"""The arithmetic of attention in Triton, which every schedule shares.

A state is (top, mass, values) for each query row: the largest scaled score so far, in bits; the sum of
2^(score - top); and the values weighted likewise. Kernels that use these functions are compiled without
automatic fusion, so each multiply-add is fused exactly where it is written so.
"""

import triton
import triton.language as tl


@triton.jit
def segment_start(segment):
    """0, 256, 512, 1024, 2048, 3072, ...: short at first, so that a short decode still spreads out."""
    return tl.where(segment < 3, segment * 256, (segment - 2) * 1024)


@triton.jit
def segment_count(keys):
    return tl.where(keys <= 512, tl.cdiv(keys, 256), tl.cdiv(keys, 1024) + 2)


@triton.jit
def empty_state(ROWS: tl.constexpr, DIM: tl.constexpr):
    return (
        tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, DIM), tl.float32),
    )


@triton.jit
def sink_state(scores, DIM: tl.constexpr):
    """A sink is a key before all others, with a given score and a value of zero."""
    _, mass, values = empty_state(scores.shape[0], DIM)
    return scores * 1.4426950408889634, mass + 1.0, values


@triton.jit
def tanh(x):
    """Good to a few ulps. Near zero the formula by exp cancels, so Taylor's series takes over."""
    square = x * x
    series = tl.fma(square, 21844 / 6081075, -1382 / 155925)
    series = tl.fma(tl.fma(series, square, 62 / 2835), square, -17 / 315)
    series = tl.fma(tl.fma(series, square, 2 / 15), square, -1 / 3)
    decay = tl.exp2(tl.abs(x) * -2.8853900817779268)
    far = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.2, tl.fma(series * square, x, x), tl.where(x < 0, -far, far))


@triton.jit
def _base(top):
    """What exponents are taken against: a row that has seen no key would otherwise compute -inf - -inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def weigh(state, scores, scale):
    """Return the new top and mass, a tile's weights, and the factor by which the values so far shrink."""
    top, mass, _ = state
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    base = _base(new_top)
    weights = tl.exp2(tl.fma(scores, scale, -base[:, None]))
    shrink = tl.exp2(top - base)
    return new_top, tl.fma(mass, shrink, tl.sum(weights, 1)), weights, shrink


@triton.jit
def absorb(state, scores, v, scale):
    """Add a tile of keys. A row whose scores are all -inf keeps its state exactly."""
    new_top, mass, weights, shrink = weigh(state, scores, scale)
    values = state[2]
    if v.dtype == tl.float32:
        # As in the GEMM, one long chain of fp32 roundings would be too inexact.
        values = tl.fma(values, shrink[:, None], tl.dot(weights, v, input_precision="ieee"))
    else:
        values = tl.dot(weights.to(v.dtype), v, values * shrink[:, None])
    return new_top, mass, values


@triton.jit
def fold(left, right):
    """Join the state of some keys with that of the next segment. An empty side changes nothing."""
    top = tl.maximum(left[0], right[0])
    a, b = tl.exp2(left[0] - _base(top)), tl.exp2(right[0] - _base(top))
    return top, tl.fma(left[1], a, right[1] * b), tl.fma(left[2], a[:, None], right[2] * b[:, None])


@triton.jit
def finish(state):
    """Return the output and the natural log-sum-exp: zero and -inf for an empty state."""
    top, mass, values = state
    mass = tl.where(mass == 0.0, 1.0, mass)
    return values * (1.0 / mass)[:, None], tl.fma(top, 0.6931471805599453, tl.log(mass))
