"""Launches the GPU kernels on their small cases, for `make sanitize`: `small_cases.py [PATTERN ...]`.

A pattern is matched against names such as `linear-views-bf16-cuda`. No reference runs, because racecheck
stops with an internal error at the references' matrix products.
"""

import fnmatch
import sys
import time

import torch

from truewarp.ops.verification.gradients import on_leaves
from truewarp.ops.verification.trials import require_kernels, trials

# Those whose backward is a kernel, with none of torch's matrix products.
BACKWARD = (
    "embedding",
    "rms_norm",
    "add_rms_norm",
    "rope",
    "gated_activation",
    "gelu",
    "attention",
    "route",
    "permute",
    "combine",
    "grouped_linear",
    "moe",
)

require_kernels(torch.device("cuda"))
patterns = sys.argv[1:] or ["*"]
chosen = [
    trial
    for trial in trials("cuda")
    if trial.case.small and any(fnmatch.fnmatch(str(trial), pattern) for pattern in patterns)
]
if not chosen:
    sys.exit(f"no small case matches {' or '.join(patterns)}")
for trial in chosen:
    started, call = time.perf_counter(), trial.call()
    call()
    # The invariances reach the kernels' other layouts and schedules.
    calls = 1 + sum(1 for invariance in trial.case.invariances for _ in invariance(call))
    if trial.suite.name in BACKWARD:
        varied, _, leaves = on_leaves(call)
        outputs = varied.invoke()
        torch.autograd.grad(outputs, leaves, outputs)
    torch.cuda.synchronize()
    print(f"{trial}: {calls} variants in {time.perf_counter() - started:.1f} s", flush=True)
print(f"All {len(chosen)} cases ran")
