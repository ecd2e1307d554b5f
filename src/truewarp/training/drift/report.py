"""A run on disk: JSON that is enough to repeat it, and one HTML page."""

import base64
import dataclasses
import hashlib
import json
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from truewarp.errors import InputError
from truewarp.models.files import summary
from truewarp.ops.verification import machine
from truewarp.training.drift.comparisons import Batch, Drift
from truewarp.training.drift.loading import Source

FORMAT = 1
JSON_NAME, PAGE_NAME = "drift.json", "drift.html"
DTYPES = ("bfloat16", "float16", "float32")
# transformers reads other names as kernels to fetch from the Hub and run, which a report must not cause.
ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")
# Variables that change which kernels torch picks.
_VARIABLES = ("ATEN_CPU_CAPABILITY", "CUBLAS_WORKSPACE_CONFIG", "MKL_CBWR", "NVIDIA_TF32_OVERRIDE",
              "ONEDNN_MAX_CPU_ISA", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")  # fmt: skip


def describe(drift: Drift, source: Source, tokenizer: Any, device: torch.device) -> dict[str, Any]:
    """Return the report as plain data."""
    inspected = drift.batch.rows[: drift.batch.inspected]
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {
        "format": FORMAT,
        "model": dataclasses.asdict(source),
        "machine": machine.describe(device) | machine.versions("transformers") | variables,
        "token_texts": [[_token_text(tokenizer, token) for token in row] for row in inspected],
        **dataclasses.asdict(drift),
    }


def _token_text(tokenizer: Any, token: int) -> str:
    # A model's vocabulary is often padded beyond its tokenizer's.
    return tokenizer.decode([token]) if tokenizer is not None and token < len(tokenizer) else f"#{token}"


def write(report: dict[str, Any], folder: Path) -> None:
    text = json.dumps(report, allow_nan=False, separators=(",", ":"))
    for name, content in ((JSON_NAME, text + "\n"), (PAGE_NAME, _page(text))):
        unfinished = folder / f"{name}.partial"
        unfinished.write_text(content, encoding="utf-8")
        unfinished.replace(folder / name)


def _page(report: str) -> str:
    files = resources.files(__package__)
    script = files.joinpath("page.js").read_text(encoding="utf-8")
    parts = {
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Only "<" can end a script element, and in JSON it occurs only within strings.
        "report": report.replace("<", "\\u003c"),
    }
    template = files.joinpath("page.html").read_text(encoding="utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)


def read(path: Path) -> tuple[dict[str, Any], Source, Batch]:
    """Return an earlier report, with the model and the tokens that it ran."""
    try:
        report = json.loads(path.read_bytes())
        if report["format"] != FORMAT:
            raise ValueError(f"its format is {report['format']!r}, and this version reads {FORMAT}")
        source, batch = Source(**report["model"]), Batch(**report["batch"])
        for name, valid in {
            "model.name": isinstance(source.name, str),
            "model.revision": isinstance(source.revision, str | None),
            "model.dtype": source.dtype in DTYPES,
            "model.attention": source.attention in ATTENTIONS,
            "model.patched": isinstance(source.patched, bool),
            "batch.rows": isinstance(batch.rows, list),
            "machine": isinstance(report["machine"], dict),
            "comparisons": isinstance(report["comparisons"], dict),
        }.items():
            if not valid:
                raise ValueError(f"{name} is not valid")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except KeyError as error:
        raise InputError(f"{path} is no report of truewarp drift: it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is no report of truewarp drift: {summary(error)}") from None
    return report, source, batch
