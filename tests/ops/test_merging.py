import itertools

import pytest
import torch

from truewarp import ops
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw


def _attend(q, k, v):
    offsets = (torch.tensor([0, len(each)], device=q.device) for each in (q, k))
    return ops.attention(q, k, v, *offsets, causal=False, return_lse=True)


@pytest.mark.parametrize("cuts", [(0, 30, 70), (0, 0, 1, 40, 70)])
def test_merged_parts_are_attention_over_all_the_keys(device, cuts):
    draw = Draw(device, torch.float16)
    q, k, v = draw.normal(5, 4, 128), draw.normal(70, 1, 128), draw.normal(70, 1, 128)
    parts, lses = zip(*(_attend(q, k[a:b], v[a:b]) for a, b in itertools.pairwise(cuts)), strict=True)
    if len(parts) > 2:
        parts, lses = torch.stack(parts), torch.stack(lses)
    merged = ops.merge_attention(parts, lses, return_lse=True)
    torch.testing.assert_close(merged, _attend(q, k, v), atol=1e-3, rtol=1e-3)


def test_empty_parts_have_no_effect_and_no_gradient(device):
    parts = Draw(device, torch.bfloat16).normal(2, 2, 16)
    lses = torch.tensor([[-torch.inf, -torch.inf], [-torch.inf, 1.5]], device=device)
    parts[lses.isinf()] = torch.nan
    out, lse = ops.merge_attention(parts.requires_grad_(), lses.requires_grad_(), return_lse=True)
    assert lse.tolist() == [-torch.inf, 1.5]
    assert difference(out, [torch.zeros_like(out[0]), parts[1, 1]]) is None

    (out.sum() + lse.sum()).backward()
    assert parts.grad.mean(2).tolist() == [[0, 0], [0, 1]]
    torch.testing.assert_close(lses.grad.cpu(), torch.tensor([[0.0, 0.0], [0.0, 1.0]]))


@pytest.mark.parametrize("count", [2, 3])
def test_out_may_be_any_part(device, count):
    draw = Draw(device, torch.float32)
    parts, lses = draw.normal(count, 9, 2, 520), draw.normal(count, 9, 2)
    expected = ops.merge_attention(parts, lses)
    for index in range(count):
        own = parts.clone()
        ops.merge_attention(own, lses, out=own[index])
        assert difference([own[index]], [expected]) is None


@pytest.mark.parametrize(
    ("parts", "lses", "message"),
    [
        ([torch.ones(2, 8)] * 3, [torch.ones(2)] * 3, "parts must be a pair of tensors, or any number"),
        ([torch.ones(2, 8), torch.ones(3, 8)], [torch.ones(2)] * 2, r"parts\[1\] must have shape"),
        ([torch.ones(2, 8)] * 2, torch.ones(2, 2), "lses must be a pair"),
        (torch.ones(0, 2, 8), torch.ones(0, 2), "parts must have shape"),
        (torch.ones(2, 3, 0), torch.ones(2, 3), "parts has heads of size 0"),
        (torch.ones(2, 3, 8), torch.ones(3, 2), "lses must have shape"),
    ],
)
def test_parts_that_do_not_fit_are_named(parts, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.merge_attention(parts, lses)
