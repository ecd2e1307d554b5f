import torch
from torch import Tensor

from truewarp.ops.gemm import reference as dense
from truewarp.ops.grouped_gemm.groups import spans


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
