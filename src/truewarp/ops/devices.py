"""From the device that a user names to one that the kernels run on."""

import re

import torch

from truewarp.errors import InputError


def choose_device(requested: torch.device | str | int | None) -> torch.device:
    """Return the CPU, or a GPU with its index. The default is the current GPU if there is one."""
    if requested is None:
        requested = "cuda" if torch.cuda.is_available() else "cpu"
    name = f"cuda:{requested}" if isinstance(requested, int) else str(requested)
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    # torch's own parser keeps 8 bits of the index, and would take cuda:256 for cuda:0.
    if not (named := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name)):
        raise InputError(f"device must be cpu, cuda or cuda:N, not {requested!r}")
    if int(named[1] or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"there is no device {name}: torch {torch.__version__} sees {count} CUDA devices")
    return torch.device("cuda", int(named[1] or torch.cuda.current_device()))
