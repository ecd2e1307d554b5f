"""What each format's bytes mean. Every product here is exact in fp32, so only a minimum can round."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from truewarp.ops.gguf_blocks.layouts import LAYOUTS, code_book
from truewarp.ops.lookup import reference as lookup

# A format's fields by name, each as int64 [blocks, bytes], and its code `book`.
Blocks = SimpleNamespace


def _split(words: Tensor, width: int, count: int, run: int = 1) -> Tensor:
    """Cut words into `count` numbers of `width` bits. Each `run` of words gives all its lowest ones first."""
    shifts = width * torch.arange(count, device=words.device)[:, None]
    return (words.unflatten(1, (-1, 1, run)) >> shifts & (1 << width) - 1).flatten(1)


def _join(numbers: Tensor, count: int, width: int = 8) -> Tensor:
    """Make one word of every `count` numbers of `width` bits, the lowest first."""
    return (numbers.unflatten(1, (-1, count)) << width * torch.arange(count, device=numbers.device)).sum(2)


def _half(pair: Tensor) -> Tensor:
    return _join(pair, 2).to(torch.int16).view(torch.float16).float()


def _weights(scales: Tensor, codes: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Give each of a block's scales and offsets an equal share of its codes."""
    products = scales[..., None] * codes.unflatten(1, (scales.shape[1], -1))
    return (products if offsets is None else products + offsets[..., None]).flatten(1)


def _q4_or_q5(blocks: Blocks, bits: int, centred: bool) -> Tensor:
    codes = _split(blocks.low, 4, 2, run=16)
    if bits == 5:
        codes = codes | _split(blocks.high, 1, 8) << 4
    if centred:
        return _weights(_half(blocks.scale), codes - 2 ** (bits - 1))
    return _weights(_half(blocks.scale), codes, _half(blocks.minimum))


def _q8_0(blocks: Blocks) -> Tensor:
    return _weights(_half(blocks.scale), blocks.low.to(torch.int8))


def _q2_k(blocks: Blocks) -> Tensor:
    scales, minimums = _split(blocks.factors, 4, 2, run=16).chunk(2, 1)
    codes = _split(blocks.low, 2, 4, run=32)
    return _weights(_half(blocks.scale) * scales, codes, -_half(blocks.minimum) * minimums)


def _q3_k(blocks: Blocks) -> Tensor:
    factors = _split(blocks.factors[:, :8], 4, 2, run=8) | _split(blocks.factors[:, 8:], 2, 4, run=4) << 4
    codes = _split(blocks.low, 2, 4, run=32) | _split(blocks.high, 1, 8, run=32) << 2
    return _weights(_half(blocks.scale) * (factors - 32), codes - 4)


def _q4_k_or_q5_k(blocks: Blocks, bits: int) -> Tensor:
    # The first four groups have their factors in six bits of a byte. The last four have what is left over.
    first, rest = blocks.factors[:, :8], _split(blocks.factors[:, 8:], 4, 2, run=4)
    halves = [half.unflatten(1, (2, 4)) for half in (first & 63, rest | first >> 6 << 4)]
    scales, minimums = torch.cat(halves, 2).unbind(1)
    codes = _split(blocks.low, 4, 2, run=32)
    if bits == 5:
        codes = codes | _split(blocks.high, 1, 8, run=32) << 4
    return _weights(_half(blocks.scale) * scales, codes, -_half(blocks.minimum) * minimums)


def _q6_k(blocks: Blocks) -> Tensor:
    codes = _split(blocks.low, 4, 2, run=64) | _split(blocks.high, 2, 4, run=32) << 4
    return _weights(_half(blocks.scale) * blocks.factors.to(torch.int8), codes - 32)


def _iq1(blocks: Blocks, scale: Tensor, factors: Tensor, high: Tensor, downwards: Tensor) -> Tensor:
    """The book holds -1, 0 and 1, and one bit moves a group of them up or down by an eighth."""
    entries = blocks.book[blocks.low | high << 8].flatten(1).unflatten(1, (downwards.shape[1], -1))
    return _weights(scale * (2 * factors + 1), (entries + (1 - 2 * downwards[..., None]) / 8).flatten(1))


def _iq1_s(blocks: Blocks) -> Tensor:
    words = _join(blocks.mixed, 2)
    return _iq1(blocks, _half(blocks.scale), words >> 12 & 7, _split(words, 3, 4), words >> 15)


def _iq1_m(blocks: Blocks) -> Tensor:
    words, nibbles = _join(blocks.mixed, 2), _split(blocks.high, 4, 2)
    scale = _half(_join(words >> 12, 2, width=4))
    return _iq1(blocks, scale, _split(words, 3, 4), nibbles & 7, nibbles >> 3)


def _signed(blocks: Blocks, indices: Tensor, signs: Tensor, factors: Tensor, unit: float) -> Tensor:
    """The book holds magnitudes, and each weight has a bit of `signs`."""
    codes = blocks.book[indices].flatten(1) * (1 - 2 * _split(signs, 1, 8))
    return _weights(_half(blocks.scale) * (2 * factors + 1) * unit, codes)


def _with_parity(sevens: Tensor) -> Tensor:
    """Add the eighth sign, which makes the number of negative weights even."""
    return sevens | _split(sevens, 1, 7).unflatten(1, (-1, 7)).sum(2) % 2 << 7


def _iq2_xxs(blocks: Blocks) -> Tensor:
    indices, words = _join(blocks.mixed, 4).unflatten(1, (-1, 2)).unbind(2)
    return _signed(blocks, _split(indices, 8, 4), _with_parity(_split(words, 7, 4)), words >> 28, 1 / 8)


def _iq2_xs(blocks: Blocks) -> Tensor:
    words = _join(blocks.mixed, 2)
    return _signed(blocks, words & 511, _with_parity(words >> 9), _split(blocks.factors, 4, 2), 1 / 8)


def _iq2_s(blocks: Blocks) -> Tensor:
    indices = blocks.low | _split(blocks.high, 2, 4) << 8
    return _signed(blocks, indices, blocks.signs, _split(blocks.factors, 4, 2), 1 / 8)


def _iq3_xxs(blocks: Blocks) -> Tensor:
    words = _join(blocks.mixed, 4)
    return _signed(blocks, blocks.low, _with_parity(_split(words, 7, 4)), words >> 28, 1 / 4)


def _iq3_s(blocks: Blocks) -> Tensor:
    indices = blocks.low | _split(blocks.high, 1, 8) << 8
    return _signed(blocks, indices, blocks.signs, _split(blocks.factors, 4, 2), 1)


def _iq4_nl(blocks: Blocks) -> Tensor:
    return _weights(_half(blocks.scale), blocks.book[_split(blocks.low, 4, 2, run=16), 0])


def _iq4_xs(blocks: Blocks) -> Tensor:
    factors = _split(blocks.factors[:, 2:], 4, 2) | _split(blocks.factors[:, :2], 2, 4) << 4
    return _weights(_half(blocks.scale) * (factors - 32), blocks.book[_split(blocks.low, 4, 2, run=16), 0])


_DECODERS: dict[str, Callable[[Blocks], Tensor]] = {
    "Q4_0": partial(_q4_or_q5, bits=4, centred=True),
    "Q4_1": partial(_q4_or_q5, bits=4, centred=False),
    "Q5_0": partial(_q4_or_q5, bits=5, centred=True),
    "Q5_1": partial(_q4_or_q5, bits=5, centred=False),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, bits=4),
    "Q5_K": partial(_q4_k_or_q5_k, bits=5),
    "Q6_K": _q6_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
}


def decode(values: Tensor, format: str, tokens: Tensor | None = None) -> Tensor:
    """Return the weights in fp32: all of them, or the rows that `tokens` name."""
    if tokens is not None:
        values = lookup.embedding(tokens, values)  # In every format, a block of zeros holds zeros.
    layout = LAYOUTS[format]
    fields = values.reshape(-1, layout.size).long().split(list(layout.fields.values()), 1)
    blocks = Blocks(book=code_book(format, values.device), **dict(zip(layout.fields, fields, strict=True)))
    return _DECODERS[format](blocks).view(
        *values.shape[:-1], values.shape[-1] // layout.size * layout.elements
    )
