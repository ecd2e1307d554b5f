"""TRL's GRPO trainer, with the engine's rollouts and a loss that sees the same bits."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
import trl
from torch import Tensor, nn
from trl.models.utils import _ForwardRedirection

from truewarp import ops
from truewarp.errors import InputError, TruewarpError
from truewarp.models.patching import Patch, patch, patch_of
from truewarp.models.patching.survey import causal_model
from truewarp.rollout import Engine, Sampling

# Each would draw tokens or score them in some other way. The values are those that turn it off.
_UNSUPPORTED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "use_vllm": (False,),
    "use_transformers_continuous_batching": (False,),
    "use_liger_kernel": (False,),
    "cast_lm_head_to_fp32": (False,),
    "repetition_penalty": (1.0,),
    "generation_kwargs": (None, {}),
    "neftune_noise_alpha": (None,),
    "torch_compile": (False,),
    "fsdp": (None, False, "", []),
    "deepspeed": (None,),
}
_UNSUPPORTED_ARGUMENTS = ("rollout_func", "tools", "environment_factory", "quantization_config")
_MAX_BATCH = 256


class GRPOTrainer(trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, patches the model, and generates with an `Engine`.

    The importance ratio divides by the probabilities that the engine sampled with, and is exactly 1 until
    the weights change. The metric `rollout/mismatch` is the share of tokens for which it is not.

    Args:
        engine_options: Keyword arguments for the `Engine`, such as `pages`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: trl.GRPOConfig | None = None,
        *,
        engine_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        _refuse_unsupported(model, args, options)
        if (engine_options or {}).get("kv_dtype") is not None:
            raise InputError(
                "GRPOTrainer does not support kv_dtype: its forward does not round keys and values"
            )
        super().__init__(model, reward_funcs, args, **options)
        # `accelerate launch` turns these on without the config.
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise InputError("GRPOTrainer does not support FSDP or DeepSpeed: each rank needs whole weights")
        patch(self.model, dtype=_compute_dtype(self.model, self.args))
        if self.ref_model is not None:
            patch(self.ref_model, dtype=patch_of(self.model).dtype)
        rows = self.args.per_device_train_batch_size * self.args.steps_per_generation
        defaults = {"tokenizer": self.processing_class, "max_batch": min(rows, _MAX_BATCH)}
        self._engine = Engine(self.model, **{**defaults, **(engine_options or {})})
        self._engine.model.end_tokens = frozenset(self.eos_token_ids)
        self._engine.release_memory()
        self._sampling = Sampling(
            max_tokens=self.max_completion_length or self._engine.model.config.context_length,
            temperature=self.temperature,
            top_k=self.top_k or 0,
            top_p=self.top_p,
            min_p=self.min_p or 0.0,
        )
        self.rollout_func = lambda prompts, trainer: trainer._roll_out(prompts)
        self._step_of_rollout = -1
        self._latest_logprobs = torch.empty(0)

    def _roll_out(self, prompts: list[Any]) -> dict[str, list[Any]]:
        if self.model.training:
            self._step_of_rollout = self.state.global_step
        distinct, settings, row = [], [], 0
        # TRL repeats a prompt once for each completion, and may split the repeats between ranks.
        for prompt, repeats in groupby(self._tokenize_prompts(prompts)[0]):
            # The prompt tells apart the batches of an evaluation, in which the step stands still.
            seed = _mix(self.args.seed, self._step, self.accelerator.process_index, row, *prompt)
            distinct.append(prompt)
            settings.append(replace(self._sampling, seed=seed, n=len(list(repeats))))
            row += settings[-1].n
        try:
            completions = self._engine.generate(distinct, settings)
        finally:
            self._engine.release_memory()
        if any(completion.finish_reason == "error" for completion in completions):
            raise TruewarpError(f"the model's logits are not finite after {self.state.global_step} steps")
        return {
            "prompt_ids": [completion.prompt_tokens for completion in completions],
            "completion_ids": [completion.tokens for completion in completions],
            "logprobs": [completion.logprobs for completion in completions],
        }

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **for_other_architectures: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """TRL's own method multiplies by the output matrix in a kernel that the patch does not reach."""
        inner, rows = self.accelerator.unwrap_model(model), batch_size or len(input_ids)
        score = partial(_score, patch_of(inner), logits_to_keep, self.temperature, compute_aux_loss)
        # DDP averages gradients only if the call passes through its forward.
        parts = [
            _ForwardRedirection()(model, inner, score, ids, mask)
            for ids, mask in zip(input_ids.split(rows), attention_mask.split(rows), strict=True)
        ]
        logprobs, entropies, imbalances = map(torch.cat, zip(*parts, strict=True))
        self._latest_logprobs = logprobs.detach()
        return (
            logprobs,
            entropies if compute_entropy else None,
            imbalances.mean() if compute_aux_loss else None,
        )

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        sampled = inputs["sampling_per_token_logps"]
        # Left alone, TRL divides the training forward by itself, which hides any difference from the rollout.
        loss = super()._compute_loss(model, {**inputs, "old_per_token_logps": sampled})
        training = self.model.training
        if not training or self.state.global_step == self._step_of_rollout:
            scored = inputs["completion_mask"].bool()
            differs = self._latest_logprobs.view(torch.int32) != sampled.view(torch.int32)
            counts = torch.stack([(differs & scored).sum(), scored.sum()])
            mismatches, tokens = self.accelerator.reduce(counts, reduction="sum").tolist()
            metrics = self._metrics["train" if training else "eval"]
            metrics["rollout/mismatch"].append(mismatches / max(tokens, 1))
        return loss


def _score(
    patched: Patch, count: int, temperature: float, balance: bool, ids: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probs and entropies of each row's last `count` tokens, with 0 for padding.

    The last result holds the experts' load-balancing loss if `balance` asks for it, and is empty otherwise.
    """
    model, options = patched.model, {"output_router_logits": True} if balance else {}
    outputs = model.model(input_ids=ids, attention_mask=mask, use_cache=False, **options)
    scored = mask[:, -count:].bool()
    results = ops.linear_logprobs(
        outputs.last_hidden_state[:, -count - 1 : -1][scored],
        patched.head_weight,
        ids[:, -count:][scored],
        temperature=temperature,
        return_entropy=True,
    )
    logprobs, entropies = (flat.new_zeros(scored.shape).masked_scatter(scored, flat) for flat in results)
    if not balance:
        return logprobs, entropies, logprobs.new_empty(0)
    imbalance = sys.modules[type(model).__module__].load_balancing_loss_func(
        outputs.router_logits, model.num_experts, model.num_experts_per_tok, mask
    )
    # It is the number 0 for a model whose layers are all dense.
    return logprobs, entropies, torch.as_tensor(imbalance, dtype=logprobs.dtype, device=ids.device)[None]


def _refuse_unsupported(model: Any, args: trl.GRPOConfig | None, options: Mapping[str, Any]) -> None:
    if not isinstance(model, str):
        try:
            causal_model(model)
        except InputError as error:
            raise InputError(
                f"GRPOTrainer takes a checkpoint's name or a transformers model: {error}"
            ) from None
    refused = [name for name in _UNSUPPORTED_ARGUMENTS if options.get(name)]
    if args is not None:
        refused += [name for name, off in _UNSUPPORTED_SETTINGS.items() if getattr(args, name) not in off]
    if refused:
        raise InputError(f"GRPOTrainer does not support {', '.join(refused)}")


def _compute_dtype(model: nn.Module, args: trl.GRPOConfig) -> torch.dtype | None:
    """Keep the dtype of an earlier `patch`. Otherwise take that of mixed precision, or else the weights'."""
    try:
        return patch_of(model).dtype
    except InputError:
        return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def _mix(*numbers: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest(), "little") >> 1
