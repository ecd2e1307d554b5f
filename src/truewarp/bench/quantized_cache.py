"""Rows of attention and of writes on a quantised cache, against the same operators on a 16-bit one."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.results import Ceilings, Row
from truewarp.errors import TruewarpError
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops.kv_cache.formats import CODES, decode, empty_cache, parts_of
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.views import map_tensors

GROUP, PEER = "quantized_cache", "truewarp's bf16 cache"
_PAGE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Work:
    format: str
    phase: str
    requests: int
    keys: int
    int8_products: str | None = None

    @property
    def shape(self) -> str:
        products = f", int8 products {self.int8_products}" if self.int8_products else ""
        return f"Qwen3-8B {self.format} {self.phase} {self.requests}x{self.keys}{products}"

    @property
    def name(self) -> str:
        return f"{GROUP} {self.shape}"


JUDGED = [Work(format, "decode", 64, 4096) for format in ("int8", "fp8")]


def works() -> list[Work]:
    batches = [("decode", 1, 4096), ("decode", 8, 4096), ("decode", 64, 4096), ("prefill", 4, 4096)]
    found = [Work(format, *batch) for format, batch in itertools.product(CODES, batches)]
    found += [Work("int8", "write", 64, 1), Work("int8", "write", 4, 4096)]
    return found + [Work("int8", "prefill", 4, 4096, products) for products in ("qk", "qk_pv")]


def _decoded(cache: Quantized) -> Tensor:
    """Return a contiguous cache, as the engine's plain one is."""
    return decode(*parts_of(cache), cache.dtype).contiguous()


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    return ((ours.float() - theirs).norm() / theirs.float().norm()).item()


def measure(work: Work, device: torch.device, ceilings: Ceilings) -> Row:
    row, draw, model = Row(GROUP, work.shape), Draw(device, torch.bfloat16), QWEN3_8B
    heads, stored = (model.kv_heads, model.head_dim), work.requests * work.keys
    queries = 1 if work.phase == "decode" else work.keys
    with timing.measuring(device):
        pages = draw.permutation(stored // _PAGE_SIZE)
        slots = (pages[:, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE, device=device)).flatten()
        q = draw.normal(work.requests * queries, model.heads, model.head_dim)
        k, v = draw.normal(2, stored, *heads)
        coded = [empty_cache(work.format, (len(pages), _PAGE_SIZE, *heads), q.dtype, device) for _ in (k, v)]
        ops.write_kv(k, v, coded[0], coded[1], slots)
        plain = [_decoded(cache) for cache in coded]
        moved = 2 * (q.nbytes + coded[0].nbytes)
        options = {"int8_products": work.int8_products} if work.int8_products else {}

        function: Any
        if work.phase == "write":
            moved += k.nbytes + v.nbytes
            positions = torch.arange(stored, device=device) % work.keys
            table = ops.rope_table(work.keys, model.head_dim, device=device)
            norms = tuple(draw.normal(2, model.head_dim))
            tensors: tuple[Any, ...] = (q, k, v, positions, table)
            function = functools.partial(ops.rope_write_kv, slots=slots, norm_weights=norms)
        else:
            tensors = (q,)
            function = functools.partial(
                ops.paged_attention,
                cu_seqlens_q=torch.arange(work.requests + 1, device=device).int() * queries,
                kv_lengths=torch.full((work.requests,), work.keys, device=device).int(),
                page_table=pages.view(work.requests, -1).int(),
                max_seqlen_q=queries,
                max_seqlen_k=work.keys,
            )

        ours, theirs = function(*tensors, *coded, **options), function(*tensors, *plain)
        # Rounding to a format, or the queries and weights to int8, leaves errors of its own.
        agrees = _relative_error(ours, theirs) < 0.03 if options else torch.equal(ours, theirs)
        if not agrees or _relative_error(_decoded(coded[0]), plain[0]) > 0.15:
            raise TruewarpError(f"the result differs from that of {PEER}")

        def loop(caches: list[Any], **options: Any) -> timing.Loop:
            copies = range(timing.copies_needed(device, moved))
            sets = (map_tensors(torch.clone, (*tensors, *caches)) for _ in copies)
            return timing.loop(device, [functools.partial(function, *each, **options) for each in sets])

        row.seconds, row.peers[PEER] = timing.race(device, [loop(coded, **options), loop(plain)])
    flops = 2 * q.numel() * work.keys if work.phase == "prefill" else 0
    row.ceiling_share = (
        max(moved / ceilings.copy_bytes_per_second, flops / ceilings.matmul_flops) / row.seconds
    )
    return row
