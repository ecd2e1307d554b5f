"""Models whose window is shorter than the sequence, against transformers and against their own training."""

import copy
from dataclasses import replace

import pytest
import torch
from patched_models import SEQUENCES, checked_rollout, padded, same_bits, small_engine, tiny_stock
from tiny_models import assert_same_bits_in_any_batch, random_prompts, save_tiny, transformers_logprobs

import truewarp
from truewarp.errors import InputError
from truewarp.models.synthetic import as_transformers
from truewarp.rollout.check import count_mismatches

_QWEN = {"use_sliding_window": True, "sliding_window": 5}
# Each family's options, and the layers that slide.
FAMILIES = {
    "mistral": ({"sliding_window": 5}, [0, 1]),
    "mixtral": ({"sliding_window": 5}, [0, 1]),
    "qwen2": (_QWEN | {"max_window_layers": 1}, [1]),
    "qwen3": (_QWEN | {"layer_types": ["sliding_attention", "full_attention"]}, [0]),
    "qwen3_moe": (_QWEN | {"max_window_layers": 2}, [0, 1]),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logprobs_match_transformers(family, tmp_path, device):
    options, sliding = FAMILIES[family]
    stock = save_tiny(tmp_path, family, **options).to(device)
    model, expected = truewarp.load_model(tmp_path, device=device), transformers_logprobs(stock, SEQUENCES)
    assert model.config.windows == dict.fromkeys(sliding, 5)
    assert (torch.cat(model.logprobs(SEQUENCES)) - expected).abs().max() < 1e-4
    for twin in (as_transformers(model), truewarp.patch(stock)):
        assert type(twin) is type(stock)
        assert (transformers_logprobs(twin, SEQUENCES) - expected).abs().max() < 1e-4

    for layer in model.layers:
        layer.config = replace(layer.config, windows=dict.fromkeys(sliding, 6))
    assert (torch.cat(model.logprobs(SEQUENCES)) - expected).abs().max() > 1e-2


def test_a_patched_mistral_has_transformers_gradients(device):
    stock = tiny_stock("mistral", device, torch.float32, sliding_window=5)
    models = truewarp.patch(copy.deepcopy(stock)), stock
    ours, theirs = (
        torch.autograd.grad(transformers_logprobs(model, SEQUENCES).sum(), list(model.parameters()))
        for model in models
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_rollouts_have_the_bits_of_training(tmp_path, device):
    save_tiny(tmp_path, "mistral", sliding_window=7, max_position_embeddings=1024)
    model = truewarp.load_model(tmp_path, device=device, dtype=torch.bfloat16)
    assert_same_bits_in_any_batch(model)
    # These windows pass over the ends of tiles and of segments.
    engine = truewarp.Engine(model, max_batch=4, pages=80, prefill_chunk=200)
    sampling = truewarp.Sampling(max_tokens=14, seed=0, ignore_eos=True)
    assert count_mismatches(model, engine.generate(random_prompts([125, 253, 509]), sampling)) == 0


def test_a_patched_model_keeps_its_bits_in_the_engine_and_in_generate(device):
    model = truewarp.patch(tiny_stock("mistral", device, sliding_window=5))
    checked_rollout(small_engine(model), model)
    inputs = padded(random_prompts([62]), device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    done = model.generate(**inputs, min_new_tokens=9, max_new_tokens=9, **options)
    assert same_bits(torch.stack(done.logits, 1), model(done.sequences).logits[:, -10:-1].detach())


def test_a_cache_that_has_dropped_keys_is_refused():
    model, ids = tiny_stock("mistral", sliding_window=5), torch.tensor(random_prompts([9]))
    cache = model(ids, use_cache=True).past_key_values
    with pytest.raises(InputError, match="sliding-window cache"):
        truewarp.patch(model)(ids, None, None, cache)
