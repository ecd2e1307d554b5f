"""One decoder made of truewarp's operators, the loading of checkpoints into it, and transformers' models."""

from truewarp.models.loading import load_model
from truewarp.models.patching import patch

__all__ = ["load_model", "patch"]
