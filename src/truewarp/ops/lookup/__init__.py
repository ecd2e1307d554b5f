"""Rows of a table, by token id."""

from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_shape, check_tensor, result
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.lookup import backward, reference
from truewarp.ops.quantization.formats import FORMATS
from truewarp.ops.quantization.quantized import Quantized

_EMBEDDING = Operator(
    "embedding",
    inputs="Tensor tokens, Tensor weight",
    outputs="Tensor out",
    reference=reference.embedding,
    backward=Backward(backward.embedding),
)


def embedding(tokens: Tensor, weight: Tensor | Quantized, *, out: Tensor | None = None) -> Tensor:
    """Return `weight[tokens]`: [..., width] from ids [...] and a table [vocabulary, width].

    An id outside the table gives a row of zeros. Of a `Quantized` table, only the rows named are decoded.
    """
    if isinstance(weight, Quantized):
        return _decode_rows(tokens, weight, out)
    check_tensor("weight", weight, ("vocabulary", "width"), FLOATS)
    check_tensor("tokens", tokens, ("...",), INDICES, weight.device)
    rows = result(out, (*tokens.shape, weight.shape[1]), weight.dtype, weight.device, apart_from=(weight,))
    return _EMBEDDING((tokens, weight), (rows,), callers_out=out is not None)[0]


def _decode_rows(tokens: Tensor, weight: Quantized, out: Tensor | None) -> Tensor:
    check_shape("weight", weight.shape, ("vocabulary", "width"))
    check_tensor("tokens", tokens, ("...",), INDICES, weight.device)
    if (look_up := FORMATS[weight.format].embedding) is None:
        raise TypeError(f"weight is in {weight.format}, whose rows cannot be looked up")
    rows = result(out, (*tokens.shape, weight.shape[1]), weight.dtype, weight.device)
    return look_up(tokens, weight, rows, out is not None)
