"""Naming a device and its software in a report."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch


def _processor() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return " ".join(found[1].split()) if found else f"{platform.machine()} CPU"


def versions(*distributions: str) -> dict[str, str]:
    """Return the versions of those distributions that are installed."""
    return {name: found.version for name in distributions for found in metadata.distributions(name=name)}


def describe(device: torch.device) -> dict[str, str]:
    software = versions("truewarp") | {"torch": str(torch.__version__)}
    if device.type == "cpu":
        return {"device": _processor(), "threads": str(torch.get_num_threads()), **software}
    name = torch.cuda.get_device_name(device)
    return {"device": name, **software, "CUDA": str(torch.version.cuda), **versions("triton")}
