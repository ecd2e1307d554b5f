import pytest
import torch
from patched_models import tiny_stock, with_lora
from tiny_models import random_prompts
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_outputs import CausalLMOutput

import truewarp
from truewarp.errors import InputError
from truewarp.training.drift import comparisons, find_drift

# Four tokens and four heads, so that one shape alone cannot tell the axes apart.
PROMPTS = random_prompts([4, 11, 1])
QUICK = {"max_tokens": 3, "batch_size": 4}
SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
         "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 2}  # fmt: skip


def random_model(kind, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | options))


def flip_last_bit(tensor):
    return (tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int32) ^ 1).view(tensor.dtype)


class Exact(nn.Module):
    """A model that only copies values, so that it has no drift but what a test plants."""

    def __init__(self, arrange):
        super().__init__()
        self.config, self.device = AutoConfig.for_model("llama", **SIZES), torch.device("cpu")
        self.arrange = arrange
        self.embed, self.arranged = nn.Embedding(259, 260), nn.Identity()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Identity(), nn.Identity()) for _ in range(2))

    def forward(self, input_ids, attention_mask, use_cache):
        x = self.embed(input_ids)
        self.arranged(self.arrange(x, attention_mask))
        for block in self.blocks:
            x = block(x)
        return CausalLMOutput(logits=x)


ARRANGEMENTS = {
    "rows first": lambda x, mask: x,
    "tokens first": lambda x, mask: x.transpose(0, 1),
    "heads first": lambda x, mask: x.unflatten(2, (4, -1)).transpose(1, 2),
    "flat": lambda x, mask: x.flatten(0, 1),
    "packed": lambda x, mask: x[mask.bool()][None],
    "complex": lambda x, mask: torch.complex(x, x),
}


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_tokens_are_found_in_every_layout(arrangement, padding):
    drift = find_drift(Exact(ARRANGEMENTS[arrangement]), PROMPTS, max_tokens=0, padding=padding)
    assert not drift.found and not drift.unaligned_modules
    assert list(drift.comparisons) == ["rerun", "batch"]
    assert {module.tokens_compared for module in drift.comparisons["batch"].modules} == {16}


def test_an_output_with_two_token_axes_is_reported_as_not_compared():
    model = Exact(lambda x, mask: x @ x.mT)
    assert find_drift(model, PROMPTS, max_tokens=0).unaligned_modules == ["arranged"]


@pytest.mark.parametrize(("planted", "size"), [(-0.0, 1e-20), (torch.nan, 2.0), (torch.inf, 2.0)])
def test_one_differing_value_marks_its_token_from_its_layer_on(planted, size):
    model = Exact(ARRANGEMENTS["flat"])
    model.embed.weight.data[:, 7] = 0.0

    def plant(module, inputs, output):
        if len(output) > 1:
            output[1, -3, 7] = planted  # in place, which must not reach what earlier modules recorded

    model.blocks[1][0].register_forward_hook(plant)
    found = find_drift(model, PROMPTS, max_tokens=0).comparisons["batch"]
    assert (found.first.module, found.first.prompt, found.first.position) == ("blocks.1.0", 1, 8)
    marked = {
        (prompt, layer, position, value, found.modules[heat.first_modules[row][position]].name)
        for prompt, heat in enumerate(found.heat_maps)
        for row, layer in enumerate(found.layers)
        for position, value in enumerate(heat.differences[row])
        if value != 0
    }
    assert marked == {(1, "blocks.1", 8, size, "blocks.1.0"), (1, "Exact", 8, size, "Exact")}


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "mixtral"])
def test_a_patched_model_shows_no_drift(device, kind, padding):
    drift = find_drift(truewarp.patch(tiny_stock(kind, device)), PROMPTS, padding=padding, **QUICK)
    assert not drift.found
    for found in drift.comparisons.values():
        assert (found.logprobs_compared, found.logprobs_differing) == (22, 0)
        compared = {module.name: module.tokens_compared for module in found.modules}
        assert compared["model.layers.0"] == compared["model.layers.1.mlp"] == compared["lm_head"] == 25


def test_adapters_are_compared_through_their_wrapper():
    drift = find_drift(
        with_lora(tiny_stock("gpt2", dtype=torch.float32), fan_in_fan_out=True), PROMPTS, **QUICK
    )
    modules = drift.comparisons["batch"].modules
    assert any("lora_B" in module.name for module in modules)
    assert max(module.largest_difference for module in modules) < 1e-2
    assert not find_drift(with_lora(truewarp.patch(tiny_stock())), PROMPTS, **QUICK).found


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.o_proj", "model.layers.1.mlp", "lm_head"])
@pytest.mark.parametrize("comparison", ["batch", "decode"])
def test_a_planted_dependence_is_the_one_named(device, name, comparison):
    model, now = truewarp.patch(tiny_stock(device=device)), {}

    def note(module, arguments, options):
        rows, columns = options["input_ids"].shape
        now.update(batch=rows > 1, decode=columns == 1)

    model.register_forward_pre_hook(note, with_kwargs=True)
    model.get_submodule(name).register_forward_hook(
        lambda module, inputs, output: flip_last_bit(output) if now[comparison] else None
    )
    drift = find_drift(model, PROMPTS[:2], **QUICK)
    assert [key for key, found in drift.comparisons.items() if found.first] == [comparison]
    first = drift.comparisons[comparison].first
    assert (first.module, first.arises_in) == (name, name)
    assert (first.prompt, first.position) == (0, 0 if comparison == "batch" else len(PROMPTS[0]))


def test_a_difference_between_modules_is_blamed_on_their_caller():
    model = Exact(ARRANGEMENTS["flat"])
    block = model.blocks[1]
    block.forward = lambda x: block[1](flip_last_bit(block[0](x)) if len(x) > 1 else block[0](x))
    first = find_drift(model, PROMPTS, max_tokens=0).comparisons["batch"].first
    assert (first.module, first.arises_in) == ("blocks.1.1", "blocks.1")


def test_noise_shows_in_the_rerun():
    model = Exact(ARRANGEMENTS["flat"])
    model.blocks[0][1].register_forward_hook(lambda module, inputs, output: output + torch.rand(()))
    assert find_drift(model, PROMPTS, max_tokens=0).comparisons["rerun"].first.module == "blocks.0.1"


def test_logprobs_are_those_of_the_next_token():
    model = Exact(ARRANGEMENTS["flat"])
    model.blocks[1].register_forward_hook(lambda module, inputs, output: output * min(2, len(output)))
    found = find_drift(model, PROMPTS[1:2], max_tokens=0).comparisons["batch"]
    tokens = torch.tensor(PROMPTS[1])
    one, other = ((model.embed(tokens[:-1]) * n).log_softmax(1).gather(1, tokens[1:, None]) for n in (1, 2))
    assert (found.logprobs_compared, found.logprobs_differing) == (10, 10)
    assert found.largest_logprob_difference == pytest.approx((one - other).abs().max().item(), rel=1e-2)


ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "gemma3_text": {"head_dim": 16, "sliding_window": 8},
    # With one expert for each token, the sorted rows inside have the very shape of unsorted ones.
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 1, "moe_intermediate_size": 32},
    "mamba": {},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_stock_models_differ_by_rounding_and_no_more(kind, device):
    model = random_model(kind, **ARCHITECTURES[kind]).to(device)
    drift = find_drift(model, PROMPTS, **QUICK)
    assert drift.found and drift.comparisons["rerun"].first is None
    for found in drift.comparisons.values():
        # A token that met another's values, or a wrong position or cache, would differ by about 1.
        assert max(module.largest_difference for module in found.modules) < 1e-2
        assert all(None not in row for heat in found.heat_maps for row in heat.differences)


def test_the_model_is_left_as_it_was_even_after_a_failure():
    model = random_model("gpt2").train()
    model.lm_head.eval()

    def state():
        return [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]

    model.lm_head.register_forward_hook(lambda module, inputs, output: output / (1 // (len(output) != 5)))
    before = state()
    assert find_drift(model, PROMPTS, **QUICK).comparisons["rerun"].first is None
    with pytest.raises(InputError, match=r"failed on a batch of 5 by 11 tokens: ZeroDivisionError"):
        find_drift(model, PROMPTS, max_tokens=0, batch_size=5)
    assert state() == before


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([], {}, "number of prompts must be from 1 to 256"),
        ("text", {}, "list of token lists"),
        ([[1], [259]], {}, "prompt 2 has 259 at position 0"),
        ([[1]], {"batch_size": 1}, "batch size must be from 2"),
        ([[1]], {"inspect": 17}, "inspected prompts must be from 1 to 16"),
        ([[1]], {"padding": "both"}, "left"),
        ([[1] * 1020], {}, "prompt 1 has 1036 tokens with those decoded, and a heat map holds 1024"),
        ([[1] * 100], {"batch_size": 256}, "256 rows of up to 116 tokens"),
    ],
)
def test_bad_input_is_refused(prompts, settings, message):
    with pytest.raises(InputError, match=message):
        find_drift(random_model("llama"), prompts, **settings)


def test_what_cannot_be_compared_is_refused(monkeypatch):
    with pytest.raises(InputError, match="one of transformers', not a Linear"):
        find_drift(nn.Linear(1, 1), PROMPTS)
    with pytest.raises(InputError, match="returns no cache"):
        find_drift(random_model("openai-gpt"), PROMPTS, **QUICK)
    with pytest.raises(InputError, match="the model's context holds 12"):
        find_drift(random_model("gpt2", max_position_embeddings=12), PROMPTS, **QUICK)
    model = random_model("llama")
    with pytest.raises(InputError, match="returns no logits"):
        find_drift(model.model, PROMPTS, **QUICK)
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(InputError, match="logits of prompt 1 hold NaN"):
        find_drift(model, PROMPTS, **QUICK)
    monkeypatch.setattr(comparisons, "MAX_RECORDED_BYTES", 2**18)
    with pytest.raises(InputError, match="of this model's activations hold"):
        find_drift(model, PROMPTS, **QUICK)
