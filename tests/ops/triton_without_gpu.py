"""Runs the Triton launchers on CPU tensors.

The modes are `interpret OPERATOR`, `differentiate attention` and `compile CAPABILITY`. They change Triton
for the whole process, so tests run this as a program. It prints a JSON list.
"""

import dataclasses
import json
import os
import pkgutil
import re
import sys

MODE, SUBJECT = sys.argv[1:]
os.environ["TRITON_INTERPRET"] = str(int(MODE != "compile"))

import torch  # noqa: E402
import triton  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

from truewarp import ops  # noqa: E402
from truewarp.ops import dispatch, gpu  # noqa: E402
from truewarp.ops.grouped_gemm import launch as grouped_launch  # noqa: E402
from truewarp.ops.kv_cache.formats import empty_cache  # noqa: E402
from truewarp.ops.softmax_attention import backward  # noqa: E402
from truewarp.ops.softmax_attention.masks import Masks  # noqa: E402
from truewarp.ops.verification import accuracy, gradients, trials  # noqa: E402
from truewarp.ops.verification.suite import Draw  # noqa: E402


def route_to_triton(capability):
    gpu.describe = lambda device: gpu.Gpu(multiprocessors=132, is_hopper=capability == 90)
    dispatch.Operator._find_kernel = lambda operator, device: pkgutil.resolve_name(operator._triton)


def shortened(trial):
    """The interpreter manages some tens of tiles a second, so an attention case keeps only a few requests."""
    requests = trial.case.parameters.get("requests")
    if requests is None or "prompts" in trial.case.parameters:
        return {}
    if trial.dtype == torch.float32:
        return {"requests": [(1, 300), (5, 5)]}
    return {"requests": requests if len(requests) <= 4 else [requests[1], requests[2], requests[4]]}


def prepare_interpreter():
    from triton.runtime import interpreter

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    # Checking every index sum for overflow doubles the time, and only reports anything in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    route_to_triton(90)


def interpret(operator):
    prepare_interpreter()
    for trial in trials.trials("cpu"):
        # The interpreter miscomputes bf16.
        wanted = trial.dtype == torch.float16 or (trial.dtype == torch.float32 and trial.case.typical)
        wanted &= trial.case.parameters.get("form") != "recurrent"  # That kernel is CUDA C++.
        if trial.suite.name == operator and trial.case.small and wanted:
            call = trial.call(**shortened(trial))
            outputs = zip(call(), accuracy.plain(call), accuracy.exact(call), strict=True)
            yield {"case": str(trial), "faults": [accuracy.judge(*output)[1] for output in outputs]}


def differentiate(operator):
    prepare_interpreter()
    dispatch.Operator._find_backward = lambda operator, device: pkgutil.resolve_name(
        operator.backward.function
    )
    suite = trials.suites()[operator]
    batches = {
        "causal": {"requests": [(3, 0), (9, 4), (0, 5), (70, 200)], "heads": (4, 2)},
        "sharp": {"requests": [(40, 40)], "heads": (2, 1), "scale": 3.0},
        "non-causal": {"requests": [(3, 0), (25, 70)], "heads": (3, 1), "causal": False},
        "shared": {"requests": [(2, 2), (70, 70), (5, 9), (9, 3)], "heads": (3, 1), "prompts": [1, 4]},
    }
    for name, batch in batches.items():
        call = suite.call(Draw("cpu", torch.float16), dim=24, **batch)
        # Rows before the first request, and after the last, belong to none.
        for offsets, tensors in (("cu_seqlens_q", "q"), ("cu_seqlens_k", "kv")):
            call = call.map(lambda x: torch.cat([x[:2], x, x[:3]]), [*tensors]).map(
                lambda x: x + 2, [offsets]
            )
        yield {"case": name, "faults": list(gradients.faults(call))}


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_for(capability):
    compiled = []

    def compile_only(kernel, *arguments, warmup, original=triton.JITFunction.run, **options):
        compiled.append(original(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentGpu(capability))
    route_to_triton(capability)
    weight = torch.empty(4096, 64, dtype=torch.float16)
    for rows in (1, 4096):
        ops.linear(weight[:rows], weight)
    stack, bounds = weight.view(4, -1, 64), torch.zeros(5, dtype=torch.int32)
    product = ops.grouped_linear(weight, stack, bounds)
    grouped_launch.weight_gradient(product, weight, bounds, stack)
    for dim in (128, 256):
        cache, offsets = torch.empty(256, 16, 2, dim, dtype=torch.float16), torch.tensor([0, 1])
        ops.paged_attention(cache[0, :1], cache, cache, offsets, offsets[1:], torch.arange(256)[None])
        if dim == 128:
            codes = empty_cache("uint4", cache.shape, cache.dtype, cache.device)
            ops.paged_attention(cache[0, :1], codes, codes, offsets, offsets[1:], torch.arange(256)[None])
        q, lse = cache[0], torch.empty(16, 2)
        inputs = (q, q, q, offsets, offsets, None, True, 1.0, 0, 0, *Masks())
        backward.packed(*inputs, q, lse, [q, lse], {"q", "k", "v"})
    ops.attention(q, q, q, offsets, offsets, cu_prompts=offsets)
    if capability != 90:
        q, masks = q[..., :32], Masks(5, 50.0, lse[0], offsets.expand(16, 2))
        backward.packed(q, q, q, *inputs[3:-5], *masks, q, lse, [q, lse], {"q", "k", "v"})
        ops.attention(
            q, q, q, offsets, offsets, window=5, soft_cap=50.0, sinks=lse[0], parents=torch.arange(16)
        )
    for kernel in compiled:
        layouts = sorted(set(re.findall(r"nvidia_mma<.*|kWidth = \d+", kernel.asm["ttgir"])))
        found = {"name": kernel.name, "shared": kernel.metadata.shared, "layouts": layouts}
        yield found | {"wgmma": "wgmma" in kernel.asm["ptx"]}


MODES = {
    "interpret": interpret,
    "differentiate": differentiate,
    "compile": lambda text: compile_for(int(text)),
}
print(json.dumps(list(MODES[MODE](SUBJECT))))
