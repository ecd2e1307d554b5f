"""Finding the first module of a transformers model whose output depends on the batch or on decoding."""

from truewarp.training.drift.comparisons import find_drift

__all__ = ["find_drift"]
