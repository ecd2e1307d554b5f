import torch
from torch import Tensor

from truewarp.ops.gemm import reference as dense
from truewarp.ops.grouped_gemm.groups import spans
from truewarp.ops.precision import widen


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor, gate: str | None, fp32_out: bool) -> Tensor:
    def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
        if gate is None:
            return dense.linear(rows, matrix, None, fp32_out)
        return dense.gated_linear(rows, matrix, None, gate)

    # Indexing would give each expert a gradient as large as the whole weight.
    matrices = weight.unbind()
    owned = dict(spans(offsets, len(x))) or {0: slice(0, 0)}
    products = torch.cat([multiply(x[rows], matrices[expert]) for expert, rows in owned.items()])
    before = owned[min(owned)].start
    return torch.nn.functional.pad(products, (0, 0, before, len(x) - before - len(products)))


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    experts: Tensor,
    kind: str,
    shared: Tensor | None,
) -> Tensor:
    total = widen(torch.zeros_like(x) if shared is None else shared)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, ranks = torch.where(experts == expert)
        rows = dense.linear(dense.gated_linear(x[tokens], first, None, kind), second, None, False)
        total = total.index_add(0, tokens, weights[tokens, ranks, None] * rows)
    return total.to(x.dtype)
