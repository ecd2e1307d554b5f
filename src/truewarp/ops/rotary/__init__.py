"""Rotary position embedding."""

import torch
from torch import Tensor

from truewarp.ops.checks import FLOATS, INDICES, check_like, check_pair, check_tensor, result_like
from truewarp.ops.dispatch import Backward, Operator
from truewarp.ops.rotary import backward, reference
from truewarp.ops.rotary.table import rope_table as rope_table

_ROPE = Operator(
    "rope",
    inputs="Tensor q, Tensor k, Tensor positions, Tensor cos_sin, bool interleaved",
    outputs="Tensor q_out, Tensor k_out",
    reference=reference.rope,
    backward=Backward(backward.rope, saves=backward.save_angles),
)


def check_rope(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    check_tensor("q", q, ("tokens", "heads", "dim"), FLOATS)
    tokens, _, dim = q.shape
    check_like("k", k, (tokens, "heads", dim), q)
    check_tensor("positions", positions, (tokens,), INDICES, q.device)
    check_tensor("cos_sin", cos_sin, ("positions", "rotary"), (torch.float32,), q.device)
    if cos_sin.shape[1] % 2 or not 0 < cos_sin.shape[1] <= dim or not cos_sin.shape[0]:
        raise ValueError(
            f"cos_sin needs a row, and an even width from 2 to {dim}; it is {list(cos_sin.shape)}"
        )


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    interleaved: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate pairs of channels of `q` and `k`, both [tokens, heads, dim], by each token's position.

    `cos_sin` is an fp32 table [positions, rotary] whose rows hold cosines and then sines; see
    `rope_table`. Channel i pairs with i + rotary/2, or with its neighbour if `interleaved`. Channels
    past `rotary` are copied. A position outside the table gives NaN. `out` may be `(q, k)`.
    """
    check_rope(q, k, positions, cos_sin)
    q_out, k_out = check_pair("out", out)
    q_out = result_like(q_out, q, apart_from=(k,))
    k_out = result_like(k_out, k, apart_from=(q, q_out))
    return _ROPE((q, k, positions, cos_sin, bool(interleaved)), (q_out, k_out), callers_out=out is not None)
