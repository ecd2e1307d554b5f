"""The products of a family of weight formats, whose native functions are made from this folder's headers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.activation import gated_activation
from truewarp.ops.dispatch import Operator
from truewarp.ops.gemm import linear
from truewarp.ops.grouped_gemm.groups import spans
from truewarp.ops.quantization.conversion import dequantize
from truewarp.ops.quantization.formats import Product
from truewarp.ops.quantization.quantized import Quantized
from truewarp.ops.weight_only import reference
from truewarp.ops.weight_only.stored import SCHEMA, Decode, Stored

_VECTOR_BYTES = 16
_GATHER_COLUMNS = Operator(
    "gather_columns",
    inputs="Tensor x, Tensor order",
    outputs="Tensor out",
    reference=reference.gather_columns,
    module="quantized",
    cpu="reference",
    differentiable=False,
)


def _cpu_linear(x: Tensor, weight: Tensor, bias: Tensor | None, fp32_out: bool) -> Tensor:
    return linear(x, weight, bias, out_dtype=torch.float32 if fp32_out else None)


def _check_limits(weight: Quantized) -> None:
    if weight.dtype == torch.float32 and weight.device.type == "cuda":
        raise TypeError(f"x must be bf16 or fp16 for a weight in {weight.format} on a GPU, not fp32")
    if weight.shape[-1] % 16:
        raise ValueError(f"weight must have a multiple of 16 columns for a float x, not {weight.shape[-1]}")
    if weight.hadamard:
        raise ValueError("weight cannot be quantised with hadamard=True for this product")


@functools.cache
def _gpu_kernels(name: str, module: str, device: torch.device) -> list[Callable[..., bool]]:
    library = native.library(device, module)
    if not hasattr(library, name):
        raise native.KernelsUnavailable("a quantised weight needs a GPU of compute capability 8.0 or more")
    return [getattr(library, each) for each in (f"hopper_{name}", name) if hasattr(library, each)]


class Kernels:
    """Calls the functions `name` and `hopper_{name}` of the native `module`, or on a CPU uses `decode`.

    Both take a `Call` of problem.cuh, and return whether they could address it. `table` gives what a decoder
    needs for a format on a device, such as a code book. `cpu_decode` is a faster `decode` for the CPU.
    """

    def __init__(
        self,
        name: str,
        module: str,
        decode: Decode,
        *,
        cpu_decode: Decode | None = None,
        table: Callable[[str, torch.device], Tensor | None] | None = None,
    ) -> None:
        self._name, self._module, self._decode, self._table = name, module, cpu_decode or decode, table
        self._operator = Operator(
            name,
            inputs=f"Tensor x, {SCHEMA}, Tensor? bias, Tensor? offsets, str? gate, bool fp32_out",
            outputs="Tensor out",
            reference=functools.partial(reference.product, decode),
            module=module,
            parts=self._on_gpu,
            cpu=self._on_cpu,
            differentiable=False,
        )
        self.product: Product = Product(self._linear, self._gated_linear, self._grouped_linear)

    def _linear(self, x: Any, weight: Quantized, bias: Tensor | None, *out: Any) -> Tensor:
        return self._multiply(x, weight, bias, None, None, *out)

    def _gated_linear(self, x: Any, weight: Quantized, bias: Tensor | None, kind: str, *out: Any) -> Tensor:
        return self._multiply(x, weight, bias, None, kind, *out)

    def _grouped_linear(self, x: Any, weight: Quantized, offsets: Tensor, kind: Any, *out: Any) -> Tensor:
        return self._multiply(x, weight, None, offsets, kind, *out)

    def _multiply(
        self,
        x: Tensor | Quantized,
        weight: Quantized,
        bias: Tensor | None,
        offsets: Tensor | None,
        kind: str | None,
        out: Tensor,
        callers_out: bool,
    ) -> Tensor:
        _check_limits(weight)
        if isinstance(x, Quantized):
            x = dequantize(x)
        if weight.order is not None:
            (x,) = _GATHER_COLUMNS((x, weight.order), (x.new_empty(x.shape),))
        inputs = (x, *Stored.of(weight), bias, offsets, kind, out.dtype != weight.dtype)
        return self._operator(inputs, (out,), callers_out=callers_out)[0]

    def _on_gpu(self, x: Tensor, values: Tensor, *arguments: Any) -> None:
        *operands, gate, fp32_out, out = arguments
        if gate not in (None, "silu"):
            sums = x.new_empty((*x.shape[:-1], values.shape[-2]))
            self._on_gpu(x, values, *operands, None, False, sums)
            with torch.no_grad():
                gated_activation(sums, kind=gate, out=out)
            return
        kernels = _gpu_kernels(self._name, self._module, x.device)
        table = self._table(operands[3], x.device) if self._table else None
        arguments = (*operands, gate is not None, fp32_out, out, table)
        if values.untyped_storage().nbytes() % _VECTOR_BYTES == 0:
            for kernel in kernels:
                if kernel(x, values, *arguments):
                    return
        # A view with gaps or an odd start is copied, still packed. So is memory that ends within a vector,
        # for which compute-sanitizer reports the kernels' partial copy as a read of the whole.
        room = values.new_empty(values.numel() + -values.numel() % _VECTOR_BYTES)
        copy = room[: values.numel()].view(values.shape).copy_(values)
        taken = any(kernel(x, copy, *arguments) for kernel in kernels)
        assert taken

    @torch.no_grad()
    def _on_cpu(self, x: Tensor, *arguments: Any) -> None:
        *inputs, out = arguments
        offsets, gate = inputs[-3:-1]
        sums = reference.multiply_slices(self._decode, _cpu_linear, x, *inputs)
        owned: list[Any] = [...] if offsets is None else [rows for _, rows in spans(offsets, len(x))]
        for rows in owned:
            out[rows] = gated_activation(sums[rows], kind=gate) if gate else sums[rows]
