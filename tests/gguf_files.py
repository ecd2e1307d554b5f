"""Writes transformers models as GGUF files, by the conventions of llama.cpp's converter."""

import json

import gguf
import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from truewarp.ops.gguf_blocks.synthetic import random_blocks
from truewarp.ops.verification.suite import Draw

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def write_gguf(path, model, format_of=lambda name: "F32", *, tokenizer=None, change=None, **options):
    """Store each matrix in `format_of(its GGUF name)`, and leave in `model` the weights that the file has.

    The package cannot quantise to most formats, so those get random blocks. `change` is given the writer.
    """
    config, draw = model.config, Draw("cpu", torch.float32)
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **options)
    _describe(writer, config)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in _tensors(model, names):
        if architecture == gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
            rows = torch.arange(len(weight)).view(-1, 2, config.head_dim // 2).transpose(1, 2).flatten()
        else:
            rows = torch.arange(len(weight))
        kind = gguf.GGMLQuantizationType[format_of(name) if weight.dim() > 1 else "F32"]
        try:
            data = gguf.quantize(weight[rows].numpy(), kind)
        except NotImplementedError:
            data = random_blocks(draw, kind.name, *weight.shape, scale=weight.std().item()).values.numpy()
        weight[rows] = torch.from_numpy(gguf.dequantize(data, kind))
        writer.add_tensor(name, data, raw_dtype=kind)
    if tokenizer is not None:
        _add_vocabulary(writer, tokenizer)
    if change is not None:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(model, names):
    for name, parameter in model.named_parameters():
        weight, layer = parameter.detach(), name.split(".")[2:3]
        if name.endswith("experts.gate_up_proj"):
            for projection, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield f"blk.{layer[0]}.ffn_{projection}_exps.weight", half
        elif name.endswith("experts.down_proj"):
            yield f"blk.{layer[0]}.ffn_down_exps.weight", weight
        elif name.endswith("mlp.gate.weight"):
            yield f"blk.{layer[0]}.ffn_gate_inp.weight", weight
        elif ".mlp." in name:
            projection, kind = name.split(".")[-2:]
            yield f"blk.{layer[0]}.ffn_{projection.removesuffix('_proj')}.{kind}", weight
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight


def _describe(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(
            config.num_local_experts if config.model_type == "mixtral" else config.num_experts
        )
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if "original_max_position_embeddings" in rope:
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_vocabulary(writer, tokenizer):
    """For a byte-level BPE tokenizer."""
    kinds, added = gguf.TokenType, tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_types(
        [kinds.CONTROL if token in added else kinds.NORMAL for token in range(len(tokenizer))]
    )
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
