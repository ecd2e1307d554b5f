"""Matrix products."""

import torch
from torch import Tensor

from truewarp.ops.activation import gated_activation
from truewarp.ops.checks import refuse_gradients, result
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.gemm import reference
from truewarp.ops.gemm.operands import check_gate, check_operands, gated_width
from truewarp.ops.quantization.quantized import Quantized


@torch.no_grad()
def _gated_in_parts(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, out: Tensor) -> None:
    gated_activation(linear(x, weight, bias), kind=kind, out=out)


_LINEAR = Operator(
    "linear",
    inputs="Tensor x, Tensor weight, Tensor? bias, bool fp32_out",
    outputs="Tensor out",
    reference=reference.linear,
    triton="truewarp.ops.gemm.launch:linear",
    offer="hopper_linear",
    backward=Backward("truewarp.ops.gemm.backward:linear", devices=("cpu", "cuda")),
)
_GATED_LINEAR = Operator(
    "gated_linear",
    inputs="Tensor x, Tensor weight, Tensor? bias, str kind",
    outputs="Tensor out",
    reference=reference.gated_linear,
    offer="hopper_gated_linear",
    parts=_gated_in_parts,
    backward=Backward("truewarp.ops.gemm.backward:gated_linear", devices=("cpu", "cuda")),
)


def inputs_of(*operands: Tensor | Quantized) -> list[Tensor]:
    """Return the tensors that an `out` may not be."""
    return [each.values if isinstance(each, Quantized) else each for each in operands]


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `x @ weight.T + bias`: [..., N] from `x` [..., K], `weight` [N, K] and `bias` [N].

    Products are summed in fp32 in an order that follows from K alone, and the bias is added last. An
    element's bits therefore depend on neither the other rows nor the other columns: weights may be
    fused or split along N. `out_dtype=torch.float32`, or an fp32 `out`, keeps the unrounded sum.

    A `Quantized` weight is never expanded in memory, and has no backward. With a `Quantized` x as well,
    the product is taken in 8 bits if the weight has 8.
    """
    if bias is out is out_dtype is None and (kernel := _LINEAR.shortcut(x, weight)):
        shape, weight_shape = x.shape, weight.shape
        if shape and len(weight_shape) == 2 and shape[-1] == weight_shape[1]:
            out = x.new_empty((*shape[:-1], weight_shape[0]))  # type: ignore[union-attr]
            kernel(x, weight, None, False, out)
            return out
    quantized = check_operands(x, weight, bias)
    dtype = x.dtype
    if out_dtype is None:
        out_dtype = torch.float32 if getattr(out, "dtype", None) == torch.float32 else dtype
    elif out_dtype not in (dtype, torch.float32):
        raise TypeError(f"out_dtype must be that of x, {dtype}, or torch.float32, not {out_dtype}")
    product = result(
        out, (*x.shape[:-1], weight.shape[0]), out_dtype, x.device, apart_from=inputs_of(x, weight)
    )
    if quantized:
        refuse_gradients(x=x, bias=bias)
        return quantized.linear(x, weight, bias, product, out is not None)
    return _LINEAR((x, weight, bias, out_dtype != dtype), (product,), callers_out=out is not None)[0]


def gated_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    kind: str = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """Return `gated_activation(linear(x, weight, bias), kind=kind)`, bit for bit: [..., N / 2].

    `weight` and `bias` hold the gate's rows first. `kind` is silu, gelu or gelu_tanh. On Hopper, silu
    takes one launch, and the product never reaches memory.
    """
    quantized = check_operands(x, weight, bias)
    width = gated_width("weight", weight)
    check_gate("kind", kind)
    gated = result(out, (*x.shape[:-1], width), x.dtype, x.device, apart_from=inputs_of(x, weight))
    if quantized and quantized.gated_linear:
        refuse_gradients(x=x, bias=bias)
        return quantized.gated_linear(x, weight, bias, kind, gated, out is not None)
    if quantized:
        return gated_activation(linear(x, weight, bias), kind=kind, out=out)
    return _GATED_LINEAR((x, weight, bias, kind), (gated,), callers_out=out is not None)[0]
