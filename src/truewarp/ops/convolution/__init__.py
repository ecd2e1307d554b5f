"""The short causal convolution that comes before a linear attention."""

from torch import Tensor

from truewarp.ops.checks import (
    FLOATS,
    INDICES,
    check_like,
    check_tensor,
    check_writable,
    refuse_gradients,
    result_like,
)
from truewarp.ops.convolution import reference
from truewarp.ops.dispatch import Operator

WIDTHS = (2, 3, 4)

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor cu_seqlens"
_FROM_ZEROS = Operator(
    "causal_conv1d_from_zeros",
    inputs=_INPUTS,
    outputs="Tensor out",
    reference=reference.from_zeros,
    module="recurrent",
    cpu="reference",
)
_FROM_STATES = Operator(
    "causal_conv1d",
    inputs=f"{_INPUTS}, Tensor slots",
    outputs="Tensor out, Tensor states",
    reference=reference.from_states,
    module="recurrent",
    cpu="reference",
    differentiable=False,
    in_place=True,
)


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    states: Tensor | None,
    slots: Tensor | None,
    cu_seqlens: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Filter each channel of `x`, [tokens, channels], over a request's latest tokens, and apply SiLU.

    `weight` is [channels, width] with a width of 2 to 4, and its last column meets the current token, as
    in torch's Conv1d. `bias` is [channels]. The sum runs in fp32 from the bias and the oldest token on.

    Request r has the tokens from `cu_seqlens[r]` to `cu_seqlens[r + 1]`. `states[slots[r]]` holds the inputs
    that came before them, oldest first, and is updated in place. `states` is [slots, width - 1, channels] in
    the dtype of `x`, and a new request's slot must hold zeros. A slot of -1, or any other outside `states`,
    gives rows of zeros, as do tokens of no request. Two requests must not share a slot.

    With None for `states` and `slots`, every request starts from zeros. Only that form, which is for
    training, has gradients. They are the reference's.

    On a GPU a token has the same bits in both forms, in any batch, and however its request is split among
    calls. A CPU runs the reference, with no promise about bits.
    """
    check_tensor("x", x, ("tokens", "channels"), FLOATS)
    check_like("weight", weight, (x.shape[1], "width"), x)
    if weight.shape[1] not in WIDTHS:
        supported = ", ".join(map(str, WIDTHS))
        raise ValueError(f"weight has width {weight.shape[1]}; the supported widths are {supported}")
    if bias is not None:
        check_like("bias", bias, x.shape[1:], x)
    check_tensor("cu_seqlens", cu_seqlens, ("requests + 1",), INDICES, x.device)
    if not cu_seqlens.shape[0]:
        raise ValueError("cu_seqlens is empty; it starts with 0 even when there is no request")
    inputs = (x, weight, bias, cu_seqlens)
    if states is None:
        if slots is not None:
            raise ValueError("slots was given without states")
        return _FROM_ZEROS(inputs, (result_like(out, x, apart_from=(x,)),), callers_out=out is not None)[0]

    check_like("states", states, ("slots", weight.shape[1] - 1, x.shape[1]), x)
    check_writable("states", states)
    check_tensor("slots", slots, (cu_seqlens.shape[0] - 1,), INDICES, x.device)
    refuse_gradients("convolutions with states", x=x, weight=weight, bias=bias)
    outputs = (result_like(out, x, apart_from=(x, states)), states)
    return _FROM_STATES((*inputs, slots), outputs, callers_out=True)[0]
