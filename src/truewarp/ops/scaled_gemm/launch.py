"""Launches the Triton kernel, which has one tile for every number of rows."""

import functools

import torch
import triton
from torch import Tensor

from truewarp.ops import gpu, native
from truewarp.ops.grouped_gemm.groups import most_tiles_down
from truewarp.ops.scaled_gemm.kernel import scaled_linear_kernel
from truewarp.ops.scaled_gemm.reference import span_of

# On Hopper, four warps and 64 rows get wgmma, and with it the FP8 bits of Hopper's own kernel.
_TILE, _WARPS, _INT8_STEP = 64, 4, 128


@functools.cache
def multiplies_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


@functools.cache
def needs_dp4a(device: torch.device) -> bool:
    """Triton has no int8 products before Ampere."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def _stack_strides(tensor: Tensor) -> tuple[int, ...]:
    return (0, *tensor.stride())[-3:]


def linear(
    x: Tensor, x_scales: Tensor, x_zeros: Tensor | None, weight: Tensor, weight_scales: Tensor,
    bias: Tensor | None, offsets: Tensor | None, x_group: int, weight_rows: int, weight_group: int,
    out: Tensor,
) -> None:  # fmt: skip
    if not out.numel():
        return
    if not x.is_floating_point() and needs_dp4a(x.device):
        operands = (x, x_scales, x_zeros, weight, weight_scales, bias, offsets)
        native.kernel("dp4a_scaled_linear", x.device, "quantized")(
            *operands, x_group, weight_rows, weight_group, out
        )
        return
    (rows, columns), span = out.shape, span_of(x, x_group, weight_group)
    if x.is_floating_point() and not multiplies_fp8(x.device):
        x, weight = x.view(torch.uint8), weight.view(torch.uint8)
    experts = 1 if offsets is None else len(weight)
    programs = most_tiles_down(rows, experts, _TILE) * gpu.ceil_div(columns, _TILE)
    scaled_linear_kernel[(programs,)](
        x, x_scales, x_zeros, weight, weight_scales, bias, offsets, out,
        rows, experts, columns, x.shape[1], weight_rows,
        x.stride(), x_scales.stride(), (0, 0) if x_zeros is None else x_zeros.stride(),
        _stack_strides(weight), _stack_strides(weight_scales), 1 if bias is None else bias.stride(0),
        out.stride(), x_group, weight_group, span, _TILE, _TILE, span or _INT8_STEP,
        triton.next_power_of_2(experts), num_warps=_WARPS, num_stages=3, enable_fp_fusion=False,
    )  # fmt: skip
