"""Lets a forward without a cache see the keys and values that a quantised cache would hand back."""

from typing import Any

import torch
from torch import Tensor

from truewarp.ops.kv_cache import write_kv
from truewarp.ops.kv_cache.formats import decode, empty_cache, parts_of


class _RoundTrip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, format: str) -> tuple[Tensor, ...]:
        caches = [empty_cache(format, (len(k), 1, *k.shape[1:]), k.dtype, k.device) for _ in (k, v)]
        write_kv(k, v, caches[0], caches[1], torch.arange(len(k), device=k.device))
        return tuple(decode(*parts_of(cache), k.dtype).squeeze(1) for cache in caches)

    @staticmethod
    def backward(ctx: Any, d_k: Tensor, d_v: Tensor) -> tuple[Tensor, Tensor, None]:
        return d_k, d_v, None


def round_trip(k: Tensor, v: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """Return `k` and `v`, [tokens, heads, dim], rounded to `format`. Gradients pass straight through."""
    return _RoundTrip.apply(k, v, format)
