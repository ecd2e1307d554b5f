import torch

from truewarp.ops.activation import gated_activation
from truewarp.ops.checks import FLOATS
from truewarp.ops.gating import gated_rms_norm, modulate
from truewarp.ops.normalization import rms_norm
from truewarp.ops.verification.invariance import in_any_batch, in_any_layout
from truewarp.ops.verification.suite import Arguments, Call, Case, Comparisons, Draw, Suite

_MODULATION = ("scale", "shift", "gate")
# A CPU runs the references, whose bits depend on the shapes and strides.
_ON_GPUS: Arguments = {"dtypes": (), "gpu_dtypes": FLOATS}


def _heads(
    draw: Draw, rows: int, heads: int, dim: int, per_head: bool = False, size: float = 2.0, eps: float = 1e-6
) -> Arguments:
    return {
        "x": draw.normal(rows, heads, dim, scale=size),
        "gate": draw.normal(rows, heads, dim, scale=3.0),
        "weight": draw.normal(heads, dim) if per_head else draw.normal(dim),
        "eps": eps,
    }


def _tokens(
    draw: Draw, rows: int, width: int, samples: int = 0, size: float = 2.0, eps: float = 1e-6
) -> Arguments:
    """With `samples`, each has `rows` tokens that share their modulation."""
    x = draw.normal(*[samples] * (samples > 0), rows, width, scale=size)
    shape = (samples, 1, width) if samples else x.shape
    return {"x": x, **{name: draw.normal(*shape, scale=2.0) for name in _MODULATION}, "eps": eps}


def _fused_or_not(call: Call) -> Comparisons:
    normed = rms_norm(call["x"], call["weight"], call["eps"])
    yield "separate steps", (gated_activation(torch.cat([call["gate"], normed], -1)),), call()


def _shared_or_repeated(call: Call) -> Comparisons:
    shared = call()
    for names in (_MODULATION, _MODULATION[:1]):
        repeated = call.map(lambda tensor: tensor.expand_as(call["x"]).contiguous(), names)
        yield f"{', '.join(names)} for each token", repeated(), shared


_NORMS = [
    Case("heads of 128", typical=True, rows=19, heads=4, dim=128),
    Case("a weight for each head", rows=19, heads=3, dim=77, per_head=True),
    Case("near eps", rows=19, heads=3, dim=64, size=0.01, eps=1e-4),
    Case("squares that overflow fp16", rows=19, heads=3, dim=64, size=3000.0),
    *(
        Case(
            f"views of {dim}",
            in_any_layout,
            _fused_or_not,
            **_ON_GPUS,
            rows=5,
            heads=3,
            dim=dim,
            per_head=True,
        )
        for dim in (77, 128, 1032, 16392)
    ),
    Case("many rows", in_any_batch, _fused_or_not, small=False, **_ON_GPUS, rows=4099, heads=4, dim=128),
]
_MODULATIONS = [
    Case("by token", typical=True, rows=19, width=1152),
    Case("by sample", rows=7, width=333, samples=3),
    Case("near eps", rows=19, width=264, size=0.01, eps=1e-4),
    Case("squares that overflow fp16", rows=19, width=264, size=3000.0),
    *(
        Case(
            f"views of {width}",
            in_any_layout,
            _shared_or_repeated,
            **_ON_GPUS,
            rows=5,
            width=width,
            samples=3,
        )
        for width in (77, 3072, 16384, 32776)
    ),
    Case("many rows", in_any_batch, small=False, **_ON_GPUS, rows=4099, width=1152),
]
SUITES = [
    Suite(gated_rms_norm, _heads, _NORMS, per_row=("x", "gate"), in_place=("x",)),
    Suite(modulate, _tokens, _MODULATIONS, per_row=("x", *_MODULATION), in_place=("x",)),
]
