"""Loading any causal checkpoint into transformers' own classes."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from truewarp.errors import InputError
from truewarp.models.files import Checkpoint, summary
from truewarp.models.loading import load_tokenizer
from truewarp.models.patching import patch
from truewarp.ops.verification.trials import require_kernels


@dataclass(frozen=True)
class Source:
    """Which model to run, and how. `load` replaces each None that it can with what it found."""

    name: str
    revision: str | None
    dtype: str | None
    attention: str | None
    patched: bool
    # Of config.json and the weights.
    sha256: str | None = None


def load(source: Source, device: torch.device) -> tuple[Any, Any, Source]:
    """Return the model, its tokenizer if it has one, and a source that names exactly this model."""
    try:
        if source.name.lower().endswith(".gguf"):
            raise InputError("drift runs transformers' own model, so it needs a checkpoint in safetensors")
        checkpoint = Checkpoint(source.name, source.revision)
        config = _config(checkpoint)
        tokenizer = load_tokenizer(checkpoint.folder, config)
        digest = _digest([checkpoint.folder / "config.json", *checkpoint.weight_files()])
        if source.sha256 not in (None, digest):
            raise InputError("its config or weights are not those of the run to be repeated")
        model = _model(checkpoint.folder, source, device)
    except InputError as error:
        raise InputError(f"cannot load {source.name}: {error}") from error.__cause__
    found = replace(
        source,
        # The Hub's cache names a snapshot after its commit.
        revision=None if Path(source.name).expanduser().is_dir() else checkpoint.folder.name,
        dtype=str(model.dtype).removeprefix("torch."),
        # In place of a missing flash-attn, transformers may take a build from the Hub under another name.
        attention=source.attention or model.config._attn_implementation,
        sha256=digest,
    )
    if source.patched:
        patch(model)
        require_kernels(device)
    return model, tokenizer, found


def _config(checkpoint: Checkpoint) -> Any:
    kind = checkpoint.read_json("config.json").get("model_type")
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not isinstance(kind, str) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"transformers has no causal language model of the type {kind!r:.60}, "
            "and a checkpoint's own code is never run"
        )
    try:
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # Its validators raise many unrelated types.
        raise InputError(f"config.json is not valid: {summary(error)}") from error


def _model(folder: Path, source: Source, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        with _quietly():
            model, loaded = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=source.dtype or "auto",
                attn_implementation=source.attention,
                trust_remote_code=False,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        model.to(device)
    except torch.OutOfMemoryError:
        raise InputError(f"its weights do not fit in the free memory of {device}") from None
    except Exception as error:  # Each architecture and weight format raises its own.
        raise InputError(summary(error)) from error
    # transformers fills these with random values, which no second run would see.
    if absent := sorted({*loaded["missing_keys"], *(name for name, *_ in loaded["mismatched_keys"])}):
        raise InputError(f"{len(absent)} of its weights are missing or misshapen, such as {absent[0]}")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' bar and its table of missing weights, which it prints even to a file."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _digest(paths: list[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
