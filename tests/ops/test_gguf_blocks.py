"""GGUF's block formats, against the gguf package's own decoding."""

import gguf
import pytest
import torch

from truewarp import ops
from truewarp.ops.gguf_blocks import reference
from truewarp.ops.gguf_blocks.layouts import LAYOUTS
from truewarp.ops.gguf_blocks.synthetic import random_blocks, set_halves
from truewarp.ops.verification.suite import Draw

every_format = pytest.mark.parametrize("format", LAYOUTS)


def by_the_package(values, format):
    return torch.from_numpy(gguf.dequantize(values.cpu().numpy(), gguf.GGMLQuantizationType[format]))


def any_blocks(format, rows=64, across=4):
    """Random bytes, with scales drawn from every finite fp16: subnormal, huge and negative ones too."""
    draw = Draw("cpu", torch.float32)
    blocks = draw.integers(0, 256, rows * across, LAYOUTS[format].size).to(torch.uint8)
    blocks[0], blocks[1] = 0, 255
    halves = draw.integers(-(2**15), 2**15, 2, len(blocks)).to(torch.int16).view(torch.float16)
    set_halves(blocks, format, *halves.nan_to_num(0))
    return blocks.view(rows, -1)


def test_the_formats_have_the_packages_sizes_and_include_all_its_iq_types():
    for format, layout in LAYOUTS.items():
        assert (layout.elements, layout.size) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    assert {kind.name for kind in gguf.GGMLQuantizationType if kind.name.startswith("IQ")} <= LAYOUTS.keys()


@every_format
def test_the_reference_equals_the_package(format):
    values = any_blocks(format)
    assert torch.equal(reference.decode(values, format), by_the_package(values, format))


@every_format
def test_the_kernel_equals_the_package_rounded_once(format, device):
    values = any_blocks(format)
    expected = by_the_package(values, format)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        decoded = ops.dequantize(ops.Quantized(format, dtype, values.to(device)))
        assert torch.equal(decoded.cpu(), expected.to(dtype))


@every_format
def test_a_row_of_zeros_gives_zeros(format, device):
    weight = random_blocks(Draw(device, torch.bfloat16), format, 3, 256)
    weight.values[1] = 0
    product = ops.linear(Draw(device, torch.bfloat16).normal(2, 256), weight)
    assert (product != 0).any(0).tolist() == [True, False, True]


def test_no_step_of_a_product_holds_the_whole_weight():
    draw = Draw("cpu", torch.bfloat16)
    x, weight = draw.normal(2, 1024), random_blocks(draw, "Q4_K", 4096, 1024)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.linear(x, weight)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < weight.nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"values": torch.zeros(2, 143, dtype=torch.uint8)},
            "values must have a multiple of 144 columns in Q4_K",
        ),
        ({"values": torch.zeros(2, 144, dtype=torch.int8)}, "values must have dtype torch.uint8"),
        ({"scales": torch.ones(2, 1)}, "Q4_K keeps its scales in its blocks"),
        ({"block": (1, 32)}, "Q4_K keeps its scales in its blocks"),
        ({"format": "Q4_K_M"}, "format must be one of .*Q4_K.* not 'Q4_K_M'"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, message):
    parts = {"format": "Q4_K", "dtype": torch.bfloat16, "values": torch.zeros(2, 144, dtype=torch.uint8)}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.Quantized(**parts | changes)
