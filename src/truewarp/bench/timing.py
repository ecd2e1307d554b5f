"""Clocks: replays of a CUDA graph on a GPU, and wall time on the CPU."""

import contextlib
import functools
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from truewarp.bench.results import Ceilings
from truewarp.rollout.capture import capture

Run = Callable[[], Any]

_ROUNDS = {"cuda": 9, "cpu": 7}
_MAX_COPIES = {"cuda": 4096, "cpu": 512}
_TURN_SECONDS = {"cuda": 0.005, "cpu": 0.05}
# Few enough eager calls that their launches fit in the driver's queue, so the host never waits.
_EAGER_CALLS, _EAGER_ROUNDS = 200, 25


class Loop(NamedTuple):
    """Calling `run` makes `calls` calls."""

    run: Run
    calls: int
    # A graph knows its buffers only by their addresses, so something else must keep them alive.
    owners: Sequence[Any]


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = [
        path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    ]
    return max((int(size[:-1]) << 10 for size in sizes if size.endswith("K")), default=64 << 20)


def copies_needed(device: torch.device, bytes_per_call: int) -> int:
    """Return how many sets of buffers to rotate through, so that the last cache holds none for long."""
    cache = _cache_bytes(device)
    if bytes_per_call > 20 * cache:
        return 1
    return min(max(2, math.ceil(2.5 * cache / bytes_per_call)), _MAX_COPIES[device.type])


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def measuring(device: torch.device) -> Iterator[None]:
    """Loops are made and timed in this context, because the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
        torch.cuda.empty_cache()
        yield
        torch.cuda.synchronize()


def loop(device: torch.device, runs: Sequence[Run]) -> Loop:
    """Prepare to time `runs`, which are one call on different buffers."""
    # Holding each output until its next turn makes the allocator rotate the outputs too.
    held: list[Any] = [None] * len(runs)
    order = itertools.cycle(range(len(runs)))

    def rotate(calls: int) -> None:
        for index in itertools.islice(order, calls):
            held[index] = None
            held[index] = runs[index]()

    runs[0]()
    if device.type == "cuda":
        # A wait for the host would break the capture, and perhaps every later one. Here it only raises.
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            runs[0]()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    calls = math.ceil(_TURN_SECONDS[device.type] / wall_seconds(device, runs[-1]))
    if device.type != "cuda":
        return Loop(functools.partial(rotate, calls), calls, ())
    # A replay always starts at the first buffer, so a graph must hold whole rotations.
    calls += -calls % len(runs)
    return Loop(capture(functools.partial(rotate, calls)).replay, calls, (runs, held))


def wall_seconds(device: torch.device, run: Run) -> float:
    wait = functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


def _host_seconds(device: torch.device, run: Run) -> float:
    """Time `run` until it returns, starting from an idle GPU."""
    torch.cuda.synchronize(device)
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def race_on_host(device: torch.device, runs: Sequence[Run]) -> list[float]:
    """Return the median host time of each eager call. They take turns."""

    def repeat(run: Run) -> None:
        for _ in range(_EAGER_CALLS):
            run()

    turns = [functools.partial(repeat, run) for run in runs] * _EAGER_ROUNDS
    samples = [_host_seconds(device, turn) / _EAGER_CALLS for turn in turns]
    return [statistics.median(samples[index :: len(runs)]) for index in range(len(runs))]


def _event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def race(device: torch.device, loops: Sequence[Loop]) -> list[float]:
    """Return each loop's median seconds a call. They take turns, so that clock changes fall on all alike."""
    turns = [each.run for each in loops] * (1 + _ROUNDS[device.type])
    if device.type == "cuda":
        # Nothing waits until the end, so the host stays ahead and its launches go untimed.
        events = [_event()]
        for run in turns:
            run()
            events.append(_event())
        events[-1].synchronize()
        samples = [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]
    else:
        samples = [wall_seconds(device, run) for run in turns]
    warm = samples[len(loops) :]
    return [statistics.median(warm[index :: len(loops)]) / each.calls for index, each in enumerate(loops)]


def measure_ceilings(device: torch.device) -> Ceilings:
    """Time torch's pass from one large buffer to another, and its product of large square matrices."""
    on_gpu = device.type == "cuda"
    elements, side = (1 << 29, 8192) if on_gpu else (1 << 28, 1024)
    with measuring(device):
        source = torch.randn(1 << 20, device=device, dtype=torch.bfloat16).repeat(elements >> 20)
        target = torch.empty_like(source)
        # In a graph, copy_ becomes a transfer by the copy engine, which is far slower than a kernel.
        copy: Run = (lambda: torch.neg(source, out=target)) if on_gpu else lambda: target.copy_(source)
        # A CPU without bf16 instructions is faster in fp32.
        dtypes = [torch.bfloat16] if on_gpu else [torch.bfloat16, torch.float32]
        squares = [torch.randn(2, side, side, device=device, dtype=dtype) for dtype in dtypes]
        products: list[Run] = [functools.partial(torch.mm, left, right.T) for left, right in squares]
        copy_seconds, *product_seconds = race(device, [loop(device, [run]) for run in (copy, *products)])
    return Ceilings(2 * source.nbytes / copy_seconds, 2 * side**3 / min(product_seconds))
