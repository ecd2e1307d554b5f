"""From a file's metadata to what config.json would hold."""

from collections.abc import Mapping
from typing import Any

import torch

from truewarp import ops
from truewarp.errors import InputError
from truewarp.models.gguf_file.container import Entry
from truewarp.models.gguf_file.vocabulary import end_tokens

ROPE_FACTORS = "rope_freqs.weight"
# Mixtral is stored as a Llama that has experts.
_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe"}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
# What every Llama from 3.1 on has, besides its factor.
_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class _Settings:
    """The metadata under the architecture's name."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata, self._architecture = metadata, architecture

    def name(self, key: str) -> str:
        return f"{self._architecture}.{key}"

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(self.name(key), default)

    def size(self, key: str, default: int | None = None) -> int:
        if (value := self.get(key, default)) is None:
            raise InputError(f"the metadata lacks {self.name(key)}")
        if not isinstance(value, int) or value < 1:
            raise InputError(f"{self.name(key)} must be a positive integer, not {value!r}")
        return value

    def under(self, key: str) -> dict[str, Any]:
        prefix = f"{self.name(key)}."
        return {
            name[len(prefix) :]: value for name, value in self._metadata.items() if name.startswith(prefix)
        }


def config_options(metadata: Mapping[str, Any], entries: Mapping[str, Entry]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str) or architecture not in _MODEL_TYPES:
        raise InputError(
            f"general.architecture {architecture!r} is not supported (supported: {', '.join(_MODEL_TYPES)})"
        )
    if "token_embd.weight" not in entries:
        raise InputError("the file lacks token_embd.weight")
    settings = _Settings(metadata, architecture)
    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if settings.size(key, head_dim) != head_dim:
            raise InputError(
                f"{settings.name(key)} must be a head's size, {head_dim}, not {settings.get(key)}"
            )
    if not isinstance(eps := settings.get("attention.layer_norm_rms_epsilon"), float):
        raise InputError(
            f"the metadata lacks a number for {settings.name('attention.layer_norm_rms_epsilon')}"
        )
    options: dict[str, Any] = {
        "model_type": _MODEL_TYPES[architecture],
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": settings.size("feed_forward_length"),
        "num_hidden_layers": settings.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": settings.size("context_length"),
        "rms_norm_eps": eps,
        "rope_parameters": _rope(settings, head_dim, entries.get(ROPE_FACTORS)),
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "tie_word_embeddings": "output.weight" not in entries,
        "bos_token_id": None,
        "eos_token_id": end_tokens(metadata) or None,
    }
    if options["num_hidden_layers"] > len(entries):
        raise InputError(f"{settings.name('block_count')} is more than the file has tensors")
    if settings.get("attention.sliding_window"):
        window = settings.size("attention.sliding_window")
        if window < options["max_position_embeddings"]:
            raise InputError(
                f"sliding_window {window} is not supported: GGUF does not say which layers slide"
            )
    return options | _experts(settings, architecture, entries)


def _experts(settings: _Settings, architecture: str, entries: Mapping[str, Entry]) -> dict[str, Any]:
    if architecture != "qwen3moe" and not (architecture == "llama" and settings.get("expert_count")):
        return {}
    count, top_k = settings.size("expert_count"), settings.size("expert_used_count")
    if architecture == "llama":
        return {"model_type": "mixtral", "num_local_experts": count, "num_experts_per_tok": top_k}
    layers = range(settings.size("block_count"))
    return {
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": settings.size("expert_feed_forward_length"),
        "norm_topk_prob": bool(settings.get("expert_weights_norm", True)),
        "mlp_only_layers": [index for index in layers if f"blk.{index}.ffn_gate.weight" in entries],
    }


def _rope(settings: _Settings, head_dim: int, factors: Entry | None) -> dict[str, Any]:
    theta, scaling = settings.get("rope.freq_base", 10000.0), settings.under("rope.scaling")
    # A factor without a type is linear, and one of 0 or 1 is none.
    kind, factor = scaling.pop("type", "linear"), scaling.pop("factor", settings.get("rope.scale_linear", 0))
    if unknown := scaling.keys() - _YARN.keys() - {"finetuned"}:
        raise InputError(f"{settings.name('rope.scaling')}.{min(unknown)} is not supported")
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return {"rope_theta": theta} | (
            _llama3(theta, head_dim, factors) if factors else {"rope_type": "default"}
        )
    if factors:
        raise InputError(f"{ROPE_FACTORS} is not supported together with {kind} rope scaling")
    rope = {"rope_theta": theta, "rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling.setdefault("original_context_length", settings.size("context_length"))
        rope |= {name: scaling[key] for key, name in _YARN.items() if key in scaling}
    return rope


def _llama3(theta: float, head_dim: int, factors: Entry) -> dict[str, Any]:
    """The file has only what each frequency is divided by, so the settings are guessed and then confirmed."""
    if factors.format != "F32" or factors.shape != (head_dim // 2,):
        raise InputError(
            f"{ROPE_FACTORS} must be F32 [{head_dim // 2}], not {factors.format} {list(factors.shape)}"
        )
    scaling = {"rope_type": "llama3", "factor": factors.data.max().item(), **_LLAMA3}

    def frequencies(scaling: Mapping[str, Any] | None) -> torch.Tensor:
        cosines, sines = ops.rope_table(2, head_dim, theta=theta, scaling=scaling, device="cpu")[1].chunk(2)
        return torch.atan2(sines, cosines)

    try:
        confirmed = torch.allclose(frequencies(None) / frequencies(scaling), factors.data, rtol=1e-4)
    except (TypeError, ValueError) as error:
        raise InputError(f"rope.freq_base or {ROPE_FACTORS} is not valid: {error}") from None
    if not confirmed:
        raise InputError(f"{ROPE_FACTORS} is not supported: it is not the scaling of Llama 3.1")
    return scaling
