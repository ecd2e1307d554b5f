import torch

from truewarp.ops.latent import write_latent
from truewarp.ops.latent.reference import CACHE_WIDTH, LATENT_WIDTH, ROTARY_WIDTH
from truewarp.ops.latent.rope_write import rope_write_latent
from truewarp.ops.normalization import rms_norm
from truewarp.ops.quantization import quantize
from truewarp.ops.rotary import rope, rope_table
from truewarp.ops.verification.invariance import in_any_layout
from truewarp.ops.verification.suite import BF16, FP16, Arguments, Call, Case, Comparisons, Draw, Suite
from truewarp.ops.verification.views import duplicate, map_tensors, tensors_in


def _make(draw: Draw, rows: int, heads: int, page_size: int = 16, stray: int = 0) -> Arguments:
    """The tokens are scattered over twice as many slots, and `stray` more on each side of the cache."""
    pages, context = 2 * rows // page_size + 1, 500
    return {
        "q": draw.normal(rows, heads, LATENT_WIDTH, scale=3.0),
        "latent": draw.normal(rows, LATENT_WIDTH),
        "positions": draw.integers(0, context, rows),
        "cos_sin": rope_table(context, ROTARY_WIDTH, device=draw.device),
        "cache": draw.poison(pages, page_size, CACHE_WIDTH),
        "slots": draw.permutation(pages * page_size + 2 * stray)[:rows] - stray,
    }


def _as_its_parts(call: Call) -> Comparisons:
    q, k = rms_norm(call["q"], call["q"].new_ones(LATENT_WIDTH)), call["latent"][:, None].clone()
    tails = q[..., -ROTARY_WIDTH:], k[..., -ROTARY_WIDTH:]
    rope(*tails, call["positions"], call["cos_sin"], interleaved=True, out=tails)
    q = torch.cat([q, torch.zeros_like(tails[0])], -1)
    plain = torch.ones_like(call["cache"])
    for cache in (plain, quantize(plain, "fp8", block=(1, 64)), quantize(plain, "int8")):
        fused, unfused = map_tensors(duplicate, cache), map_tensors(duplicate, cache)
        write_latent(k[:, 0], torch.zeros_like(tails[1][:, 0]), unfused, call["slots"])
        found = rope_write_latent(**call.arguments | {"cache": fused})
        yield (
            f"the parts, in {getattr(cache, 'format', q.dtype)}",
            tensors_in((found, fused)),
            tensors_in((q, unfused)),
        )


SUITE = Suite(
    rope_write_latent,
    _make,
    [
        Case("scattered", in_any_layout, typical=True, rows=19, heads=3, dtypes=BF16),
        Case("stray slots", _as_its_parts, rows=19, heads=4, page_size=7, stray=5, dtypes=(*BF16, *FP16)),
        Case(
            "many rows", _as_its_parts, small=False, rows=1100, heads=64, dtypes=(), gpu_dtypes=(*BF16, *FP16)
        ),
    ],
    writes=("cache",),
)
