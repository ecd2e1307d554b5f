"""The decoder's dimensions, and their translation from a transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truewarp import ops
from truewarp.errors import InputError
from truewarp.ops.routing import MAX_EXPERTS, MAX_TOP_K

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Options that would change the maths if they were set, and that the decoder does not implement.
_UNSUPPORTED = (
    "quantization_config",
    "rope_interleaved",
    "dual_chunk_attention_config",
    "per_layer_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)
# The rope table has a row for every position.
_MAX_CONTEXT = 2**21
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The mixture of experts that takes the MLP's place in all but the `dense_layers`."""

    count: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True
    dense_layers: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """Everything besides the weights that decides a decoder's results."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float = 1e-6
    activation: str = "silu"
    rope_theta: float = 10000.0
    rope_scaling: Mapping[str, Any] = field(default_factory=lambda: {"rope_type": "default"})
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    experts: Experts | None = None
    # The sliding window of each layer that has one, by the layer's index.
    windows: Mapping[int, int] = field(default_factory=dict)

    def experts_of(self, layer: int) -> Experts | None:
        """Return the experts of a sparse layer, and None for a dense one."""
        return None if self.experts is None or layer in self.experts.dense_layers else self.experts


def check_model_type(model_type: object) -> None:
    """Refuse a family of models that the decoder does not implement."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise _unsupported("model_type", model_type, ", ".join(ARCHITECTURES))


def from_transformers(source: Any) -> DecoderConfig:
    """Translate a transformers config, refusing by name each option that the decoder cannot honour."""
    check_model_type(source.model_type)
    _check_options(source)
    for name in _SIZES:
        _size(source, name)
    if not 0 <= source.rms_norm_eps < 1:
        raise InputError(f"rms_norm_eps must be from 0 to 1, not {source.rms_norm_eps!r}")
    heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
    if heads % kv_heads:
        raise InputError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // heads
    if head_dim not in range(8, 257, 8):
        raise _unsupported("head_dim", head_dim, "multiples of 8 up to 256")

    scaling, context_length = _rope(source, head_dim)
    # Each family reads only its own options: Qwen2 always has query, key and value biases and no others.
    attention_bias = source.model_type not in ("qwen2", "mistral", "mixtral") and source.attention_bias
    return DecoderConfig(
        vocab_size=source.vocab_size,
        hidden_size=source.hidden_size,
        intermediate_size=source.intermediate_size,
        layers=source.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_length=context_length,
        norm_eps=source.rms_norm_eps,
        activation=ACTIVATIONS[source.hidden_act],
        rope_theta=source.rope_parameters["rope_theta"],
        rope_scaling=scaling,
        qk_norm=source.model_type in ("qwen3", "qwen3_moe"),
        qkv_bias=attention_bias or source.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=source.model_type == "llama" and source.mlp_bias,
        tied_embeddings=source.tie_word_embeddings,
        experts=_experts(source),
        windows=_windows(source, context_length),
    )


def _size(source: Any, name: str) -> int:
    if not isinstance(size := getattr(source, name), int) or size < 1:
        raise InputError(f"{name} must be a positive integer, not {size!r}")
    return size


def _experts(source: Any) -> Experts | None:
    if source.model_type == "mixtral":
        count_name, size_name, renormalize, dense = "num_local_experts", "intermediate_size", True, []
    elif source.model_type == "qwen3_moe" and source.num_experts != 0:
        count_name, size_name, renormalize = "num_experts", "moe_intermediate_size", source.norm_topk_prob
        step, layers = _size(source, "decoder_sparse_step"), range(source.num_hidden_layers)
        dense = [index for index in layers if index in source.mlp_only_layers or (index + 1) % step]
    else:
        return None
    count, top_k = _size(source, count_name), _size(source, "num_experts_per_tok")
    if count > MAX_EXPERTS:
        raise _unsupported(count_name, count, f"up to {MAX_EXPERTS}")
    if top_k > min(count, MAX_TOP_K):
        raise _unsupported("num_experts_per_tok", top_k, f"up to {count_name}, and up to {MAX_TOP_K}")
    return Experts(
        count=count,
        top_k=top_k,
        intermediate_size=_size(source, size_name),
        renormalize=renormalize,
        dense_layers=tuple(dense),
    )


def _check_options(source: Any) -> None:
    architecture = ARCHITECTURES[source.model_type]
    if source.architectures and architecture not in source.architectures:
        raise _unsupported("architectures", source.architectures, architecture)
    if source.hidden_act not in ACTIVATIONS:
        raise _unsupported("hidden_act", source.hidden_act, ", ".join(ACTIVATIONS))
    options = source.to_dict()
    for name in _UNSUPPORTED:
        if options.get(name):
            raise InputError(f"{name} is not supported")
    if "AutoModelForCausalLM" in str(options.get("auto_map")):
        raise InputError("auto_map is not supported: the checkpoint asks for model code of its own")
    if options.get("is_causal") is False:
        raise _unsupported("is_causal", False, "causal attention")


def _windows(source: Any, context_length: int) -> dict[int, int]:
    """A dense Qwen names its sliding layers. In the other families all slide or none, and in Llama none."""
    window, layers = getattr(source, "sliding_window", None), range(source.num_hidden_layers)
    given = getattr(source, "layer_types", None)
    kinds = [_FULL if window is None else _SLIDING for _ in layers]
    if source.model_type in ("qwen2", "qwen3"):
        kinds = list(given or kinds)[: len(layers)]
    elif given and set(given) != set(kinds):
        raise _unsupported(
            "layer_types", given, f"for {source.model_type}, only {kinds[0]} as sliding_window says"
        )
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        raise _unsupported("layer_types", unknown.pop(), f"{_FULL}, {_SLIDING}")
    if _SLIDING not in kinds or (size := _size(source, "sliding_window")) >= context_length:
        return {}
    if source.model_type == "llama":
        raise _unsupported(
            "sliding_window", window, "full attention in Llama, which transformers runs without a window"
        )
    return {layer: size for layer, kind in enumerate(kinds) if kind == _SLIDING}


def _rope(source: Any, head_dim: int) -> tuple[dict[str, Any], int]:
    """Return the rope scaling and the context length that it allows."""
    scaling = dict(source.rope_parameters)
    if scaling.get("rope_type") not in _ROPE_TYPES:
        raise _unsupported("rope_type", scaling.get("rope_type"), ", ".join(_ROPE_TYPES))
    theta = scaling.pop("rope_theta", None)
    if (fraction := scaling.pop("partial_rotary_factor", None)) not in (None, 1):
        raise _unsupported("partial_rotary_factor", fraction, "1.0")
    context_length, trained = source.max_position_embeddings, scaling.get("original_max_position_embeddings")
    yarn = scaling["rope_type"] == "yarn"
    try:
        if yarn and scaling.get("factor") is None:
            scaling["factor"] = context_length / trained
        ops.rope_table(1, head_dim, theta=theta, scaling=scaling, device="cpu")
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"rope_theta or rope_scaling is not valid: {error}") from None
    if yarn:
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings as it was.
        context_length = max(context_length, int(trained * scaling["factor"]))
    if context_length > _MAX_CONTEXT:
        raise _unsupported("max_position_embeddings", context_length, f"up to {_MAX_CONTEXT}, after scaling")
    return scaling, context_length


def _unsupported(option: str, value: object, supported: str) -> InputError:
    return InputError(f"{option} {value!r} is not supported (supported: {supported})")
