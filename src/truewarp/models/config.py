"""The decoder's dimensions, and their translation from a transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truewarp import ops
from truewarp.errors import InputError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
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


def check_model_type(model_type: object) -> None:
    """Refuse a family of models that the decoder does not implement."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise _unsupported("model_type", model_type, ", ".join(ARCHITECTURES))


def from_transformers(source: Any) -> DecoderConfig:
    """Translate a transformers config, refusing by name each option that the decoder cannot honour."""
    check_model_type(source.model_type)
    _check_options(source)
    for name in _SIZES:
        if not isinstance(size := getattr(source, name), int) or size < 1:
            raise InputError(f"{name} must be a positive integer, not {size!r}")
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
    attention_bias = source.model_type != "qwen2" and source.attention_bias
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
        qk_norm=source.model_type == "qwen3",
        qkv_bias=attention_bias or source.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=source.model_type == "llama" and source.mlp_bias,
        tied_embeddings=source.tie_word_embeddings,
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
    for layer_type in options.get("layer_types") or ():
        if layer_type != "full_attention":
            raise _unsupported("layer_types (or use_sliding_window)", layer_type, "full_attention")
    # A window may be set although `layer_types` has none. Qwen's starts at layer `max_window_layers`.
    window, first_layer = options.get("sliding_window"), options.get("max_window_layers")
    reaches_a_layer = not isinstance(first_layer, int) or first_layer < source.num_hidden_layers
    if isinstance(window, int) and window < source.max_position_embeddings and reaches_a_layer:
        raise _unsupported("sliding_window", window, "full attention")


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
