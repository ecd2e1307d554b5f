"""Rows of a table, by token id."""

from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_tensor, result
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.lookup import backward, reference

_EMBEDDING = Operator(
    "embedding",
    inputs="Tensor tokens, Tensor weight",
    outputs="Tensor out",
    reference=reference.embedding,
    backward=Backward(backward.embedding),
)


def embedding(tokens: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Return `weight[tokens]`: [..., width] from ids [...] and a table [vocabulary, width].

    An id outside the table gives a row of zeros.
    """
    check_tensor("weight", weight, ("vocabulary", "width"), FLOATS)
    check_tensor("tokens", tokens, ("...",), INDICES, weight.device)
    rows = result(out, (*tokens.shape, weight.shape[1]), weight.dtype, weight.device, apart_from=(weight,))
    return _EMBEDDING((tokens, weight), (rows,), callers_out=out is not None)[0]
