"""Recording a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any

import torch


def capture(run: Callable[[], object], *, pool: Any = None) -> torch.cuda.CUDAGraph:
    """Record the kernels of `run` without running them. The current stream must not be the default one.

    Unlike `torch.cuda.graph`, this does not wait for the device. Graphs with one `pool` share memory.
    """
    graph = torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    # Collecting an older graph in the middle of a capture would invalidate it.
    gc.disable()
    try:
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        run()
    finally:
        try:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
    return graph
