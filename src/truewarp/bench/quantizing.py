"""Rows of `quantize`, of its fused forms, and of `dequantize`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from truewarp import ops
from truewarp.bench import timing
from truewarp.bench.operators import confirmed
from truewarp.bench.results import Ceilings, Row
from truewarp.bench.workloads import Workload, another, bytes_moved
from truewarp.models.synthetic import QWEN3_8B
from truewarp.ops.quantization import reference
from truewarp.ops.quantization.recipe import Options, check_recipe
from truewarp.ops.verification.suite import Call

EAGER, COMPILED = "torch", "torch.compile"
FEW_ROWS, MANY_ROWS = 16, 16384
# The eager peer takes dozens of launches a call, so more would take seconds to capture. Rows that few stay in
# the cache, where a model's previous kernel would have left them.
_MOST_COPIES = 32

_USUAL = "fp8 in groups of 128"
_WITHIN_ROWS: dict[str, dict[str, Any]] = {
    "int8 by row": {"format": "int8"},
    "int8 by row with zeros": {"format": "int8", "zeros": True},
    "int8 in groups of 32": {"format": "int8", "block": (1, 32)},
    "fp8 by row": {"format": "fp8"},
    _USUAL: {"format": "fp8", "block": (1, 128)},
    "fp8 in groups of 64, rotated": {
        "format": "fp8",
        "block": (1, 64),
        "hadamard": True,
        "power_of_two": True,
    },
    "fp8 with a static scale": {"format": "fp8", "scale": 0.05},
    "nvfp4": {"format": "nvfp4"},
    "mxfp4": {"format": "mxfp4"},
}
_ACROSS_ROWS: dict[str, dict[str, Any]] = {
    "fp8 in 128x128": {"format": "fp8", "block": (128, 128)},
    "fp8 by tensor": {"format": "fp8", "block": (0, 0)},
}


# Each takes seconds to compile.
_COMPILED_ROWS = [
    f"{form}, {_USUAL}, {FEW_ROWS} rows"
    for form in ("quantize 4096", "rms_norm_quantize 4096 with residual", "gated_activation_quantize 12288")
]


def workloads() -> list[Workload]:
    hidden, wide = QWEN3_8B.hidden_size, QWEN3_8B.intermediate_size
    forms: list[tuple[str, str, dict[str, Any]]] = [
        ("quantize", f"{hidden}", {"width": hidden}),
        ("quantize", f"{wide}", {"width": wide}),
        ("rms_norm_quantize", f"{hidden}", {"width": hidden}),
        ("rms_norm_quantize", f"{hidden} with residual", {"width": hidden, "added": True}),
        ("gated_activation_quantize", f"{wide}", {"width": wide}),
    ]
    found = []
    for operator, form, sizes in forms:
        recipes = _WITHIN_ROWS | (_ACROSS_ROWS if operator == "quantize" else {})
        for rows, name in [
            (FEW_ROWS, _USUAL),
            (FEW_ROWS, "int8 by row"),
            *((MANY_ROWS, name) for name in recipes),
        ]:
            found.append(
                Workload(operator, f"{form}, {name}, {rows} rows", {"rows": rows, **sizes, **recipes[name]})
            )
    for name in ("int8 by row", _USUAL, "nvfp4"):
        parameters = {"rows": MANY_ROWS, "width": hidden, **_WITHIN_ROWS[name]}
        found.append(Workload("dequantize", f"{hidden}, {name}, {MANY_ROWS} rows", parameters))
    return found


def _reference(call: Call, prepare: Callable[[Any], Any]) -> timing.Run:
    x, name = call["x"], call.suite.name
    if name == "dequantize":
        parts: Any = (x.values, x.scales, x.zeros, x.global_scales, x.format, *x.block, x.hadamard, None)
        return lambda: reference.dequantize(*parts).to(x.dtype)
    width = x.shape[-1] // (2 if name == "gated_activation_quantize" else 1)
    options = {key: value for key, value in call.arguments.items() if key in Options.__annotations__}
    own = {
        "quantize": (),
        "rms_norm_quantize": (call.arguments.get("residual"), call.arguments.get("weight"), 1e-6, 0.0),
        "gated_activation_quantize": ("silu", math.inf),
    }[name]
    recipe = check_recipe(x, width, call["format"], **options)
    return functools.partial(prepare(getattr(reference, name)), x, *own, *recipe)


def _agree(ours: Any, theirs: Any) -> bool:
    """The peers round what they produce differently, which moves some elements to the next code."""
    if isinstance(ours, torch.Tensor):
        return torch.equal(ours, theirs)
    ours = ours[0] if isinstance(ours, tuple) else ours
    parts = zip(("values", "scales", "zeros", "global_scales"), theirs, strict=False)
    other = dataclasses.replace(ours, **{name: part for name, part in parts if part is not None})
    mine = ops.dequantize(ours)
    distance = (ops.dequantize(other) - mine).norm(dim=1, dtype=torch.float32)
    allowed = 2**-3 if ours.format.endswith("fp4") else 2**-4
    return bool((distance <= allowed * mine.norm(dim=1, dtype=torch.float32)).all())


def _bytes_moved(call: Call) -> int:
    """A tensor that outgrows the cache has to be read twice to be given one scale."""
    if call.suite.name == "dequantize":
        return call["x"].nbytes + call()[0].nbytes
    return bytes_moved(call, call()) + (call.arguments.get("block") == (0, 0)) * call["x"].nbytes


def measure(workload: Workload, device: torch.device, ceilings: Ceilings) -> Row:
    row = Row(workload.operator, workload.shape)
    peers: dict[str, Callable[[Any], Any]] = {EAGER: lambda function: function}
    if workload.name in _COMPILED_ROWS:
        peers[COMPILED] = functools.cache(functools.partial(torch.compile, fullgraph=True, dynamic=False))
    with timing.measuring(device):
        call = workload.call(device)
        if "scale" in call.arguments and workload.operator != "dequantize":
            call = call.replace(scale=torch.tensor(call["scale"], device=device))
        moved = _bytes_moved(call)
        copies = min(timing.copies_needed(device, moved), _MOST_COPIES)
        calls = [call, *(another(call) for _ in range(copies - 1))]
        own = [functools.partial(call.suite.function, **each.arguments) for each in calls]

        def prepare_peer(prepare: Callable[[Any], Any]) -> timing.Loop | None:
            runs = [_reference(each, prepare) for each in calls]
            return timing.loop(device, runs) if _agree(own[0](), runs[0]()) else None

        names, loops = zip(*confirmed(row, peers.items(), prepare_peer), strict=True)
        row.seconds, *times = timing.race(device, [timing.loop(device, own), *loops])
    row.peers = dict(zip(names, times, strict=True))
    row.ceiling_share = moved / ceilings.copy_bytes_per_second / row.seconds
    return row
