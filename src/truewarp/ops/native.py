"""Finds the compiled kernels for a device, building them on first use."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from truewarp import build
from truewarp.errors import TruewarpError


class KernelsUnavailable(TruewarpError, RuntimeError):
    """No kernel can run on a device, and TRUEWARP_STRICT forbids the reference."""


@functools.cache
def _library(kind: str, arch: str | None, module: str | None) -> Any:
    """Return the native module, or as text the reason why this machine cannot have it."""
    if kind not in ("cpu", "cuda") or (kind == "cuda" and torch.version.hip):
        return f"truewarp has no kernels for {'ROCm' if kind == 'cuda' else kind} devices"
    try:
        return build.load(f"truewarp.ops._{kind}" + (f"_{module}" if module else ""), archs=arch)
    except build.ToolchainNotFound as error:
        return str(error)


@functools.cache
def _warn_once(message: str) -> None:
    # No line of code is at fault, so none is quoted.
    warnings.warn_explicit(message, RuntimeWarning, filename="<truewarp>", lineno=0, module=__name__)


def library(device: torch.device, module: str | None = None) -> Any | None:
    """Return the native module for `device`, or None if the references must stand in for it.

    A GPU has further modules, each compiled when it is first named. The CPU has one for all.
    """
    arch = "{}.{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else None
    found = _library(device.type, arch, module if arch else None)
    if not isinstance(found, str):
        return found
    if os.environ.get("TRUEWARP_STRICT", "0") not in ("", "0"):
        raise KernelsUnavailable(f"TRUEWARP_STRICT is set, and no {device.type} kernel can run: {found}")
    _warn_once(
        f"truewarp is running its PyTorch references on {device.type}, so the same-bits promise is off. "
        f"Set TRUEWARP_STRICT=1 to make this an error. The cause: {found}"
    )
    return None


@functools.cache
def kernel(name: str, device: torch.device, module: str | None = None) -> Callable[..., None]:
    """Return one function of the native module, which `device` must be known to have."""
    return getattr(library(device, module), name)


@functools.cache
def hopper_kernel(name: str, device: torch.device, module: str | None = None) -> Callable[..., Any] | None:
    """Return a function that only Hopper's module has, or None for any other."""
    return getattr(library(device, module), name, None) if device.type == "cuda" else None
