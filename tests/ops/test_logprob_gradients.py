"""What the shared gradient checks do not reach in the two operators on log-probs."""

import pytest
import torch

from truewarp import ops
from truewarp.ops import native
from truewarp.ops.logprobs import reference, tiles
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw

_ROWS, _VOCABULARY, _K = 300, 1000, 64


def _operands(device, dtype=torch.bfloat16, rows=_ROWS, vocabulary=_VOCABULARY, k=_K):
    draw = Draw(device, dtype)
    hidden, weight = draw.normal(rows, k), draw.normal(vocabulary, k, scale=3 * k**-0.5)
    return hidden.requires_grad_(), weight.requires_grad_(), draw.integers(0, vocabulary, rows)


def _gradients(outputs, leaves):
    upstream = Draw(outputs.device, torch.float32, seed=1).normal(*outputs.shape)
    return torch.autograd.grad(outputs, leaves, upstream.to(outputs.dtype))


def test_an_ignored_token_has_no_logprob_and_no_gradient(device):
    hidden, weight, tokens = _operands(device)
    tokens[::3] = -100
    logprobs = ops.linear_logprobs(hidden, weight, tokens, temperature=0.7)
    hidden_gradient, weight_gradient = _gradients(logprobs, (hidden, weight))
    assert not logprobs[::3].any()
    assert not hidden_gradient[::3].any()
    assert hidden_gradient[1::3].any(1).all()

    other = hidden.detach().clone()
    other[::3] *= -2
    logprobs = ops.linear_logprobs(other, weight, tokens, temperature=0.7)
    assert torch.equal(_gradients(logprobs, [weight])[0], weight_gradient)


def test_nan_logits_reach_the_gradient_unless_their_row_is_ignored(device):
    logits = Draw(device, torch.float32).normal(3, 50)
    logits[:2, 7] = torch.nan
    tokens = torch.tensor([-1, 3, 3], device=device)
    (gradient,) = _gradients(ops.token_logprobs(logits.requires_grad_(), tokens), [logits])
    assert not gradient[0].any()
    assert gradient[1].isnan().all()
    assert gradient[2].isfinite().all()


@pytest.mark.parametrize("output", [0, 1], ids=["logprobs", "entropy"])
def test_either_output_alone_has_its_gradient(device, output):
    hidden, weight, tokens = _operands(device, torch.float32)
    ours = ops.linear_logprobs(hidden, weight, tokens, temperature=0.7, return_entropy=True)[output]
    exact = reference.linear_logprobs(hidden.double(), weight.double(), tokens, 0.7)[output]
    leaves = hidden, weight
    torch.testing.assert_close(_gradients(ours, leaves), _gradients(exact, leaves), atol=1e-4, rtol=1e-4)


def test_a_frozen_operand_changes_no_bit_of_the_others_gradient(device):
    hidden, weight, tokens = _operands(device)
    apart = (
        *_gradients(ops.linear_logprobs(hidden, weight.detach(), tokens), [hidden]),
        *_gradients(ops.linear_logprobs(hidden.detach(), weight, tokens), [weight]),
    )
    assert (
        difference(apart, _gradients(ops.linear_logprobs(hidden, weight, tokens), (hidden, weight))) is None
    )


def test_leading_dimensions_and_autocast_change_no_bit(device):
    hidden, weight, tokens = _operands(device)
    flat = _gradients(ops.linear_logprobs(hidden, weight, tokens), (hidden, weight))
    with torch.autocast(torch.device(device).type, torch.float16):
        logprobs = ops.linear_logprobs(hidden.view(3, -1, _K), weight, tokens.view(3, -1))
        assert difference(_gradients(logprobs.flatten(), (hidden, weight)), flat) is None


def test_an_empty_batch_gives_the_weight_zeros(device):
    hidden, weight, tokens = _operands(device, rows=0)
    ops.linear_logprobs(hidden, weight, tokens).sum().backward()
    assert hidden.grad.shape == hidden.shape
    assert torch.equal(weight.grad, torch.zeros_like(weight))


def test_many_tiles_are_as_exact_as_one(device, monkeypatch):
    """Summing them in bf16 would more than double the error."""
    hidden, weight, tokens = _operands(device)
    wide = hidden.double(), weight.double()
    exact = _gradients(reference.linear_logprobs(*wide, tokens, 1.0)[0], wide)

    def errors():
        found = _gradients(ops.linear_logprobs(hidden, weight, tokens), (hidden, weight))
        return torch.stack([(ours - truth).norm() for ours, truth in zip(found, exact, strict=True)])

    whole, limits = errors(), tiles._Limits(forward_bytes=64 * 4 * _VOCABULARY, rows=8, columns=32)
    monkeypatch.setattr(tiles, "_LIMITS", {"cpu": limits, "cuda": limits})
    assert (errors() < 1.02 * whole).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (67, 250), (129, 1000), (1000, 8448), (3001, 520)])
def test_hoppers_fused_kernel_has_the_bits_of_its_parts(dtype, rows, columns):
    device = torch.device("cuda", 0)
    kernels = native.library(device)
    if not hasattr(kernels, "hopper_logit_gradients"):
        pytest.skip("needs Hopper")
    hidden, weight, tokens = (each.detach() for each in _operands(device, dtype, rows, columns, k=192))
    logits, first = ops.linear(hidden, weight, out_dtype=torch.float32), 8448
    terms = Draw(device, torch.float32, seed=1).normal(rows, 8).abs()
    terms[:, 0], terms[:, 6] = logits.amax(1), tokens + first
    fused, apart = Draw(device, dtype).poison(2, rows, columns)
    assert kernels.hopper_logit_gradients(hidden, weight, terms, first, fused)
    kernels.logit_gradients(logits, terms, first, apart)
    assert difference([fused], [apart]) is None
