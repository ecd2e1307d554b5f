"""Training on the rollout's bits, and finding where a model loses them."""

from importlib import metadata
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet

if TYPE_CHECKING:
    from truewarp.training.grpo import GRPOTrainer

__all__ = ["GRPOTrainer"]

# The trainer overrides private methods. Were one renamed, TRL's own would run in its place without a word.
_TESTED_TRL = ">=1.20,<1.21"


def __getattr__(name: str) -> Any:
    if name != "GRPOTrainer":
        raise AttributeError(f"module 'truewarp.training' has no attribute {name!r}")
    # Imported on first use, because trl is optional.
    _require_trl()
    from truewarp.training.grpo import GRPOTrainer

    return GRPOTrainer


def _require_trl() -> None:
    try:
        found = metadata.version("trl")
    except metadata.PackageNotFoundError:
        found = None
    if found is None or found not in SpecifierSet(_TESTED_TRL):
        raise ImportError(
            f"GRPOTrainer needs trl{_TESTED_TRL} and found {found or 'none'}; "
            f"run pip install 'trl{_TESTED_TRL}'"
        )
