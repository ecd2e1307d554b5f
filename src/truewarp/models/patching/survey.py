"""Finds each module's role in a transformers model, and refuses whatever could change the bits unseen."""

import sys
from typing import Any

import torch
from torch import nn

from truewarp.errors import InputError
from truewarp.models.config import ARCHITECTURES
from truewarp.ops.checks import FLOATS

_SHARDED = (
    "is sharded (FSDP, ZeRO-3 or tensor parallelism), which is not supported; "
    "use DDP, or load the gathered weights into an unsharded model"
)


def causal_model(model: Any) -> Any:
    """Return the transformers model inside any wrappers of DDP, torch.compile and peft."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return causal_model(model.module)
    if hasattr(model, "_orig_mod"):
        return causal_model(model._orig_mod)
    if _is_sharded(model):
        raise InputError(f"the model {_SHARDED}")
    if isinstance(model, _peft_class("peft", "PeftModel")):
        for config in model.peft_config.values():
            if config.peft_type != "LORA":
                raise InputError(f"peft's {config.peft_type.value} is not supported (supported: LORA)")
        return causal_model(model.get_base_model())
    kind = type(model)
    if kind.__name__ not in ARCHITECTURES.values() or not kind.__module__.startswith("transformers."):
        supported = ", ".join(ARCHITECTURES.values())
        raise InputError(f"{kind.__name__} is not supported (supported: transformers' {supported})")
    return model


class Survey:
    """One walk over a model, which changes nothing.

    Attributes:
        stock: The modules whose forward is yet to be replaced, each with its role.
        operands: The parameters that are read whole in the compute dtype: all but the embedding table.
        adapters: peft's LoRA layers.
    """

    def __init__(self, model: Any, owner: object) -> None:
        self.stock: list[tuple[nn.Module, str]] = []
        self.operands: list[nn.Parameter] = []
        self.adapters: list[Any] = []
        self._owner = owner
        self._device: torch.device | None = None
        self._lora = _peft_class("peft.tuners.lora", "Linear")
        causal_model(model)
        self._family = type(model).__name__.removesuffix("ForCausalLM")
        self._stock_classes = vars(sys.modules[type(model).__module__])

        backbone = model.model
        if len(backbone.layers) < model.config.num_hidden_layers:
            raise InputError(
                f"the model has {len(backbone.layers)} layers, "
                f"but its config's num_hidden_layers is {model.config.num_hidden_layers}"
            )
        self._visit("model", backbone, "Model", "backbone")
        self._visit("model.embed_tokens", backbone.embed_tokens, nn.Embedding, "embedding")
        self._visit("model.rotary_emb", backbone.rotary_emb, "RotaryEmbedding", "rotary")
        for index, layer in enumerate(backbone.layers):
            self._visit_layer(f"model.layers.{index}", layer)
        self._visit("model.norm", backbone.norm, "RMSNorm", "norm")
        self._visit("lm_head", model.lm_head, nn.Linear, "head")
        if model.lm_head.bias is not None:
            raise InputError("a bias on lm_head is not supported")

    def _visit_layer(self, name: str, layer: Any) -> None:
        self._visit(name, layer, "DecoderLayer", None)
        attention, mlp = layer.self_attn, layer.mlp
        self._visit(f"{name}.self_attn", attention, "Attention", "attention")
        if "experts" in mlp._modules or self._family == "Mixtral":
            self._visit_sparse_mlp(f"{name}.mlp", mlp)
        else:
            self._visit(f"{name}.mlp", mlp, "MLP", "mlp")
        _refuse_noise("attention_dropout", attention, attention.attention_dropout)
        for parent, prefix in ((layer, name), (attention, f"{name}.self_attn"), (mlp, f"{name}.mlp")):
            for key, child in parent._modules.items():
                if key.endswith("norm"):
                    self._visit(f"{prefix}.{key}", child, "RMSNorm", "norm")
                elif key.endswith("_proj"):
                    self._visit_projection(f"{prefix}.{key}", child)

    def _visit_sparse_mlp(self, name: str, mlp: Any) -> None:
        self._visit(name, mlp, "SparseMoeBlock", "sparse_mlp")
        _refuse_noise("router_jitter_noise", mlp, getattr(mlp, "jitter_noise", 0))
        for key, expected, role in (("gate", "TopKRouter", "router"), ("experts", "Experts", "experts")):
            child = mlp._modules[key]
            if type(child).__module__.startswith("peft."):
                raise InputError(
                    f"{name}.{key} is wrapped by peft, which is not supported on experts or their router; "
                    "name only attention's projections in target_modules"
                )
            self._visit(f"{name}.{key}", child, expected, role)

    def _visit_projection(self, name: str, module: Any) -> None:
        if type(module) is not self._lora:
            self._visit(name, module, nn.Linear, "linear")
            return
        # peft's own forward stays: besides calling these three, it only scales and adds elements.
        self._visit(name, module, self._lora, None)
        self._visit(f"{name}.base_layer", module.base_layer, nn.Linear, "linear")
        for adapter, down in module.lora_A.items():
            if variant := module.lora_variant.get(adapter):
                raise InputError(f"{name} uses {type(variant).__name__}, and only plain LoRA is supported")
            self._visit(f"{name}.lora_A.{adapter}", down, nn.Linear, "linear")
            self._visit(f"{name}.lora_B.{adapter}", module.lora_B[adapter], nn.Linear, "linear")
            dropout = module.lora_dropout[adapter]
            _refuse_noise("lora_dropout", dropout, getattr(dropout, "p", 0))
        self.adapters.append(module)

    def _visit(self, name: str, module: nn.Module, expected: Any, role: str | None) -> None:
        """`expected` is a class, or the name of one after its family's. With no `role`, the forward stays."""
        if isinstance(expected, str):
            expected = self._stock_classes[self._family + expected]
        if _is_sharded(module):
            raise InputError(f"{name} {_SHARDED}")
        if (kind := type(module)) is not expected:
            raise InputError(
                f"{name} is a {kind.__module__}.{kind.__name__}, which is not supported "
                f"in place of {expected.__name__}"
            )
        for key, parameter in module._parameters.items():
            if parameter is not None:
                self._check_parameter(f"{name}.{key}", parameter)
                if role != "embedding":
                    self.operands.append(parameter)
        forward = vars(module).get("forward")
        if forward is None:
            if role:
                self.stock.append((module, role))
        elif self._owner not in getattr(forward, "args", ())[:1]:
            raise InputError(
                f"{name} has had its forward replaced by other code, such as a kernel library or "
                "device_map's offloading, which is not supported"
            )

    def _check_parameter(self, name: str, parameter: torch.Tensor) -> None:
        if hasattr(parameter, "placements") or hasattr(parameter, "ds_id"):
            raise InputError(f"{name} {_SHARDED}")
        if type(parameter) is not nn.Parameter or parameter.dtype not in FLOATS:
            raise InputError(
                f"{name} is a {type(parameter).__name__} of {parameter.dtype}; "
                "only plain parameters of bfloat16, float16 or float32 are supported"
            )
        device = parameter.device
        if device != self._device:
            if self._device is not None or device.type not in ("cpu", "cuda"):
                raise InputError(f"{name} is on {device}; all weights must be on one CPU or one GPU")
            self._device = device


def _is_sharded(module: Any) -> bool:
    attributes = getattr(module, "__dict__", {})
    return "_is_fsdp_managed_module" in attributes or "_fsdp_wrapped_module" in attributes.get("_modules", ())


def _refuse_noise(option: str, module: nn.Module, amount: float) -> None:
    if amount and module.training:
        raise InputError(
            f"{option} {amount} is not supported in training mode: no rollout could match its noise; "
            "set it to 0"
        )


def _peft_class(module: str, name: str) -> Any:
    """Return one of peft's classes, or the empty tuple of classes if the program has not imported peft."""
    return getattr(sys.modules.get(module), name, ())
