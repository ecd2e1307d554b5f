"""Attention under a sliding window and under interval masks, against compiled FlexAttention."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import _close, confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops.verification.suite import Draw

GROUP, PEER = "masked_attention", "FlexAttention"
WINDOW, DOCUMENTS, PREFIX = "window of 1024", "packed documents", "prefix-LM"

_WINDOW_KEYS = 1024
_DOCUMENT_TOKENS = (128, 2048)


class Work(NamedTuple):
    mask: str
    tokens: int

    @property
    def shape(self) -> str:
        return f"Qwen3-8B {self.mask}, 1x{self.tokens}"

    @property
    def name(self) -> str:
        return f"{GROUP} {self.shape}"


def works() -> list[Work]:
    return [Work(mask, tokens) for tokens in (4096, 16384) for mask in (WINDOW, DOCUMENTS, PREFIX)]


def _ranges(work: Work, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return where each query's keys start and end. A prefix is a quarter of the sequence."""
    position = torch.arange(work.tokens, device=device, dtype=torch.int32)
    if work.mask == WINDOW:
        return (position + 1 - _WINDOW_KEYS).clamp(min=0), position + 1
    if work.mask == PREFIX:
        return torch.zeros_like(position), (position + 1).clamp(min=work.tokens // 4)
    source = random.Random(0)
    lengths = [source.randint(*_DOCUMENT_TOKENS) for _ in range(work.tokens // _DOCUMENT_TOKENS[0])]
    firsts = position.new_tensor([0, *itertools.accumulate(lengths)])
    return firsts[torch.bucketize(position, firsts, right=True) - 1], position + 1


def _flex(work: Work, starts: Tensor, ends: Tensor) -> Callable[..., Tensor]:
    """The block mask is built here, outside the timing. A window's is arithmetic, and reads no memory."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def in_window(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < _WINDOW_KEYS)

    def in_range(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= starts[query]) & (key < ends[query])

    seen = in_window if work.mask == WINDOW else in_range
    blocks = create_block_mask(seen, None, None, work.tokens, work.tokens, device=starts.device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(*heads: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in heads)
        out: Any = compiled(q, k, v, block_mask=blocks, enable_gqa=True)
        return out[0].transpose(0, 1)

    return attend


def measure(work: Work, device: torch.device, ceilings: Ceilings) -> Row:
    row, model, draw = Row(GROUP, work.shape), QWEN3_8B, Draw(device, torch.bfloat16)
    heads = (model.heads, model.kv_heads, model.kv_heads)
    with timing.measuring(device):
        starts, ends = _ranges(work, device)
        bounds = starts.new_tensor([0, work.tokens])
        mask: dict[str, Any] = {"key_ranges": torch.stack([starts, ends], 1), "causal": False}
        if work.mask == WINDOW:
            mask = {"window": _WINDOW_KEYS}
        ours = functools.partial(ops.attention, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **mask)
        copies = timing.copies_needed(device, 2 * work.tokens * sum(heads) * model.head_dim)
        inputs = [[draw.normal(work.tokens, count, model.head_dim) for count in heads] for _ in range(copies)]

        def loop(attend: Callable[..., Tensor]) -> timing.Loop:
            return timing.loop(device, [functools.partial(attend, *each) for each in inputs])

        def prepare(peer: Callable[..., Tensor]) -> timing.Loop | None:
            return loop(peer) if _close((ours(*inputs[0]),), (peer(*inputs[0]),)) else None

        ((_, theirs),) = confirmed(row, [(PEER, _flex(work, starts, ends))], prepare)
        row.seconds, row.peers[PEER] = timing.race(device, [loop(ours), theirs])
        flops = 4 * int((ends - starts).sum()) * model.heads * model.head_dim
    row.ceiling_share = flops / ceilings.matmul_flops / row.seconds
    return row
