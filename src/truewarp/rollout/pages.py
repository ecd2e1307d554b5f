"""The KV cache: its memory, how large it is by default, and which pages are free."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeVar

import numpy as np
import psutil
import torch

from truewarp.errors import InputError
from truewarp.models.decoder import Decoder
from truewarp.ops.kv_cache.formats import Cache, cache_in, head_bytes

# The default pool leaves the rest of the free memory to a training step and to other engines.
_SHARE_OF_FREE_MEMORY = 1 / 3

_Count = TypeVar("_Count", int, np.ndarray)


def pages_for(tokens: _Count, page_size: int) -> _Count:
    return -(-tokens // page_size)


class PagePool:
    """Hands out page numbers. A page holds the keys and values of `page_size` tokens in every layer."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.reset()

    @property
    def free(self) -> int:
        return len(self._free)

    def reset(self) -> None:
        # A stack, so pages are reused before fresh ones: on a CPU, memory never touched costs nothing.
        self._free = array("i", range(self.pages - 1, -1, -1))
        self._further_owners = Counter[int]()

    def grow(self, owned: array, tokens: int, shared: Sequence[int] = ()) -> bool:
        """Extend `owned` until it holds `tokens`. If too few pages are free, take none and return False.

        An empty `owned` may begin with `shared`, the first pages of another owner.
        """
        needed = pages_for(tokens, self.page_size) - len(owned) - len(shared)
        if needed > len(self._free):
            return False
        if shared:
            owned.extend(shared)
            self._further_owners.update(shared)
        for _ in range(needed):
            owned.append(self._free.pop())
        return True

    def release(self, owned: array) -> None:
        """Empty `owned`, and free those of its pages that have no other owner."""
        shared = list(takewhile(self._further_owners.get, owned))
        for page in shared:
            self._further_owners[page] -= 1
        self._free.extend(reversed(owned[len(shared) :]))
        del owned[:]


def default_pages(model: Decoder, page_size: int, max_batch: int, kv_dtype: str | None = None) -> int:
    """Return enough pages for a batch of full contexts, or as many as a share of free memory holds."""
    affordable = int(_free_bytes(model.device) * _SHARE_OF_FREE_MEMORY) // _page_bytes(
        model, page_size, kv_dtype
    )
    return max(1, min(affordable, max_batch * pages_for(model.config.context_length, page_size)))


def _page_bytes(model: Decoder, page_size: int, kv_dtype: str | None) -> int:
    config = model.config
    dim, dtype = config.head_dim, model.dtype
    each = head_bytes(kv_dtype, dim, dtype) if kv_dtype else dim * dtype.itemsize
    return 2 * config.layers * page_size * config.kv_heads * each


def allocate_cache(
    model: Decoder, pages: int, page_size: int, kv_dtype: str | None
) -> tuple[torch.Tensor, list[tuple[Cache, Cache]]]:
    """Return uninitialised memory, and each layer's caches of keys and of values, which are views of it."""
    config = model.config
    needed, free = pages * _page_bytes(model, page_size, kv_dtype), _free_bytes(model.device)
    if pages * page_size >= 2**31:
        raise InputError(f"{pages} pages of {page_size} tokens are too many: slots are 32-bit integers")
    if needed > free:
        raise InputError(
            f"{pages} pages of {page_size} tokens need {needed / 2**30:.1f} GiB, "
            f"and {model.device} has {free / 2**30:.1f} GiB free"
        )
    shape = (config.layers, 2, pages, page_size, config.kv_heads, config.head_dim)
    if kv_dtype is None:
        memory = torch.empty(shape, dtype=model.dtype, device=model.device)
        return memory, [(keys, values) for keys, values in memory]
    memory = torch.empty(needed, dtype=torch.uint8, device=model.device)
    whole = cache_in(memory, kv_dtype, shape, model.dtype)
    return memory, [(whole[layer][0], whole[layer][1]) for layer in range(config.layers)]


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    idle_in_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle_in_torch
