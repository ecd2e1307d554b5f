"""From transformers' padded rows to packed sequences."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truewarp import ops
from truewarp.errors import InputError


@dataclass(frozen=True)
class _Packing:
    """Where the sequences lie among the [batch, columns] queries, or among the keys."""

    real: Tensor | None  # The row and column of each token that is no padding, or None if none is.
    bounds: Tensor
    longest: int

    @classmethod
    def of(cls, mask: Tensor, lengths: Tensor, device: torch.device) -> "_Packing":
        real = None if mask.all() else mask.nonzero().to(device)
        bounds = torch.cat((lengths.new_zeros(1), lengths.cumsum(0))).to(device, torch.int32)
        return cls(real, bounds, max(lengths.tolist(), default=0))

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1) if self.real is None else x[self.real.unbind(1)]

    def unpack(self, packed: Tensor, like: Tensor) -> Tensor:
        if self.real is None:
            return packed.view(like.shape)
        return like.new_zeros(like.shape).index_put_(self.real.unbind(1), packed)


class Layout:
    """The sequences of one forward. It is worked out once, on the host, and serves every layer.

    Args:
        shape: The new tokens' [batch, columns].
        past: The columns that are already in the cache.
        mask: transformers' `attention_mask`, [batch, past + columns].
        positions: transformers' `position_ids`. A sequence ends wherever they fail to rise.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        past: int,
        mask: Tensor | None,
        positions: Tensor | None,
        context_length: int,
        device: torch.device,
    ) -> None:
        key_mask = _read_mask(mask, (shape[0], past + shape[1]))
        query_mask = key_mask[:, past:]
        positions = (
            (key_mask.cumsum(1) - 1)[:, past:] if positions is None else _read_positions(positions, shape)
        )
        positions = positions.masked_fill(~query_mask, 0)
        if (outside := positions[(positions < 0) | (positions >= context_length)]).numel():
            raise InputError(f"position {int(outside[0])} is outside the model's context of {context_length}")

        rows, real_positions = query_mask.nonzero()[:, 0], positions[query_mask]
        new_row, restart = rows.diff() != 0, real_positions.diff() <= 0
        if (restart & ~new_row).any():
            if past:
                raise InputError("position_ids restart within a row, and packed rows cannot continue a cache")
            sequences = torch.cat((rows.new_zeros(1), (new_row | restart).cumsum(0)))
            query_lengths = key_lengths = sequences.bincount()
        else:
            query_lengths, key_lengths = query_mask.sum(1), key_mask.sum(1)
        self.positions = positions.flatten().to(device, torch.int32)
        self.queries = _Packing.of(query_mask, query_lengths, device)
        self.keys = _Packing.of(key_mask, key_lengths, device) if past else self.queries

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        """Attend over tensors of [batch, columns, heads, dim]. Padding sees nothing and gets zeros."""
        queries, keys = self.queries, self.keys
        packed = ops.attention(
            queries.pack(q),
            keys.pack(k),
            keys.pack(v),
            queries.bounds,
            keys.bounds,
            window=window,
            max_seqlen_q=queries.longest,
            max_seqlen_k=keys.longest,
        )
        return queries.unpack(packed, q)


def _read_mask(mask: Tensor | None, shape: tuple[int, int]) -> Tensor:
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != shape:
        found = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise InputError(
            f"attention_mask must be {list(shape)}, counting cached tokens, not {found}; "
            "custom masks are not supported, so pack sequences with position_ids"
        )
    mask = mask.cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise InputError("attention_mask must hold only 0 and 1; pack sequences with position_ids")
    return mask.bool()


def _read_positions(positions: Tensor, shape: tuple[int, int]) -> Tensor:
    if positions.shape not in (shape, (1, shape[1])) or positions.is_floating_point():
        raise InputError(
            f"position_ids must be integers of shape {list(shape)}, "
            f"not {positions.dtype} of shape {list(positions.shape)}"
        )
    return positions.cpu().expand(shape)
