"""Gives a transformers model the decoder's arithmetic, in place."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from truewarp import ops
from truewarp.errors import InputError
from truewarp.models.config import from_transformers
from truewarp.models.patching import forwards
from truewarp.models.patching.survey import Survey, causal_model
from truewarp.ops.checks import FLOATS

_Model = TypeVar("_Model", bound=nn.Module)


class Patch:
    """What the modules of one patched model share. Making it changes nothing; `apply` does."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.config, self._sizes = from_transformers(model.config), _sizes(model.config)
        # While an engine steps, its copies of the weights that are stored in another dtype.
        self.rounded: dict[Tensor, Tensor] = {}
        self._cos_sin: Tensor | None = None

    def apply(self) -> Survey:
        """Check the whole model, and only then replace the forwards that are still stock.

        Every forward starts with this, because adapters and wrappers may arrive after `patch`.
        """
        survey = Survey(self.model, self)
        self._follow_sizes()
        for module, role in survey.stock:
            # Unlike a bound method, a partial survives both deepcopy and pickle.
            module.forward = partial(forwards.BY_ROLE[role], self, module)
        return survey

    def _follow_sizes(self) -> None:
        if (sizes := _sizes(self.model.config)) != self._sizes:
            self.config, self._sizes, self._cos_sin = from_transformers(self.model.config), sizes, None

    def cast(self, weight: Tensor) -> Tensor:
        """Return `weight` in the compute dtype."""
        if weight.dtype is self.dtype:
            return weight
        return self.rounded[weight] if weight in self.rounded else weight.to(self.dtype)

    @property
    def device(self) -> torch.device:
        return self.model.lm_head.weight.device

    @property
    def head_weight(self) -> Tensor:
        """The output matrix in the compute dtype, for `ops.linear_logprobs`. Gradients reach the model."""
        return self.cast(self.model.lm_head.weight)

    @property
    def cos_sin(self) -> Tensor:
        # As a buffer, the table would be rounded by `model.to(dtype)` and broadcast by DDP in every step.
        if self._cos_sin is None or self._cos_sin.device != self.device:
            config = self.config
            # A table first made for `generate` in inference mode could not be saved for a backward.
            with torch.inference_mode(False):
                self._cos_sin = ops.rope_table(
                    config.context_length,
                    config.head_dim,
                    theta=config.rope_theta,
                    scaling=config.rope_scaling,
                    device=self.device,
                )
        return self._cos_sin


def patch(model: _Model, *, dtype: torch.dtype | None = None) -> _Model:
    """Make a transformers model compute the engine's bits, in place, and return it.

    It may be a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE or Mixtral.

    `dtype` is the compute dtype, by default that of the weights. It is fixed from here on, whatever
    autocast says: give `torch.bfloat16` to train fp32 master weights in mixed precision. Logits are fp32,
    and so are a router's. Parameters, their names and the config stay as they are. `model` may be wrapped
    by peft or DDP.

    An unsupported model or option raises `InputError` and changes nothing. Patching again is harmless.
    """
    if dtype is not None and dtype not in FLOATS:
        raise InputError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    try:
        causal = causal_model(model)
        state = _installed(causal) or Patch(causal, dtype or causal.dtype)
        if dtype not in (None, state.dtype):
            raise InputError(f"it is already patched to compute in {state.dtype}, not {dtype}")
        state.apply()
    except InputError as error:
        raise InputError(f"cannot patch this {type(model).__name__}: {error}") from None
    return model


def patch_of(model: nn.Module) -> Patch:
    """Return the state of a patched model, through any wrappers of peft, DDP or torch.compile."""
    if state := _installed(causal_model(model)):
        return state
    raise InputError(f"this {type(model).__name__} is not patched; call truewarp.patch(model) first")


def _sizes(config: Any) -> tuple[int, ...]:
    """What users change on a live model: they add tokens, drop layers and lengthen the context."""
    return config.vocab_size, config.num_hidden_layers, config.max_position_embeddings


def _installed(causal: Any) -> Patch | None:
    forward = causal.model.forward
    return forward.args[0] if getattr(forward, "func", None) is forwards.backbone else None
