"""A patched transformers model has the decoder's bits, however its batch is laid out."""

import copy
import pickle
from itertools import chain

import pytest
import torch
from patched_models import (
    PROMPTS,
    SEQUENCES,
    TEMPERATURE,
    forward_logprobs,
    padded,
    same_bits,
    tiny_stock,
)
from tiny_models import save_tiny
from transformers import AutoModelForCausalLM

import truewarp
from truewarp import ops
from truewarp.models.patching import patch_of

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "qwen3": {"tie_word_embeddings": True},
}


@pytest.fixture
def model(device):
    return truewarp.patch(tiny_stock(device=device))


def alone(model, sequence):
    return model(torch.tensor([sequence], device=model.device)).logits[0]


def gradients(model, score=forward_logprobs):
    model.zero_grad()
    scores = torch.cat(score(model, SEQUENCES))
    (scores * torch.linspace(-1, 2, len(scores), device=scores.device)).sum().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def stock_logprobs(model, sequences):
    rows = [(alone(model, sequence)[:-1] / TEMPERATURE).log_softmax(-1) for sequence in sequences]
    return [row[range(len(row)), sequence[1:]] for row, sequence in zip(rows, sequences, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_padding_has_the_bits_of_the_decoder(tmp_path, device, family):
    save_tiny(tmp_path, family, **FAMILIES[family])
    decoder = truewarp.load_model(tmp_path, device=device, dtype=torch.bfloat16)
    expected = torch.cat(decoder.logprobs(SEQUENCES, temperature=TEMPERATURE))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    assert not same_bits(torch.cat(forward_logprobs(model, SEQUENCES)), expected)
    assert truewarp.patch(model) is model
    for side in ("left", "right", "both"):
        assert same_bits(torch.cat(forward_logprobs(model, SEQUENCES, side)), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_results_and_gradients_are_as_accurate_as_stock(device, family):
    options = {**FAMILIES[family], "pad_token_id": SEQUENCES[0][0]}
    stock = tiny_stock(family, device, **options)
    exact, model = copy.deepcopy(stock).double(), truewarp.patch(copy.deepcopy(stock))

    def results(model, score):
        found = gradients(model, score).values()
        return torch.cat(score(model, SEQUENCES)).double(), torch.cat(
            [one.flatten() for one in found]
        ).double()

    for truth, theirs, ours in zip(
        results(exact, stock_logprobs),
        results(stock, stock_logprobs),
        results(model, forward_logprobs),
        strict=True,
    ):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() < 0.2 * truth.norm()
    if not model.config.tie_word_embeddings:
        assert not model.model.embed_tokens.weight.grad[options["pad_token_id"]].any()


def test_holes_and_empty_rows_in_the_mask(model):
    ids = torch.tensor([SEQUENCES[1]] * 2, device=model.device)
    mask = torch.zeros_like(ids, dtype=torch.bool)
    mask[1, [1, 2, 7, 8, 9, 20]] = True
    logits = model(ids, attention_mask=mask).logits
    assert same_bits(logits[mask], alone(model, ids[mask].tolist()))
    assert logits.isfinite().all()
    assert model(ids, attention_mask=torch.zeros_like(mask)).logits.isfinite().all()


def test_packed_sequences_do_not_see_each_other(model):
    expected = torch.cat([alone(model, sequence) for sequence in SEQUENCES])
    positions = [list(range(len(sequence))) for sequence in SEQUENCES]
    one_row = {
        "input_ids": torch.tensor([[*chain(*SEQUENCES)]], device=model.device),
        "position_ids": torch.tensor([[*chain(*positions)]], device=model.device),
    }
    assert same_bits(model(**one_row).logits[0], expected)
    bounds = torch.tensor([0, *map(len, SEQUENCES)]).cumsum(0)
    assert same_bits(model(**one_row, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits[0], expected)

    two_rows = padded([SEQUENCES[0] + SEQUENCES[1], SEQUENCES[2] + SEQUENCES[3]], model.device, "right")
    restarting = padded([positions[0] + positions[1], positions[2] + positions[3]], model.device, "right")
    logits = model(**two_rows, position_ids=restarting["input_ids"]).logits
    assert same_bits(logits[two_rows["attention_mask"].bool()], expected)


def test_generate_has_the_logits_of_one_forward(model):
    inputs = padded(PROMPTS, model.device)
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None, "pad_token_id": 2}
    with torch.inference_mode():
        done = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
    stepwise = torch.stack(done.logits, dim=1)
    for prompt, tokens, logits in zip(PROMPTS, done.sequences[:, -6:].tolist(), stepwise, strict=True):
        whole = alone(model, prompt + tokens)
        assert same_bits(whole[-7:-1], logits)
    whole.sum().backward()
    beams = [model.generate(**inputs, **settings, num_beams=2, use_cache=cached) for cached in (True, False)]
    assert torch.equal(*beams)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(model, reentrant):
    expected = gradients(model.train())
    calls = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, gradient in gradients(model).items():
        assert gradient.any() and same_bits(gradient, expected[name]), name
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_compute_in_the_patched_dtype_under_any_autocast(device, dtype):
    rounded = truewarp.patch(tiny_stock(device=device, dtype=dtype))
    expected = torch.cat(forward_logprobs(rounded, SEQUENCES))
    model = truewarp.patch(tiny_stock(device=device, dtype=torch.float32), dtype=dtype)
    assert same_bits(torch.cat(forward_logprobs(model, SEQUENCES)), expected)
    for ambient in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype=ambient):
            scores = forward_logprobs(model, SEQUENCES)
        assert same_bits(torch.cat(scores), expected)
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients(model).values())


def test_hidden_states_embeddings_and_labels(model):
    ids = torch.tensor([SEQUENCES[1]], device=model.device)
    output = model(ids, labels=ids, output_hidden_states=True)
    assert [state.shape for state in output.hidden_states] == [(*ids.shape, 64)] * 3
    logits = ops.linear(output.hidden_states[-1], patch_of(model).head_weight, out_dtype=torch.float32)
    assert same_bits(logits, output.logits)
    torch.testing.assert_close(output.loss, -ops.token_logprobs(logits[:, :-1], ids[:, 1:]).mean())
    embedded = model.get_input_embeddings()(ids).float()
    assert same_bits(model(inputs_embeds=embedded, logits_to_keep=3).logits, logits[:, -3:])


def test_save_pretrained_writes_the_stock_checkpoint(tmp_path):
    model = tiny_stock(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "stock")
    alone(truewarp.patch(model), SEQUENCES[0])
    model.save_pretrained(tmp_path / "patched")
    stock, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert "model.safetensors" in stock and stock == patched


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(clone):
    model = truewarp.patch(tiny_stock())
    expected, twin = alone(model, SEQUENCES[0]), clone(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert same_bits(alone(twin, SEQUENCES[0]), expected)


def test_patching_twice_is_harmless_and_other_models_stay_stock():
    model, other = tiny_stock(dtype=torch.float32), tiny_stock()
    untouched = alone(other, SEQUENCES[0])
    expected = alone(truewarp.patch(model, dtype=torch.bfloat16), SEQUENCES[0])
    truewarp.patch(truewarp.patch(model), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=r"already patched to compute in torch\.bfloat16"):
        truewarp.patch(model, dtype=torch.float16)
    assert same_bits(alone(model, SEQUENCES[0]), expected)
    assert same_bits(alone(other, SEQUENCES[0]), untouched)


def test_torch_compile_leaves_the_layers_alone(model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    expected = torch.cat(forward_logprobs(model, SEQUENCES))
    assert same_bits(torch.cat(forward_logprobs(torch.compile(model, backend=backend), SEQUENCES)), expected)
    assert graphs and not any("rms_norm" in code for code in graphs)
