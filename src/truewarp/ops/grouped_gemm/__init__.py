"""One matrix product for each expert, in one launch."""

import torch
from torch import Tensor

from truewarp.ops.checks import INDICES, check_tensor, refuse_gradients, result
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.gemm import inputs_of
from truewarp.ops.gemm.operands import check_gate, check_operands, gated_width
from truewarp.ops.grouped_gemm import cpu, reference
from truewarp.ops.quantization.quantized import Quantized

_GROUPED_LINEAR = Operator(
    "grouped_linear",
    inputs="Tensor x, Tensor weight, Tensor offsets, str? gate, bool fp32_out",
    outputs="Tensor out",
    reference=reference.grouped_linear,
    module="experts",
    cpu=cpu.grouped_linear,
    triton="truewarp.ops.grouped_gemm.launch:grouped_linear",
    offer="hopper_grouped_linear",
    backward=Backward("truewarp.ops.grouped_gemm.backward:grouped_linear", devices=("cpu", "cuda")),
)


def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    offsets: Tensor,
    *,
    gate: str | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply each row of `x` [rows, K] by its expert's matrix in `weight` [E, N, K], and return [rows, N].

    Expert `e` owns rows `offsets[e]` to `offsets[e + 1]`, as `permute` leaves them. They get the bits of
    `linear` with `weight[e]`, or those of `gated_linear`, [rows, N / 2], if `gate` names its kind.

    An offset counts as at least 0, at least every offset before it, and at most `rows`. The result is
    undefined in rows that no expert owns, and their gradient is zero.
    """
    quantized = check_operands(x, weight, None, x_rows=("rows",), stack=("E",))
    rows, (experts, columns, _), dtype = x.shape[0], weight.shape, x.dtype
    if experts == 0:
        raise ValueError("weight must have at least one expert")
    check_tensor("offsets", offsets, (experts + 1,), INDICES, x.device)
    if gate is not None:
        check_gate("gate", gate)
        columns = gated_width("weight", weight)
    if out_dtype is None:
        out_dtype = torch.float32 if gate is None and getattr(out, "dtype", None) == torch.float32 else dtype
    elif out_dtype != dtype and (gate is not None or out_dtype != torch.float32):
        raise TypeError(f"out_dtype must be that of x, {dtype}, or without a gate fp32, not {out_dtype}")
    product = result(out, (rows, columns), out_dtype, x.device, apart_from=inputs_of(x, weight))

    offsets = offsets.contiguous() if offsets.dtype == torch.int32 else offsets.clamp(0, rows).int()
    if quantized is None:
        inputs = (x, weight, offsets, gate, out_dtype != dtype)
        return _GROUPED_LINEAR(inputs, (product,), callers_out=out is not None)[0]
    if quantized.grouped_linear is None:
        assert isinstance(weight, Quantized)
        given = x.format if isinstance(x, Quantized) else "floats"
        raise TypeError(f"weight is in {weight.format}, which has no grouped kernel for x in {given}")
    refuse_gradients(x=x)
    return quantized.grouped_linear(x, weight, offsets, gate, product, out is not None)
