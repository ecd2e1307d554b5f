"""The tokenizer and the end tokens that a file's metadata describes."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truewarp.errors import InputError
from truewarp.models.files import summary

_CONTROL = 3
# A file names one end token where its checkpoint had several. llama.cpp knows the others by their text.
_END_TEXTS = {"<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"}
_LLAMA3_SPLITS = ("llama3", "llama-v3", "llama-bpe")


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
    ends = [metadata[key] for key in keys if key in metadata]
    texts, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type")
    if isinstance(texts, list) and isinstance(kinds, list):
        pairs = enumerate(zip(texts, kinds, strict=False))
        ends += [token for token, (text, kind) in pairs if kind == _CONTROL and text in _END_TEXTS]
    return ends


def load_tokenizer(path: Path, metadata: Mapping[str, Any]) -> Any:
    """Return transformers' reading of the vocabulary, or None if the file has none."""
    if "tokenizer.ggml.tokens" not in metadata:
        return None
    from transformers import PreTrainedTokenizerFast

    split, is_bytes = metadata.get("tokenizer.ggml.pre"), metadata.get("tokenizer.ggml.model") == "gpt2"
    try:
        # `from_pretrained` would prefer any tokenizer.json in the folder, whichever model it is for.
        tokenizer = PreTrainedTokenizerFast(gguf_file=path.name, name_or_path=str(path.parent))
        starts = split in _LLAMA3_SPLITS or not is_bytes
        tokenizer.add_bos_token = bool(metadata.get("tokenizer.ggml.add_bos_token", starts))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"its tokenizer cannot be read: {summary(error)}") from error
    if is_bytes:
        _complete_split(tokenizer.backend_tokenizer, split)
    return tokenizer


def _complete_split(core: Any, split: Any) -> None:
    """A file only names how text is cut before merging, and transformers falls back on GPT-2's way."""
    from tokenizers import pre_tokenizers

    if split in _LLAMA3_SPLITS:
        core.model.ignore_merges = True
    if split == "smollm":
        digits = pre_tokenizers.Digits(individual_digits=True)
        core.pre_tokenizer = pre_tokenizers.Sequence([digits, core.pre_tokenizer])
    elif split not in (None, "default", "gpt-2") and "Split(" not in repr(core.pre_tokenizer):
        warnings.warn(
            f"transformers does not know tokenizer.ggml.pre {split!r}, so text may get other tokens than the "
            "model was trained on. Set the model's `tokenizer` to its own, or give token ids",
            RuntimeWarning,
            stacklevel=2,
        )
