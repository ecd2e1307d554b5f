"""Tensors in few bits: their type, and conversion to and from it."""

from truewarp.ops.quantization import decoding  # noqa: F401  It enters this family's formats.
from truewarp.ops.quantization.conversion import dequantize, quantize
from truewarp.ops.quantization.fused import gated_activation_quantize, rms_norm_quantize
from truewarp.ops.quantization.quantized import Quantized

__all__ = ["Quantized", "dequantize", "gated_activation_quantize", "quantize", "rms_norm_quantize"]
