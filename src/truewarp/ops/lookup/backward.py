"""The table's gradient on a GPU."""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from truewarp.ops import native
from truewarp.ops.dispatch import Gradients

_CHUNK_ROWS = 64  # As in backward.cu.


def embedding(tokens: Tensor, weight: Tensor, upstream: Sequence[Tensor], wanted: Set[str]) -> Gradients:
    # Sorting brings each token's rows together, so no atomics are needed. Ids outside the table fall before
    # the first start or after the last.
    ids, order = tokens.flatten().contiguous().sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(len(weight) + 1, dtype=ids.dtype, device=ids.device))
    gradient = weight.new_empty(weight.shape)
    chunk_sums = weight.new_empty((len(ids) // _CHUNK_ROWS, weight.shape[1]), dtype=torch.float32)
    native.kernel("embedding_backward", weight.device)(ids, order, starts, upstream[0], chunk_sums, gradient)
    return {"weight": gradient}
