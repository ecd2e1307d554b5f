"""Decoders with seeded random weights, so that tests and benchmarks need no download."""

from dataclasses import replace
from typing import Any

import torch

from truewarp.models.config import ACTIVATIONS, DecoderConfig, Experts
from truewarp.models.decoder import Decoder
from truewarp.models.weights import EMBEDDING, HEAD, named_tensors
from truewarp.ops.devices import choose_device

QWEN3_0_6B = DecoderConfig(
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    layers=28,
    heads=16,
    kv_heads=8,
    head_dim=128,
    context_length=40960,
    rope_theta=1e6,
    qk_norm=True,
    tied_embeddings=True,
)
QWEN3_8B = replace(
    QWEN3_0_6B, hidden_size=4096, intermediate_size=12288, layers=36, heads=32, tied_embeddings=False
)
QWEN3_30B_A3B = replace(
    QWEN3_8B,
    hidden_size=2048,
    intermediate_size=6144,
    layers=48,
    kv_heads=4,
    experts=Experts(count=128, top_k=8, intermediate_size=768),
)


def random_decoder(
    config: DecoderConfig,
    *,
    seed: int = 0,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Decoder:
    """Build a decoder directly on `device`, with weights large enough for each of them to matter.

    The usual initialisation leaves attention so flat that a model would pass tests with rope removed.
    The weights follow from the seed and the type of device.
    """
    model = Decoder(config, choose_device(device), dtype)
    generator = torch.Generator(model.device).manual_seed(seed)
    for name, tensor in named_tensors(model).items():
        if name.endswith("norm.weight"):
            mean, deviation = 1.0, 0.3
        elif name.endswith("bias"):
            mean, deviation = 0.0, 0.5
        else:
            mean, deviation = 0.0, 1.5 * tensor.shape[-1] ** -0.5
        tensor.normal_(mean, deviation, generator=generator)
    return model


def _family(config: DecoderConfig) -> dict[str, Any]:
    """Return the transformers model type that has the config's features, and the options of its MLP."""
    experts = config.experts
    if experts is None:
        only_qkv_bias = config.qkv_bias and not config.output_bias
        model_type = "qwen3" if config.qk_norm else "qwen2" if only_qkv_bias else "llama"
        return {"model_type": model_type, "intermediate_size": config.intermediate_size}
    if config.qk_norm:
        options = {
            "model_type": "qwen3_moe",
            "intermediate_size": config.intermediate_size,
            "num_experts": experts.count,
            "moe_intermediate_size": experts.intermediate_size,
            "norm_topk_prob": experts.renormalize,
            "mlp_only_layers": list(experts.dense_layers),
        }
    elif experts.renormalize and not (experts.dense_layers or config.qkv_bias):
        size, count = experts.intermediate_size, experts.count
        options = {"model_type": "mixtral", "intermediate_size": size, "num_local_experts": count}
    else:
        raise ValueError("neither Qwen3-MoE nor Mixtral has this config's features")
    return options | {"num_experts_per_tok": experts.top_k}


def _with_windows(config: DecoderConfig, family: dict[str, Any]) -> dict[str, Any]:
    if not config.windows:
        return family
    window, *others = set(config.windows.values())
    family = family | {"sliding_window": window, "use_sliding_window": True}
    if not others and family["model_type"] in ("qwen2", "qwen3"):
        kinds = ["sliding" if layer in config.windows else "full" for layer in range(config.layers)]
        return family | {"layer_types": [f"{kind}_attention" for kind in kinds]}
    is_llama = family["model_type"] == "llama"
    if others or len(config.windows) < config.layers or (is_llama and (config.qkv_bias or config.mlp_bias)):
        raise ValueError("no supported family has this config's windows")
    return family | {"model_type": "mistral"} if is_llama else family


def as_transformers(model: Decoder) -> Any:
    """Return the stock transformers model, in eval mode, that shares `model`'s weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = model.config
    source = AutoConfig.for_model(
        **_with_windows(config, _family(config)),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=config.context_length,
        rms_norm_eps=config.norm_eps,
        hidden_act=next(name for name, kind in ACTIVATIONS.items() if kind == config.activation),
        rope_parameters={**config.rope_scaling, "rope_theta": config.rope_theta},
        attention_bias=config.output_bias,
        mlp_bias=config.mlp_bias,
        tie_word_embeddings=config.tied_embeddings,
        bos_token_id=None,
        eos_token_id=sorted(model.end_tokens) or None,
    )
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(source, dtype=model.dtype)
    tensors = named_tensors(model)
    twin.load_state_dict({HEAD: tensors[EMBEDDING], **tensors}, assign=True)
    if config.tied_embeddings:
        twin.lm_head.weight = twin.model.embed_tokens.weight
    # The rope frequencies are no part of a state dict, so they are still on the meta device.
    twin.model.rotary_emb = type(twin.model.rotary_emb)(source).to(model.device)
    return twin.eval()
