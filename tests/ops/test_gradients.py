import pytest
import torch
from torch.utils.checkpoint import checkpoint

from truewarp import ops
from truewarp.ops.dispatch import Operator, use_reference
from truewarp.ops.verification import gradients
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw, poisoned_allocations
from truewarp.ops.verification.trials import suites


def _is_differentiable(trial):
    return trial.suite.differentiable and not trial.suite.writes


def _is_worth_checking(trial):
    """A CPU mostly differentiates the reference, which has no thresholds."""
    return _is_differentiable(trial) and (trial.device.type == "cuda" or trial.case.typical)


@pytest.mark.trials(where=_is_worth_checking)
def test_gradients_are_accurate_and_repeat(trial):
    assert list(gradients.faults(trial.call(), layouts=trial.case.typical)) == []


@pytest.mark.trials(where=_is_differentiable)
def test_an_empty_batch_has_zero_gradients(typical):
    call, _, leaves = gradients.on_leaves(typical.call(**typical.suite.empty))
    with poisoned_allocations():
        found = torch.autograd.grad(sum(output.sum() for output in call.invoke()), leaves)
    assert not any(gradient.any() for gradient in found)


@pytest.mark.parametrize("bias", [False, True])
def test_gradients_of_an_fp32_product(device, bias):
    call = suites()["linear"].call(
        Draw(device, torch.bfloat16), rows=37, n=208, k=320, bias=bias, fp32_out=True
    )
    assert list(gradients.faults(call)) == []


def test_the_check_notices_a_gradient_that_is_one_percent_off(device, monkeypatch):
    right = Operator.gradients
    monkeypatch.setattr(Operator, "gradients", lambda *given: [1.01 * each for each in right(*given)])
    call = suites()["rms_norm"].call(Draw(device, torch.bfloat16), rows=37, width=576)
    assert len(list(gradients.faults(call))) == 2


class _Block:
    """The row-wise and matrix operators, joined as in a decoder."""

    def __init__(self, device, dtype=torch.float32):
        draw = Draw(device, dtype)
        shapes = [(50, 128), (128,), (256, 128), (64,), (64,), (256, 128)]
        self.weights = [draw.normal(*shape, scale=0.3).requires_grad_() for shape in shapes]
        self.tokens, self.cos_sin = draw.integers(0, 50, 33), ops.rope_table(50, 64, device=device)

    def __call__(self):
        table, norm, projection, q_norm, k_norm, gate_up = self.weights
        residual = ops.embedding(self.tokens, table)
        q, k = ops.linear(ops.rms_norm(residual, norm), projection).unflatten(1, (4, 64)).chunk(2, 1)
        q, k = ops.rope(*ops.rms_norm((q, k), (q_norm, k_norm)), self.tokens, self.cos_sin)
        x, residual = ops.add_rms_norm((q * k).flatten(1), residual, norm)
        return ops.add_rms_norm(ops.gated_linear(x, gate_up), residual, norm)[0]

    def gradients(self, output):
        upstream = Draw(output.device, output.dtype, seed=1).normal(*output.shape)
        return torch.autograd.grad(output, [each for each in self.weights if each.requires_grad], upstream)


def test_autocast_and_checkpointing_change_no_bits(device):
    block = _Block(device)
    expected = block.gradients(block())
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert difference(block.gradients(block()), expected) is None
    assert difference(block.gradients(checkpoint(block, use_reentrant=False)), expected) is None


def test_freezing_some_weights_leaves_the_gradients_of_the_others(device):
    block = _Block(device)
    expected = block.gradients(block())
    for trained in range(len(expected)):
        for index, weight in enumerate(block.weights):
            weight.requires_grad_(index == trained)
        assert difference(block.gradients(block()), [expected[trained]]) is None


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "rope"])
def test_one_of_two_outputs_may_go_unused(device, name, used):
    draw = Draw(device, torch.float32)
    x, y, weight = (draw.normal(*shape).requires_grad_() for shape in [(5, 2, 64), (5, 2, 64), (64,)])
    arguments = {
        "rms_norm": ((x, y), (weight, weight)),
        "add_rms_norm": (x, y, weight),
        "rope": (x, y, draw.integers(0, 9, 5), ops.rope_table(9, 64, device=device)),
    }[name]

    def differentiate():
        loss = getattr(ops, name)(*arguments)[used].sum()
        return torch.autograd.grad(loss, (x, y, weight), materialize_grads=True)

    with use_reference():
        expected = differentiate()
    torch.testing.assert_close(differentiate(), expected)


def test_a_rope_table_can_be_learnt(device):
    q = Draw(device, torch.float32).normal(1, 1, 2)
    cos_sin = ops.rope_table(1, 2, device=device).requires_grad_()
    ops.rope(q, q, torch.zeros(1, dtype=torch.int64, device=device), cos_sin)[0].sum().backward()
    first, second = q.flatten()
    torch.testing.assert_close(cos_sin.grad[0], torch.stack([first + second, first - second]))


def test_rope_and_the_residual_sum_keep_no_input_alive(device):
    draw, saved = Draw(device, torch.bfloat16), []
    x, y = (draw.normal(5, 2, 64).requires_grad_() for _ in range(2))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.data_ptr()), lambda _: None
    ):
        ops.rope(x, y, draw.integers(0, 9, 5), ops.rope_table(9, 64, device=device))
        total = ops.add_rms_norm(x, y, draw.normal(64))[1]
    assert total.data_ptr() in saved
    assert {x.data_ptr(), y.data_ptr()}.isdisjoint(saved)


def test_inductor_compiles_the_backward_of_a_block(device):
    block = _Block(device)
    torch.compiler.reset()
    compiled = torch.compile(block.__call__, fullgraph=True)
    # Inductor may add a shared weight's gradients in another order.
    torch.testing.assert_close(block.gradients(compiled()), block.gradients(block()), rtol=1e-4, atol=1e-4)
