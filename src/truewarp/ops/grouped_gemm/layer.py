"""The mixture-of-experts layer. It has no kernel of its own, so it has its parts' bits and gradients."""

import dataclasses

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_tensor
from truewarp.ops.gemm.operands import check_gate, check_weight, gated_width
from truewarp.ops.grouped_gemm import grouped_linear
from truewarp.ops.quantization import Quantized, quantize
from truewarp.ops.routing import MAX_EXPERTS, combine, permute

_MANY_COPIES = 8192


def _check_experts(x: Tensor, gate_up: Tensor | Quantized, down: Tensor | Quantized) -> None:
    hidden = x.shape[-1]
    check_weight("gate_up", gate_up, ("E", "2 * I", hidden), x)
    count = gate_up.shape[0]
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"gate_up must have 1 to {MAX_EXPERTS} experts, not {count}")
    check_weight("down", down, (count, hidden, gated_width("gate_up", gate_up)), x)


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor[None].flatten(0, -2)


def _permute(x: Tensor | Quantized, experts: Tensor, count: int) -> tuple[Tensor | Quantized, Tensor, Tensor]:
    if not isinstance(x, Quantized):
        return permute(x, experts, count)
    assert x.scales is not None
    # `permute` keeps every bit, so codes can pass for floats.
    pairs, offsets, places = permute(x.values.view(torch.float16), experts, count)
    scales = permute(x.scales, experts, count)[0]
    return dataclasses.replace(x, values=pairs.view(x.values.dtype), scales=scales), offsets, places


def moe(
    x: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    weights: Tensor,
    experts: Tensor,
    *,
    kind: str = "silu",
    shared: Tensor | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts' outputs, [..., H], for `x` [..., H].

    This is `permute`, `grouped_linear` with `gate_up` [E, 2 * I, H] and the gate `kind`, `grouped_linear`
    with `down` [E, H, I], and `combine`, bit for bit.

    Args:
        weights: fp32 [..., k], as `route` gives them.
        experts: [..., k], likewise. An id outside 0 to E - 1 adds nothing.
        shared: [..., H], the output of a shared expert, which is added before the sum is rounded.
        activations: For `Quantized` experts, the format to which both products' inputs are quantised.
        group_size: The columns of those inputs that share a scale, or 0 for a whole row. The default is
            the experts' own if they have the same format, and otherwise 0.
    """
    check_tensor("x", x, ("...", "H"), FLOATS)
    _check_experts(x, gate_up, down)
    check_tensor("experts", experts, (*x.shape[:-1], "k"), INDICES, x.device)
    check_tensor("weights", weights, experts.shape, (torch.float32,), x.device)
    check_gate("kind", kind)
    if activations not in (None, "int8", "fp8"):
        raise ValueError(f"activations must be int8, fp8 or None, not {activations!r}")
    if group_size is not None and (activations is None or group_size not in (0, 32, 64, 128)):
        raise ValueError(f"group_size must be 0, 32, 64 or 128, and needs activations; got {group_size!r}")

    def operand(rows: Tensor | Quantized, weight: Tensor | Quantized) -> Tensor | Quantized:
        if activations is None or isinstance(rows, Quantized):
            return rows
        if not isinstance(weight, Quantized):
            raise TypeError("activations can only be quantised if gate_up and down are")
        usual = weight.block[1] if weight.format == activations else 0
        block = (1, usual if group_size is None else group_size)
        return quantize(rows, activations, block=block, hadamard=weight.hadamard)

    # A row's codes are the same before it is copied as after. Before, they cost a launch and spare traffic.
    early = experts.numel() > _MANY_COPIES and x.shape[-1] % 2 == 0
    tokens = operand(_as_matrix(x), gate_up) if early else _as_matrix(x)
    rows, offsets, places = _permute(tokens, _as_matrix(experts), gate_up.shape[0])
    rows = grouped_linear(operand(rows, gate_up), gate_up, offsets, gate=kind)
    rows = grouped_linear(operand(rows, down), down, offsets)
    return combine(rows, places.view(experts.shape), weights, shared=shared, out=out)
