"""Attention over a quantised cache.

Every kernel decodes the cache as `dequantize` does and hands it to plain attention's own loop, so the two
have the same bits. Only `int8_products` changes the arithmetic.
"""

from typing import Any

from torch import Tensor

from truewarp.ops.checks import refuse_gradients
from truewarp.ops.kv_cache.formats import parts_of
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.softmax_attention.quantized.coding import INT8_PRODUCTS, Coding


def check_coding(q: Tensor, k_cache: Any, v_cache: Any, sinks: Any, int8_products: Any) -> Coding | None:
    """Return None for plain caches. The caches themselves have been checked."""
    if int8_products is not None:
        if int8_products not in INT8_PRODUCTS:
            raise ValueError(f"int8_products must be None, 'qk' or 'qk_pv', not {int8_products!r}")
        if not isinstance(k_cache, Quantized) or k_cache.format != "int8":
            raise ValueError("int8_products is only supported with caches that are Quantized in int8")
        # At a head size of 24, Triton 3.6 compiled integer products that gave wrong scores on Hopper.
        if q.shape[2] not in (64, 128):
            raise ValueError(f"int8_products supports head sizes 64 and 128, not {q.shape[2]}")
    if not isinstance(k_cache, Quantized):
        return None
    refuse_gradients(q=q, sinks=sinks)
    return Coding(*parts_of(k_cache)[1:], *parts_of(v_cache)[1:], int8_products or "")
