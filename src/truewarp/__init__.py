"""GPU kernels for LLM serving and RL that give a token the same bits in any batch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truewarp import ops
    from truewarp.models import load_model, patch
    from truewarp.rollout import Engine, Sampling

__all__ = ["Engine", "Sampling", "load_model", "ops", "patch"]

# Resolved on first use, because the build backend imports this package where there is no torch.
_HOMES = {
    "Engine": "truewarp.rollout",
    "Sampling": "truewarp.rollout",
    "load_model": "truewarp.models",
    "patch": "truewarp.models",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("truewarp.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'truewarp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
