"""Tensors in few bits: their type, and conversion to and from it."""

from truewarp.ops.quantization.quantized import Quantized

__all__ = ["Quantized"]
