"""Takes the calls that Hopper's kernel did not: those on other GPUs, and views that no kernel reads."""

import torch
from torch import Tensor

from truewarp.ops import native


def _in_vectors(matrix: Tensor) -> Tensor:
    stride, step = matrix.stride()
    fits = step == 1 and stride > 0 and (stride | matrix.data_ptr()) % 16 == 0
    return matrix if fits else matrix.new_empty(matrix.shape).copy_(matrix)


def linear(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    library = native.library(x.device, "quantized")
    # Hopper's two instructions round differently, so it never takes the other GPUs' kernel.
    kernel = getattr(library, "hopper_sparse_linear", None) or getattr(library, "sparse_linear", None)
    if kernel is None:
        major, minor = torch.cuda.get_device_capability(x.device)
        raise ValueError(
            "weight is in fp8_sparse, which needs a GPU of compute capability 8.9 or more and CUDA 12.5 or "
            f"newer, and this one has {major}.{minor}; use ops.dequantize, or a dense format"
        )
    if out.numel():
        kernel(_in_vectors(x), x_scales, _in_vectors(weight), weight_scales, bias, out)
