"""The forwards of a patched model's modules. Each takes the model's `Patch`, and then its module.

transformers' own code still runs the layers, adds the residuals, checkpoints and keeps the cache. Its
attention interface is of no use: by then the queries and keys have been rotated, in the wrong precision.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from truewarp import ops
from truewarp.errors import InputError
from truewarp.models.decoder import choose_experts
from truewarp.models.patching.layout import Layout

if TYPE_CHECKING:
    from truewarp.models.patching import Patch


def backbone(patch: "Patch", module: Any, *args: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        # A compiler would fuse the residuals' and LoRA's arithmetic, and drop roundings that the engine has.
        return torch.compiler.disable(_backbone)(patch, module, *args, **options)
    return _backbone(patch, module, *args, **options)


def _backbone(
    patch: "Patch",
    module: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    inputs_embeds: Tensor | None = None,
    **options: Any,
) -> Any:
    patch.apply()
    if options.get("output_attentions", module.config.output_attentions):
        raise InputError("output_attentions is not supported: attention's weights never reach memory")
    if options.get("is_causal") is False:
        raise InputError("is_causal=False is not supported")
    if input_ids is not None:
        _check_ids(input_ids, module.embed_tokens.num_embeddings)
        batch, columns = input_ids.shape
    elif inputs_embeds is not None:
        inputs_embeds = inputs_embeds.to(patch.dtype)
        batch, columns, _ = inputs_embeds.shape
    else:
        raise InputError("give input_ids or inputs_embeds")
    past, device = _cached_columns(_cache(options)), patch.device
    layout = Layout((batch, columns), past, attention_mask, position_ids, patch.config.context_length, device)
    bounds = options.get("cu_seq_lens_q")
    if bounds is not None and bounds.tolist() != layout.queries.bounds.tolist():
        raise InputError("cu_seq_lens_q must come with position_ids that restart at the same tokens")
    with torch.autocast(device.type, enabled=False):
        return type(module).forward(
            module,
            input_ids=input_ids,
            inputs_embeds=inputs_embeds,
            # transformers takes a mask of four dimensions as ready, and builds none of its own.
            attention_mask=torch.empty((batch, 1, 0, 0), dtype=torch.bool, device=device),
            position_ids=layout.positions.view(batch, columns),
            layout=layout,
            **options,
        )


def embedding(patch: "Patch", module: Any, tokens: Tensor) -> Tensor:
    rows = ops.embedding(tokens, module.weight).to(patch.dtype)
    if module.padding_idx is not None and rows.requires_grad:
        # As in torch, the padding token's row is not trained.
        return torch.where((tokens == module.padding_idx)[..., None], rows.detach(), rows)
    return rows


def rotary(patch: "Patch", module: Any, *args: Any, **options: Any) -> None:
    """Compute nothing: attention reads the fp32 table itself."""


def norm(patch: "Patch", module: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x.to(patch.dtype), patch.cast(module.weight), patch.config.norm_eps)


def linear(patch: "Patch", module: Any, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    bias = None if module.bias is None else patch.cast(module.bias)
    return ops.linear(x.to(patch.dtype), patch.cast(module.weight), bias, out_dtype=out_dtype)


def head(patch: "Patch", module: Any, x: Tensor) -> Tensor:
    return linear(patch, module, x, out_dtype=torch.float32)


def mlp(patch: "Patch", module: Any, x: Tensor) -> Tensor:
    gate_up = torch.cat((module.gate_proj(x), module.up_proj(x)), dim=-1)
    return module.down_proj(ops.gated_activation(gate_up, kind=patch.config.activation))


def sparse_mlp(patch: "Patch", module: Any, x: Tensor) -> Tensor:
    # transformers records the router's logits through a hook on `gate`, so that module must be called.
    _, weights, ids = module.gate(x)
    return module.experts(x.flatten(0, -2), ids, weights).view(x.shape)


def router(patch: "Patch", module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return choose_experts(x.flatten(0, -2).to(patch.dtype), patch.cast(module.weight), patch.config)


def experts(patch: "Patch", module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    gate_up, down = patch.cast(module.gate_up_proj), patch.cast(module.down_proj)
    return ops.moe(x.to(patch.dtype), gate_up, down, weights.float(), ids, kind=patch.config.activation)


def project_qkv(module: Any, x: Tensor) -> list[Tensor]:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    return [project(x).unflatten(-1, (-1, module.head_dim)) for project in projections]


def attention(
    patch: "Patch", module: Any, hidden_states: Tensor, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = project_qkv(module, hidden_states)
    if patch.config.qk_norm:
        q, k = module.q_norm(q), module.k_norm(k)
    rotated = ops.rope(q.flatten(0, 1), k.flatten(0, 1), layout.positions, patch.cos_sin)
    q, k = rotated[0].view(q.shape), rotated[1].view(k.shape)
    if (cache := _cache(options)) is not None:
        _keep_all_keys(cache, module.layer_idx)
        k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), module.layer_idx)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    window = patch.config.windows.get(module.layer_idx)
    return module.o_proj(layout.attend(q, k, v, window).flatten(2)), None


_ROLES = (backbone, embedding, rotary, norm, linear, head, mlp, sparse_mlp, router, experts, attention)
BY_ROLE: dict[str, Callable[..., Any]] = {forward.__name__: forward for forward in _ROLES}


def _cache(options: dict[str, Any]) -> Any:
    # Newer versions of transformers have renamed the argument.
    cache = options.get("cache")
    return options.get("past_key_values") if cache is None else cache


def _cached_columns(cache: Any) -> int:
    if cache is None:
        return 0
    from transformers import DynamicCache

    if not isinstance(cache, DynamicCache):
        raise InputError(f"{type(cache).__name__} is not supported (supported: DynamicCache, the default)")
    return cache.get_seq_length()


def _keep_all_keys(cache: Any, index: int) -> None:
    """A sliding layer's cache drops old keys, but the bits depend on where each key lies among them all."""
    if index >= len(cache.layers) or not cache.layers[index].is_sliding:
        return
    from transformers import DynamicLayer

    if cache.layers[index].get_seq_length():
        raise InputError(
            "a sliding-window cache that other code has filled is not supported; start from an empty one"
        )
    cache.layers[index] = DynamicLayer()


def _check_ids(ids: Tensor, vocab_size: int) -> None:
    if ids.dim() != 2:
        raise InputError(f"input_ids must be [batch, tokens], not {list(ids.shape)}")
    # `ops.embedding` would give such an id a row of zeros.
    if (outside := ids[(ids < 0) | (ids >= vocab_size)]).numel():
        raise InputError(f"input_ids has {int(outside[0])}, but token ids are from 0 to {vocab_size - 1}")
