"""Launches the Triton kernels."""

import torch
import triton
from torch import Tensor

from truewarp.ops import gpu
from truewarp.ops.activation import gated_activation
from truewarp.ops.gemm import tiles
from truewarp.ops.grouped_gemm.groups import most_tiles_down
from truewarp.ops.grouped_gemm.kernel import expert_gradient_kernel, grouped_linear_kernel

# Sums over an expert's rows are short, so two programs share a multiprocessor and hide each other's ends.
_HOPPER_GRADIENT = tiles.Tile(128, 128, 64, warps=4, stages=3)


def _choose(like: Tensor, on_hopper: tiles.Tile) -> tiles.Tile:
    if like.dtype == torch.float32:
        return tiles.FP32
    return on_hopper if gpu.describe(like.device).is_hopper else tiles.PORTABLE


def _multiply(x: Tensor, weight: Tensor, offsets: Tensor, out: Tensor) -> None:
    if not out.numel():
        return
    rows, (experts, columns, depth) = len(x), weight.shape
    # A low tile serves if it holds twice the rows of the average expert.
    largest = tiles.HOPPER[-1]
    tile = _choose(
        x, next((low for low in tiles.HOPPER if 2 * rows // experts <= low.m < largest.m), largest)
    )
    programs = most_tiles_down(rows, experts, tile.m) * gpu.ceil_div(columns, tile.n)
    grouped_linear_kernel[(programs,)](
        x, weight, offsets, out, rows, experts, columns, depth,
        x.stride(), weight.stride(0), weight.stride()[1:], out.stride(),
        tile.m, tile.n, tile.k, tile.transposed, triton.next_power_of_2(experts),
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip


@torch.no_grad()
def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, gate: str | None, fp32_out: bool, out: Tensor
) -> None:
    product = out if gate is None else x.new_empty(len(x), weight.shape[1])
    _multiply(x, weight, offsets, product)
    if gate is not None:
        gated_activation(product, kind=gate, out=out)


def input_gradient(upstream: Tensor, weight: Tensor, offsets: Tensor, out: Tensor) -> None:
    _multiply(upstream, weight.mT, offsets, out)


def weight_gradient(upstream: Tensor, x: Tensor, offsets: Tensor, out: Tensor) -> None:
    if not out.numel():
        return
    experts, columns, depth = out.shape
    tile = _choose(x, _HOPPER_GRADIENT)
    programs = experts * gpu.ceil_div(columns, tile.m) * gpu.ceil_div(depth, tile.n)
    expert_gradient_kernel[(programs,)](
        upstream, x, offsets, out, len(x), experts, columns, depth,
        upstream.T.stride(), x.T.stride(), out.stride(0), out.stride()[1:],
        tile.m, tile.n, tile.k, triton.next_power_of_2(experts),
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
