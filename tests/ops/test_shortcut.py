"""Once a device's kernel is known, the commonest calls skip the full checks. Nothing else may change."""

import pytest
import torch

from truewarp import ops
from truewarp.ops.dispatch import Operator
from truewarp.ops.verification.accuracy import exact
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import suites


@pytest.fixture
def call(device):
    call = suites()["rms_norm"].call(Draw(device, torch.bfloat16), rows=5, width=64)
    call()
    return call


@pytest.fixture(params=["rms_norm", "linear"])
def either(request, call):
    if request.param == "linear":
        call = suites()["linear"].call(call.draw, rows=5, n=16, k=64)
        call()
    return call


def test_it_is_taken_and_has_the_same_bits(call, monkeypatch):
    expected = call(out=torch.empty_like(call["x"]))
    monkeypatch.delattr(Operator, "__call__")
    assert difference(call(), expected) is None
    with torch.no_grad():
        assert difference(call(weight=torch.nn.Parameter(call["weight"])), expected) is None


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("x", lambda x: x[0, 0]),
        ("x", torch.Tensor.to_sparse),
        ("x", torch.Tensor.to_sparse_csr),
        ("weight", lambda weight: weight[..., 1:]),
        ("weight", lambda weight: weight[None]),
        ("weight", torch.Tensor.half),
        ("weight", torch.Tensor.to_sparse),
        ("weight", lambda weight: weight.to("meta")),
    ],
)
def test_a_wrong_tensor_is_still_named(either, name, change):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        either.map(change, [name]).invoke()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn, torch.int16, torch.complex64])
def test_a_wrong_dtype_that_both_share_is_still_named(either, dtype):
    with pytest.raises(TypeError, match=r"^x must have dtype"):
        either.map(lambda tensor: tensor.to(dtype)).invoke()


@pytest.mark.gpu
def test_a_weight_on_the_host_is_still_named():
    x = torch.ones(2, 8, device="cuda")
    ops.rms_norm(x, x[0])
    with pytest.raises(ValueError, match=r"^weight must be on cuda"):
        ops.rms_norm(x, torch.ones(8))


def test_the_result_is_contiguous_whatever_x_is(call):
    assert call(x=call["x"].T.contiguous().T)[0].is_contiguous()


@pytest.mark.parametrize("name", ["eps", "weight_offset"])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan, True, None])
def test_a_wrong_setting_is_still_named(call, name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call(**{name: value})


def test_gradients_and_the_reference_do_not_take_it(call):
    assert ops.rms_norm(call["x"], torch.nn.Parameter(call["weight"])).requires_grad
    assert exact(call)[0].dtype == torch.float64


def test_linear_takes_it_and_still_checks_shapes(device, monkeypatch):
    call = suites()["linear"].call(Draw(device, torch.bfloat16), rows=6, n=32, k=64)
    (expected,) = call(out_dtype=torch.bfloat16)
    monkeypatch.delattr(Operator, "__call__")
    assert difference(call(x=call["x"].view(2, 3, 64)), (expected.view(2, 3, 32),)) is None
    assert difference(call(x=call["x"][0]), (expected[0],)) is None
    for name, wrong in (
        ("x", call["x"][0, 0]),
        ("weight", call["weight"][:, 1:]),
        ("weight", call["weight"][0]),
    ):
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            call(**{name: wrong})
