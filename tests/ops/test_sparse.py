"""The 2:4 sparse format, and what the shared cases of its product leave out."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from truewarp import ops
from truewarp.ops import native, sparse_gemm
from truewarp.ops.sparse_gemm import launch
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.trials import trials


def sparse(*shape, device="cpu"):
    return ops.quantize(Draw(device, torch.bfloat16).normal(*shape), "fp8_sparse")


def test_the_stored_bytes():
    weight = torch.zeros(1, 128)
    weight[0, :12] = torch.tensor([1, -448, 0, 2, 3, 3, 3, 3, 0, 0, 4, 0])
    stored = ops.quantize(weight, "fp8_sparse")
    assert (stored.shape, stored.values.shape, stored.scales.tolist()) == ((1, 128), (1, 80), [[1.0]])
    assert stored.values[0, :6].view(torch.float8_e4m3fn).tolist() == [-448, 2, 3, 3, 0, 4]
    # Columns 1 and 3, then 0 and 1; columns 0 and 2, then 0 and 1.
    assert stored.values[0, 64:66].tolist() == [0b0100_1101, 0b0100_1000]


@pytest.mark.parametrize("shape", [(600, 128), (2, 3, 256), (0, 128)])
def test_the_two_largest_of_each_four_keep_their_dense_fp8_values(device, shape):
    weight = Draw(device, torch.float32).normal(*shape)
    fours = weight.unflatten(-1, (-1, 4))
    pruned = fours.where(fours.abs() > fours.abs().kthvalue(2, keepdim=True).values, 0).flatten(-2)
    stored = ops.quantize(weight, "fp8_sparse")
    assert torch.equal(ops.dequantize(stored), ops.dequantize(ops.quantize(pruned, "fp8")))
    assert stored.values.nbytes == weight.numel() * 5 // 8


def test_rows_of_zeros_and_of_nan_stay_apart(device):
    weight = Draw(device, torch.bfloat16).normal(3, 128)
    weight[0], weight[1, 7] = 0, torch.nan
    x = ops.quantize(torch.ones_like(weight[:1]), "fp8")
    zero, nan, usual = ops.linear(x, ops.quantize(weight, "fp8_sparse"))[0]
    assert zero == 0 and nan.isnan() and usual.isfinite()


def test_leading_dimensions_and_a_gate(device):
    x, weight = Draw(device, torch.bfloat16).normal(2, 3, 128), sparse(16, 128, device=device)
    flat = ops.linear(ops.quantize(x.flatten(0, 1), "fp8"), weight)
    x = ops.quantize(x, "fp8")
    assert torch.equal(ops.linear(x, weight), flat.view(2, 3, 16))
    assert torch.equal(ops.linear(x[1][2], weight), flat[5])
    out = flat.new_empty(3, 2, 16).transpose(0, 1)
    assert ops.linear(x, weight, out=out) is out and torch.equal(out, flat.view(2, 3, 16))
    assert torch.equal(ops.gated_linear(x, weight), ops.gated_activation(flat).view(2, 3, 8))


X = torch.ones(2, 128, dtype=torch.bfloat16)
REFUSED = {
    "x must have a positive multiple of 128 columns": lambda: sparse(4, 576),
    r"block must be \(1, 0\)": lambda: ops.quantize(X, "fp8_sparse", block=(1, 128)),
    "hadamard is only for": lambda: ops.quantize(X, "fp8_sparse", hadamard=True),
    "x must be in fp8 .* not in floats": lambda: ops.linear(X, sparse(4, 128)),
    "x must be in fp8 .* not in int8": lambda: ops.linear(ops.quantize(X, "int8"), sparse(4, 128)),
    "x must have a scale for each row": lambda: ops.linear(
        ops.quantize(X, "fp8", block=(1, 64)), sparse(4, 128)
    ),
    "values must have a multiple of 80": lambda: dataclasses.replace(sparse(2, 128), values=X.byte()),
    r"scales must have shape \[4, 1\]": lambda: dataclasses.replace(sparse(4, 128), scales=torch.ones(4)),
    "zeros must be None": lambda: dataclasses.replace(sparse(4, 128), zeros=torch.ones(4, 1)),
    "hadamard must be False": lambda: dataclasses.replace(sparse(4, 128), hadamard=True),
    "fp8_sparse": lambda: ops.grouped_linear(ops.quantize(X, "fp8"), sparse(1, 4, 128), torch.tensor([0, 2])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_gpu_without_sparse_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(native, "library", lambda *_: SimpleNamespace())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setitem(sparse_gemm._LINEAR._kernels, X.device, launch.linear)
    x, weight = ops.Quantized("fp8", X.dtype, X.to(torch.float8_e4m3fn), torch.ones(2, 1)), sparse(4, 128)
    with pytest.raises(ValueError, match=r"compute capability 8\.9 or more .* this one has 8\.0"):
        ops.linear(x, weight)


@pytest.mark.gpu
def test_the_kernel_of_other_gpus_passes_the_shared_cases(monkeypatch):
    device = torch.empty(0, device="cuda").device
    portable = native.kernel("sparse_linear", device, "quantized")

    def on_aligned_copies(x, x_scales, weight, *others):
        portable(launch._in_vectors(x), x_scales, launch._in_vectors(weight), *others)

    monkeypatch.setitem(sparse_gemm._LINEAR._kernels, device, on_aligned_copies)
    chosen = [trial for trial in trials(device) if trial.suite.name == "sparse_linear"]
    assert chosen and {str(trial): found for trial in chosen if (found := trial.run().failures)} == {}


@pytest.mark.gpu
def test_a_row_of_weights_past_two_to_the_31_bytes():
    x, weight = ops.quantize(X.cuda(), "fp8"), sparse(2, 128, device="cuda")
    spread = weight.values.new_empty(2**31 + 80).as_strided((2, 80), (2**31, 1)).copy_(weight.values)
    far = dataclasses.replace(weight, values=spread)
    assert difference([ops.linear(x, far)], [ops.linear(x, weight)]) is None
