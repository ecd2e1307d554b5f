"""On a CPU the offsets can be read at no cost, so each expert is one call of the dense kernel."""

import torch
from torch import Tensor

from truewarp.ops.gemm import gated_linear, linear
from truewarp.ops.grouped_gemm.groups import spans


@torch.no_grad()
def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, gate: str | None, fp32_out: bool, out: Tensor
) -> None:
    for expert, rows in spans(offsets, len(x)):
        if gate is None:
            linear(x[rows], weight[expert], out=out[rows])
        else:
            gated_linear(x[rows], weight[expert], kind=gate, out=out[rows])


def input_gradient(upstream: Tensor, weight: Tensor, offsets: Tensor, out: Tensor) -> None:
    # Most CPUs have no 16-bit products, and torch's stand-ins are slow.
    for expert, rows in spans(offsets, len(out)):
        out[rows] = upstream[rows].float() @ weight[expert].float()


def weight_gradient(upstream: Tensor, x: Tensor, offsets: Tensor, out: Tensor) -> None:
    out.zero_()
    for expert, rows in spans(offsets, len(x)):
        out[expert] = upstream[rows].float().T @ x[rows].float()
