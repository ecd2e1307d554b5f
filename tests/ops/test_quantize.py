"""`quantize` against independent definitions of its formats, and on extreme values."""

import functools

import pytest
import torch

from truewarp import ops
from truewarp.ops.quantization.cases import RECIPES, ROW_RECIPES
from truewarp.ops.quantization.conversion import QUANTIZE
from truewarp.ops.verification.invariance import difference
from truewarp.ops.verification.suite import Draw
from truewarp.ops.verification.views import map_tensors, tensors_in, transposed

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
decode = functools.partial(ops.dequantize, out_dtype=torch.float32)


def _name(recipe):
    return "-".join(str(value if value is not True else key) for key, value in recipe.items())


def _nearest(x, magnitudes):
    """By search, with ties to the even code."""
    order = torch.cat([magnitudes[0::2], magnitudes[1::2]])
    size = x.double().abs().clamp(max=magnitudes[-1])
    return order[(size[..., None] - order).abs().argmin(-1)].copysign(x)


def _every_finite(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    return every.where(every.isfinite(), 0).view(-1, 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_number_gets_the_nearest_code(dtype, device):
    x = _every_finite(dtype)
    codes = {name: ops.quantize(x.to(device), name, scale=1.0).values.cpu() for name in ("int8", "fp8")}
    assert torch.equal(codes["int8"], x.double().round().clamp(-128, 127).to(torch.int8))
    assert difference([codes["fp8"].double()], [_nearest(x, E4M3)]) is None

    # Beside a 6, a number's scale is 1 in both formats.
    beside = torch.stack([x.clamp(-6, 6), torch.full_like(x, 6)], -1).flatten(1)
    for found in (
        ops.quantize(beside.to(device), "mxfp4"),
        ops.quantize(beside.to(device), "nvfp4", scale=1.0),
    ):
        assert difference([decode(found).double().cpu()], [_nearest(beside, E2M1)]) is None


def test_mxfp4_follows_the_ocp_rule_and_the_gguf_package(device):
    quants = pytest.importorskip("gguf.quants")
    draw = Draw("cpu", torch.float32)
    x = draw.normal(64, 8, 32) * draw.integers(-100, 100, 64, 8, 1).float().exp2()
    found = ops.quantize(x.flatten(1).to(device), "mxfp4").to("cpu")

    scales = (x.double().abs().amax(-1, keepdim=True).log2().floor() - 2).exp2()
    assert torch.equal(found.scales.view(torch.float8_e8m0fnu).double(), scales[..., 0])
    assert torch.equal(decode(found).double(), (_nearest(x / scales, E2M1) * scales).flatten(1))
    theirs = quants.MXFP4.dequantize(quants.MXFP4.quantize(x.flatten(1).numpy()))
    assert torch.equal(decode(found), torch.from_numpy(theirs))


def test_nvfp4_has_two_levels_of_scales_and_its_first_code_in_the_low_bits(device):
    x = Draw("cpu", torch.float32).normal(16, 8, 16) * torch.arange(1.0, 9.0)[:, None]
    found = ops.quantize(x.flatten(1).to(device), "nvfp4").to("cpu")
    peaks = x.double().abs().amax(-1)
    torch.testing.assert_close(found.global_scales, (peaks.amax(1, keepdim=True) / (6 * 448)).float())
    scales = _nearest(peaks / 6 / found.global_scales, E4M3)
    assert torch.equal(found.scales.double(), scales)

    codes = torch.stack([found.values % 16, found.values // 16], -1).view(x.shape).long()
    wanted = _nearest(x / (scales * found.global_scales)[..., None], E2M1)
    assert torch.equal(torch.cat([E2M1, -E2M1])[codes], wanted)


@pytest.mark.parametrize("block", [(1, 0), (1, 32), (1, 128), (128, 128), (0, 0)], ids=str)
@pytest.mark.parametrize(("format", "largest"), [("int8", 127), ("fp8", 448)])
def test_each_block_is_scaled_to_fill_its_codes(format, largest, block, device):
    x = Draw("cpu", torch.bfloat16).normal(2, 131, 144)
    exact, rounded, shifted = (
        ops.quantize(x.to(device), format, block=block, **options).to("cpu")
        for options in ({}, {"power_of_two": True}, {"zeros": format == "int8"})
    )
    bands = x.double().split(block[0] or 131, 1)
    low, high = (
        torch.stack(
            [
                torch.stack([end(tile, (1, 2)) for tile in band.split(block[1] or 144, 2)], 1)
                for band in bands
            ],
            1,
        )
        for end in (torch.amin, torch.amax)
    )
    scales = high.maximum(-low) / largest
    torch.testing.assert_close(exact.scales.double(), scales, rtol=2e-7, atol=0)
    assert torch.equal(rounded.scales.double(), scales.log2().ceil().exp2())
    if format == "int8":
        ranges = high.clamp(min=0) - low.clamp(max=0)
        torch.testing.assert_close(shifted.scales.double(), ranges / 255, rtol=3e-7, atol=0)
        steps = shifted.scales.repeat_interleave(block[0] or 131, 1).repeat_interleave(block[1] or 144, 2)
        assert ((decode(shifted) - x).abs() <= 0.5001 * steps[:, :131, :144]).all()


def test_the_rotation_is_sylvesters_matrix_and_keeps_products(device):
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 5)
    found = ops.quantize(torch.eye(32, device=device), "int8", hadamard=True)
    assert torch.equal(found.values.cpu(), (127 * matrix).to(torch.int8))
    torch.testing.assert_close(decode(found).cpu(), torch.eye(32))

    x, weight = (Draw(device, torch.bfloat16, seed).normal(64, 256) for seed in (0, 1))
    x[:, 5] *= 100
    exact = x.double() @ weight.double().T
    plain, rotated = (
        ops.linear(
            *(ops.quantize(each, "int8", hadamard=on) for each in (x, weight)), out_dtype=torch.float32
        )
        for on in (False, True)
    )
    assert (rotated - exact).norm() < 0.6 * (plain - exact).norm()
    with pytest.raises(ValueError, match="both be quantised with hadamard"):
        ops.linear(ops.quantize(x, "int8", hadamard=True), ops.quantize(weight, "int8"))


@pytest.mark.parametrize("recipe", RECIPES, ids=_name)
def test_zeros_stay_zeros(recipe, device):
    found = ops.quantize(torch.zeros(3, 160, dtype=torch.bfloat16, device=device), **recipe)
    assert not decode(found).any()
    assert all((part > 0).all() for part in tensors_in(found) if part.dtype == torch.float32)


@pytest.mark.parametrize("recipe", [each for each in ROW_RECIPES if "scale" not in each], ids=_name)
def test_rows_of_any_size_are_kept_and_those_not_finite_show(recipe, device):
    row = Draw(device, torch.float32).normal(128).clamp(-3, 3)
    sizes = torch.tensor([2.0**-110, 1, 2.0**120, 2.0**-130, 1, 1, 1, 1], device=device)[:, None]
    x = (row * sizes).bfloat16()
    x[4, 9], x[5, 9], x[6, 9], x[7, 9] = 1e30, torch.inf, -torch.inf, torch.nan
    found = decode(ops.quantize(x, **recipe)).double()
    error = (found - x).norm(dim=1) / x.double().norm(dim=1)
    assert (error[[0, 1, 2, 4]] < {"int8": 0.02, "fp8": 0.07}.get(recipe["format"], 0.25)).all()
    # Subnormal numbers may be lost, but no more than that.
    assert error[3] <= 1
    assert found[5:, :16].isnan().all()


def test_a_static_scale_saturates(device):
    x = torch.tensor([1e9, -1e9, torch.inf, -torch.inf, torch.nan, 1.0], device=device)
    assert ops.quantize(x, "int8", scale=0.5).values.tolist() == [127, -128, 127, -128, 0, 2]
    assert (
        str(decode(ops.quantize(x, "fp8", scale=0.5)).tolist()) == "[224.0, -224.0, 224.0, -224.0, nan, 1.0]"
    )


def test_each_expert_may_be_given_its_own_scale_and_zero_point(device):
    x = Draw(device, torch.float16).normal(3, 5, 2 * 64)
    scale = torch.tensor([0.01, 0.02, 0.04], device=device)
    zeros = torch.tensor([-20, 0, 9], dtype=torch.int8, device=device)
    for function in (ops.quantize, ops.gated_activation_quantize):
        together = function(x, "int8", scale=scale, zeros=zeros)
        for expert in range(3):
            alone = function(x[expert], "int8", scale=scale[expert], zeros=zeros[expert])
            assert difference(tensors_in(together[expert]), tensors_in(alone)) is None
    assert (decode(ops.quantize(x, "int8", scale=scale, zeros=zeros)) - x)[x.abs() < 1].abs().max() <= 0.0201


@pytest.mark.parametrize("recipe", RECIPES, ids=_name)
def test_out_may_have_its_scales_by_column(recipe, device):
    x = Draw(device, torch.bfloat16).normal(130, 160)
    expected = ops.quantize(x, **recipe)
    out = map_tensors(
        lambda part: (
            torch.zeros_like(part) if part is expected.values else transposed(torch.zeros_like(part))
        ),
        expected,
    )
    assert ops.quantize(x, **recipe, out=out) is out
    assert difference(tensors_in(out), tensors_in(expected)) is None


@pytest.mark.parametrize("width", [256, 250])
def test_the_sum_may_overwrite_the_residual(width, device):
    x, residual, weight = (Draw(device, torch.bfloat16, seed).normal(5, width) for seed in range(3))
    expected = ops.rms_norm_quantize(x, weight[0], "fp8", residual=residual)
    out = (map_tensors(torch.zeros_like, expected[0]), residual)
    ops.rms_norm_quantize(x, weight[0], "fp8", residual=residual, out=out)
    assert difference(tensors_in(out), tensors_in(expected)) is None


def test_a_quantised_layer_compiles_for_any_batch(device):
    draw = Draw(device, torch.bfloat16)
    norm, scale = draw.normal(64), torch.tensor(0.1, device=device)
    up, down = ops.quantize(draw.normal(128, 64, scale=0.1), "int8"), ops.quantize(draw.normal(64, 64), "fp8")

    def layer(x):
        normed, total = ops.rms_norm_quantize(x, norm, "int8", residual=x, zeros=True)
        y = ops.linear(ops.gated_activation_quantize(ops.linear(normed, up), "fp8", scale=scale), down)
        return ops.quantize(y, "nvfp4"), ops.dequantize(ops.quantize(total, "fp8", block=(0, 0)))

    torch.compiler.reset()
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if scale.is_cuda else "aot_eager"
    )
    for rows in (5, 11):
        x = draw.normal(rows, 64)
        assert difference(tensors_in(compiled(x)), tensors_in(layer(x))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("width", [3 << power for power in range(4, 13)])
def test_the_fused_norm_sums_in_the_norms_order_with_any_team(width, monkeypatch):
    """Only a few codes in a million show another order, and fp16 shows the most."""
    draw = Draw("cuda", torch.float16)
    x, weight = draw.normal(2**23 // width, width), draw.normal(width)
    recipe = {"format": "int8", "block": (1, 32)}
    expected = tensors_in(ops.quantize(ops.rms_norm(x, weight), **recipe))
    monkeypatch.setattr(QUANTIZE, "run", lambda *_: pytest.fail("the two operators ran apart"))
    for pieces in (1, 8):  # A small call has a kernel of its own.
        found = [tensors_in(ops.rms_norm_quantize(rows, weight, **recipe)) for rows in x.chunk(pieces)]
        assert difference([torch.cat(parts) for parts in zip(*found, strict=True)], expected) is None
    ops.gated_activation_quantize(torch.cat([x, x], 1), **recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
def test_the_last_of_over_2_to_the_31_elements(block):
    matrix = Draw("cuda", torch.bfloat16).normal(256, 4096)
    found = ops.quantize(matrix.expand(2**11 + 1, -1, -1), "fp8", block=block)
    assert difference(tensors_in(found[-1]), tensors_in(ops.quantize(matrix, "fp8", block=block))) is None
    assert torch.equal(ops.dequantize(found)[-1], ops.dequantize(found[-1]))
