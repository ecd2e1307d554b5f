"""Weights that stay in the blocks of a GGUF file. Importing this enters those formats and their products.

Such a `Quantized` has only `values`: each row's blocks, byte for byte as in the file.
"""

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.checks import check_tensor
from truewarp.ops.dispatch import Operator
from truewarp.ops.gguf_blocks import reference
from truewarp.ops.gguf_blocks.layouts import LAYOUTS, code_book
from truewarp.ops.quantization.formats import PRODUCTS, Format, add_formats
from truewarp.ops.quantization.quantized import Quantized, tensors_of
from truewarp.ops.weight_only.kernels import Kernels
from truewarp.ops.weight_only.stored import Stored


def _run_decoder(values: Tensor, format: str, tokens: Tensor | None, out: Tensor) -> None:
    *outer, step = values.stride()
    if step != 1 or values.data_ptr() % 2 or any(stride % 2 for stride in outer):
        # The decoders load 16 bits at a time, so a view with gaps or an odd start is copied, still packed.
        values = values.clone(memory_format=torch.contiguous_format)
    device = values.device
    native.kernel("gguf_decode", device, "gguf")(values, format, code_book(format, device), tokens, out)


_DECODE = Operator(
    "gguf_decode",
    inputs="Tensor values, str format, Tensor? tokens",
    outputs="Tensor out",
    reference=reference.decode,
    module="gguf",
    parts=_run_decoder,
    differentiable=False,
)


def _check(weight: Quantized) -> None:
    check_tensor("values", weight.values, ("...", "bytes"), (torch.uint8,))
    if not weight.values.shape[-1]:
        raise ValueError(f"values must hold at least one block of {weight.format} in each row")
    if len(tensors_of(weight)) > 1 or weight.block != (1, 0) or weight.hadamard:
        raise ValueError(f"{weight.format} keeps its scales in its blocks, so it takes only values")
    # Fetched now, because a first use might be inside a CUDA graph, which cannot copy from the host.
    code_book(weight.format, weight.device)


def _look_up(tokens: Tensor | None, weight: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    return _DECODE((weight.values, weight.format, tokens), (out,), callers_out=callers_out)[0]


def _dequantize(weight: Quantized, out: Tensor, callers_out: bool) -> Tensor:
    return _look_up(None, weight, out, callers_out)


def _slice_by_reference(weight: Stored, dtype: torch.dtype) -> Tensor:
    return reference.decode(weight.values, weight.format).to(dtype)


def _slice_natively(weight: Stored, dtype: torch.dtype) -> Tensor:
    layout, (rows, size) = LAYOUTS[weight.format], weight.values.shape
    out = weight.values.new_empty((rows, size // layout.size * layout.elements), dtype=dtype)
    _run_decoder(weight.values, weight.format, None, out)
    return out


add_formats(
    Format(name, layout.elements, layout.size, _check, _dequantize, _look_up)
    for name, layout in LAYOUTS.items()
)

_KERNELS = Kernels("gguf_linear", "gguf", _slice_by_reference, cpu_decode=_slice_natively, table=code_book)
PRODUCTS.update({(None, name): _KERNELS.product for name in LAYOUTS})
