"""Measure SmolLM2-135M-Instruct's perplexity in each format that fits its width of 576, and store it.

opticks.txt is the opening of Book I of Isaac Newton's Opticks (1730), which is in the public domain. It is
Distributed Proofreaders' transcription, from src/testdata in Debian's golang-1.19-src.

The stored GGUF rows are files that llama.cpp's llama-quantize made from the model in bf16, with --pure (which
rounds the tied embedding too) for all but Q4_K_M.
"""

import argparse
import datetime
import json
import math
import sys
from pathlib import Path

import torch

from truewarp import load_model
from truewarp.models.decoder import Decoder
from truewarp.ops.verification import machine

_HERE = Path(__file__).resolve().parent
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WINDOWS, _WINDOW_TOKENS = 8, 512
_EIGHT_BITS = ("int8", "fp8", "uint8", "w8a8-int8", "w8a8-fp8")
_FEWER_BITS = ("int4", "int4:32", "int2", "nvfp4", "mxfp4")
# How far the perplexity may rise with 8 bits.
_BAR = 0.02


@torch.no_grad()
def losses(model: Decoder, windows: list[list[int]]) -> torch.Tensor:
    return -torch.cat(model.logprobs(windows)).double().cpu()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", nargs="*", type=Path, help="GGUF files of the same model, to measure too")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    dense = load_model(_MODEL, device=arguments.device, dtype=torch.bfloat16)
    tokens = dense.tokenizer.encode((_HERE / "opticks.txt").read_text(encoding="utf-8"))
    windows = torch.tensor(tokens[: _WINDOWS * _WINDOW_TOKENS]).view(_WINDOWS, _WINDOW_TOKENS).tolist()
    baseline = losses(dense, windows)
    print(f"bf16: {baseline.mean().exp():.3f}", flush=True)
    rows = {}
    sources = {recipe: (_MODEL, recipe) for recipe in (*_EIGHT_BITS, *_FEWER_BITS)}
    for format, (source, recipe) in (sources | {path.name: (path, None) for path in arguments.gguf}).items():
        model = load_model(source, device=arguments.device, quantize=recipe)
        excess = losses(model, windows) - baseline
        rows[format] = row = {
            "quantization": model.quantization,
            "perplexity": round(math.exp((baseline + excess).mean()), 3),
            "change": round(math.expm1(excess.mean()), 5),
            # Of the mean loss, over the windows, since a window's tokens are not independent.
            "standard_error": round(float(excess.view(_WINDOWS, -1).mean(1).std()) / _WINDOWS**0.5, 5),
        }
        print(f"{format}: {row['perplexity']} ({row['change']:+.2%}), {model.quantization}", flush=True)
    results = {
        "date": datetime.date.today().isoformat(),
        "machine": machine.describe(dense.device),
        "model": _MODEL,
        "tokens": len(baseline),
        "bf16": round(math.exp(baseline.mean()), 3),
        "formats": rows,
    }
    (_HERE / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    missed = [format for format in _EIGHT_BITS if not rows[format]["change"] <= _BAR]
    if missed:
        print(f"more than {_BAR:.0%} above bf16: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
