import pytest
import torch
from torch.nn import functional

from truewarp import ops
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-6)])
def test_the_gated_norm_agrees_with_qwen3_next(device, dtype, tolerance):
    theirs = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    draw = Draw(device, dtype)
    x, gate, module = draw.normal(9, 4, 128), draw.normal(9, 4, 128), theirs.Qwen3NextRMSNormGated(128, 0.1)
    module.weight.data = draw.normal(128)
    ours = ops.gated_rms_norm(x, gate, module.weight, 0.1)
    torch.testing.assert_close(ours, module(x, gate), rtol=tolerance, atol=0)


def test_the_gated_norm_may_overwrite_its_gate(device):
    draw = Draw(device, torch.bfloat16)
    x, gate, weight = draw.normal(9, 4, 128), draw.normal(9, 4, 128), draw.normal(128)
    expected = ops.gated_rms_norm(x, gate, weight)
    assert difference([ops.gated_rms_norm(x, gate, weight, out=gate)], [expected]) is None


def test_modulate_broadcasts_each_argument_by_itself(device):
    draw = Draw(device, torch.float32)
    shapes = [(3, 5, 72), (3, 1, 72), (1, 1, 72), (3, 5, 72)]
    x, scale, shift, gate = leaves = [draw.normal(*shape).requires_grad_() for shape in shapes]
    ours = ops.modulate(x, scale, shift, gate, 0.1)
    expected = x + gate.sigmoid() * (functional.rms_norm(x, (72,), eps=0.1) * (1 + scale) + shift)
    torch.testing.assert_close(ours, expected)
    upstream = draw.normal(*x.shape)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in (ours, expected)))


@pytest.mark.parametrize("shape", [(3, 8), (2, 1, 8), (3, 3, 1)])
def test_a_modulation_that_does_not_line_up_is_named(shape):
    x = torch.ones(3, 3, 8)
    with pytest.raises(ValueError, match=r"^shift must have"):
        ops.modulate(x, x, torch.ones(shape), x)
