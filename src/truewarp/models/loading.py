"""From a Hub name or a folder to a decoder with its weights, tokenizer and end tokens."""

import os
from pathlib import Path
from typing import Any

import torch

from truewarp.errors import InputError
from truewarp.models.config import check_model_type, from_transformers
from truewarp.models.decoder import Decoder
from truewarp.models.files import VOCABULARY_FILES, Checkpoint, summary
from truewarp.models.inputs import is_integer
from truewarp.models.stored import FloatWeights, Shards
from truewarp.models.weights import check_tensors, copy_into
from truewarp.ops.checks import FLOATS
from truewarp.ops.devices import choose_device


def load_model(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Decoder:
    """Load a Llama, Qwen2 or Qwen3 checkpoint as a trainable `torch.nn.Module`.

    `device` defaults to CUDA where there is one, and `dtype` to that of the stored weights. `revision`
    is a branch, tag or commit on the Hub. A checkpoint that cannot be run exactly as its config
    describes raises `InputError`.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InputError(f"the model must be a Hub name or a folder, not a {type(name_or_folder).__name__}")
    device = choose_device(device)
    if dtype is not None and dtype not in FLOATS:
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    try:
        return _load(Checkpoint(name_or_folder, revision), device, dtype)
    except InputError as error:
        raise InputError(f"cannot load {name_or_folder}: {error}") from error.__cause__


def _load(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Decoder:
    options = checkpoint.read_json("config.json")
    check_model_type(options.get("model_type"))
    source = _transformers_config(options)
    config = from_transformers(source)
    end_tokens = _end_tokens(checkpoint, source)
    tokenizer = load_tokenizer(checkpoint.folder, source)
    weights = FloatWeights(Shards(checkpoint.weight_files()))
    check_tensors(weights, config)
    try:
        model = Decoder(config, device, dtype or weights.dtype)
    except torch.OutOfMemoryError:
        raise InputError(f"its weights do not fit in the free memory of {device}") from None
    copy_into(model, weights)
    model.tokenizer, model.end_tokens = tokenizer, end_tokens
    return model


def _transformers_config(options: dict[str, Any]) -> Any:
    # Imported late because it takes seconds, which a misspelt name should not cost.
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**options)
    except Exception as error:  # Its validators raise many unrelated types.
        raise InputError(f"config.json is not valid: {summary(error)}") from error


def _end_tokens(checkpoint: Checkpoint, source: Any) -> frozenset[int]:
    ends = None
    if (checkpoint.folder / "generation_config.json").is_file():
        ends = checkpoint.read_json("generation_config.json").get("eos_token_id")
    return as_end_tokens(source.eos_token_id if ends is None else ends)


def as_end_tokens(ends: Any) -> frozenset[int]:
    tokens = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if not all(map(is_integer, tokens)):
        raise InputError(f"eos_token_id must be a token id or a list of them, not {ends!r}")
    return frozenset(tokens)


def load_tokenizer(folder: Path, source: Any) -> Any:
    # Given no files, transformers would make up a tokenizer with an empty vocabulary.
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        return None
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, config=source, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"its tokenizer files cannot be read: {summary(error)}") from error
