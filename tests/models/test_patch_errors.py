"""What `patch` cannot do exactly, it refuses by name, whether at once or in a later forward."""

from functools import partial

import peft
import pytest
import torch
from patched_models import checked_rollout, roll_out, small_engine, tiny_stock, with_lora
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import truewarp
from truewarp.errors import InputError

IDS = torch.tensor([[5, 6, 7, 8]])


def edited(edit):
    """Return a function that edits the last layer of a model, and returns the model."""

    def apply(model):
        edit(model.model.layers[-1])
        return model

    return apply


def with_head_bias(model):
    model.lm_head.bias = nn.Parameter(torch.ones(model.config.vocab_size))
    return model


def without_last_layer(model):
    del model.model.layers[-1]
    return model


def replace_forward(layer):
    layer.mlp.forward = partial(type(layer.mlp).forward, layer.mlp)


def quantise(layer):
    layer.mlp.up_proj.weight = nn.Parameter(layer.mlp.up_proj.weight.to(torch.int8), requires_grad=False)


def gpt2():
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=1))


PROMPT_TUNING = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
# Each can be done to a model before `patch`, or after it.
CHANGES = {
    "Dora.*only plain LoRA": partial(with_lora, use_dora=True),
    "lora_dropout 0.1": lambda model: with_lora(model, lora_dropout=0.1).train(),
    "lm_head is a peft": partial(with_lora, target_modules=["lm_head"]),
    "embed_tokens is a peft": partial(with_lora, modules_to_save=["embed_tokens"]),
    "bias on lm_head": with_head_bias,
    "has 1 layers, but its config's num_hidden_layers is 2": without_last_layer,
    # DeepSpeed's ZeRO-3 marks the parameters that it has emptied.
    r"up_proj\.weight is sharded": edited(lambda layer: setattr(layer.mlp.up_proj.weight, "ds_id", 0)),
    r"layers\.1\.mlp has had its forward replaced": edited(replace_forward),
    r"up_proj\.weight is a Parameter of torch\.int8": edited(quantise),
    r"layers\.1\.mlp\.gate_proj\.weight is on meta": edited(lambda layer: layer.mlp.to("meta")),
    "input_layernorm is a torch.*LayerNorm": edited(
        lambda layer: layer.add_module("input_layernorm", nn.LayerNorm(64))
    ),
}
UNSUPPORTED = {
    "GPT2LMHeadModel is not supported": gpt2,
    "Qwen3Model is not supported": lambda: tiny_stock().model,
    "sliding_window 4": lambda: tiny_stock("llama", sliding_window=4),
    "rope_type 'dynamic'": lambda: tiny_stock(rope_parameters=DYNAMIC_ROPE),
    "hidden_act 'relu'": lambda: tiny_stock(hidden_act="relu"),
    "attention_dropout 0.1": lambda: tiny_stock(attention_dropout=0.1).train(),
    "float64": lambda: tiny_stock(dtype=torch.float64),
    "PROMPT_TUNING": lambda: peft.get_peft_model(tiny_stock(), PROMPT_TUNING),
} | {message: lambda change=change: change(tiny_stock()) for message, change in CHANGES.items()}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_an_unsupported_model_is_refused_and_left_as_it_was(message):
    model = UNSUPPORTED[message]()

    def state():
        attributes = [{key: id(value) for key, value in vars(module).items()} for module in model.modules()]
        return attributes, model.config.to_dict()

    before = state()
    with pytest.raises(InputError, match=f"cannot patch this .*{message}"):
        truewarp.patch(model)
    assert state() == before


@pytest.mark.parametrize("message", CHANGES)
def test_an_unsupported_change_after_patch_stops_the_forward_and_the_engine(message):
    model = truewarp.patch(tiny_stock())
    engine = small_engine(model)
    changed = CHANGES[message](model)
    with pytest.raises(InputError, match=message):
        changed(IDS)
    with pytest.raises(InputError, match=message):
        roll_out(engine)


def test_dropout_is_accepted_in_eval_mode():
    model = truewarp.patch(with_lora(tiny_stock(attention_dropout=0.1), lora_dropout=0.1).eval())
    checked_rollout(small_engine(model), model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "custom masks are not supported"),
        ({"attention_mask": torch.ones(1, 3)}, r"attention_mask must be \[1, 4\]"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "only 0 and 1"),
        ({"position_ids": torch.arange(4)}, "position_ids must be integers of shape"),
        ({"position_ids": torch.tensor([[0, 1, 2, 128]])}, "position 128 is outside"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "must come with position_ids"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "is_causal"),
        ({"input_ids": torch.tensor([[1, 259]])}, "input_ids has 259"),
        ({"input_ids": IDS[0]}, r"input_ids must be \[batch, tokens\]"),
        ({"input_ids": None}, "give input_ids or inputs_embeds"),
    ],
)
def test_a_bad_forward_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        truewarp.patch(tiny_stock())(**{"input_ids": IDS} | options)


def test_caches_that_cannot_be_honoured_are_refused():
    model = truewarp.patch(tiny_stock())
    with pytest.raises(InputError, match="StaticCache is not supported"):
        model(IDS, None, None, StaticCache(model.config, max_cache_len=8))
    _, cache = model(IDS, use_cache=True, return_dict=False)
    with pytest.raises(InputError, match="packed rows cannot continue a cache"):
        model(IDS, None, torch.tensor([[4, 5, 0, 1]]), cache)


def test_bad_arguments():
    model = tiny_stock()
    with pytest.raises(InputError, match="str is not supported"):
        truewarp.patch("Qwen/Qwen3-0.6B")
    with pytest.raises(InputError, match="dtype must be"):
        truewarp.patch(model, dtype="bfloat16")
    with pytest.raises(InputError, match=r"call truewarp\.patch\(model\) first"):
        small_engine(model)
    with pytest.raises(InputError, match="tokenizer must be"):
        small_engine(truewarp.patch(model), tokenizer="gpt2")


@pytest.mark.parametrize(
    "resize",
    [
        lambda model: model.resize_token_embeddings(300, mean_resizing=False),
        lambda model: model.config.update({"num_hidden_layers": 1}),
        lambda model: model.config.update({"max_position_embeddings": 256}),
    ],
    ids=["vocabulary", "layers", "context"],
)
def test_a_resized_model_needs_a_new_engine(resize):
    model = truewarp.patch(tiny_stock())
    engine = small_engine(model)
    resize(model)
    with pytest.raises(InputError, match="make a new Engine"):
        roll_out(engine)
    with pytest.raises(InputError, match="make a new Engine"):
        engine.model.logprobs([[5, 6]])
    checked_rollout(small_engine(model), model)


def test_a_context_can_be_lengthened_after_patch():
    model, ids = truewarp.patch(tiny_stock()), torch.arange(150)[None]
    with pytest.raises(InputError, match="outside the model's context of 128"):
        model(ids)
    model(IDS)
    model.config.max_position_embeddings = 256
    expected = truewarp.patch(tiny_stock(max_position_embeddings=256))(ids).logits
    assert torch.equal(model(ids).logits, expected)
