"""Tiny checkpoints in block FP8, GPTQ and AWQ, each beside a dense one of the weights that it stands for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}


def gptq(bits=4, group_size=32, **options):
    return {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False} | options


def _words(codes, bits, order=None):
    """Pack along the last dimension. Field `i` of a word gets entry `order[i]` of its run."""
    runs = codes.long().unflatten(-1, (-1, 32 // bits))
    return sum(
        runs[..., entry] << bits * field for field, entry in enumerate(order or range(32 // bits))
    ).int()


def _fp8(weight):
    rows, columns = weight.shape
    scales = (torch.rand(-(-rows // 128), -(-columns // 128)) + 1) * weight.abs().max() / 448
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    values = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.float() * each


def _codes(weight, config):
    bits, (rows, columns) = config["bits"], weight.shape
    size = columns if config["group_size"] == -1 else config["group_size"]
    g_idx = (torch.randperm(columns) if config.get("desc_act") else torch.arange(columns)) // size
    groups, middle = int(g_idx.max()) + 1, 2 ** (bits - 1)
    scales = ((torch.rand(groups, rows) + 1) * weight.std() / middle).half()
    zeros = torch.full((groups, rows), middle)
    if not config.get("sym"):
        zeros += torch.randint(-1, 2, zeros.shape)
        zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    codes = ((weight.T / scales[g_idx]).round() + zeros[g_idx]).clamp(0, 2**bits - 1)
    meant = ((codes - zeros[g_idx]) * scales[g_idx].float()).T
    if config["quant_method"] == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {
            "qweight": _words(codes, 4, order),
            "qzeros": _words(zeros, 4, order),
            "scales": scales,
        }, meant
    if config.get("checkpoint_format") != "gptq_v2":
        zeros = (zeros - 1) % 2**bits
    parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(zeros, bits), "scales": scales}
    return parts | {"g_idx": g_idx.int()}, meant


def save_packed(original, folder, config, *, kept=("lm_head",)):
    """Pack a copy of the checkpoint `original` in fp16, but for matrices whose names hold one of `kept`.

    Return the folders of the packed checkpoint and of its dense twin.
    """
    packed, twin = {}, {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, tensor in load_file(original / "model.safetensors").items():
            module, _, kind = name.rpartition(".")
            parts, meant = {kind: tensor.half()}, tensor
            if tensor.dim() == 2 and not any(part in name for part in ("embed_tokens", ".gate.", *kept)):
                parts, meant = _fp8(tensor) if config["quant_method"] == "fp8" else _codes(tensor, config)
            packed |= {f"{module}.{part}": values.contiguous() for part, values in parts.items()}
            twin[name] = meant.half().contiguous()
    for name, tensors in (("packed", packed), ("twin", twin)):
        save_file(tensors, shutil.copytree(original, folder / name) / "model.safetensors")
    path = folder / "packed" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))
    return folder / "packed", folder / "twin"
