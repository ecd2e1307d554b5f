"""Tiny transformers models, and the ways to get log-probs out of a patched one."""

import tempfile

import torch
from tiny_models import random_prompts, save_tiny

import truewarp
from truewarp import ops

TEMPERATURE = 0.7
SEQUENCES = random_prompts([9, 23, 2, 17])
PROMPTS = random_prompts([5, 19, 1], seed=1)


def tiny_stock(model_type="qwen3", device="cpu", dtype=torch.bfloat16, **options):
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(folder, model_type, **options)
    # Unlike `to(dtype)`, this leaves the rope frequencies in fp32, as `from_pretrained` does.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.to(device)


def with_lora(model, **options):
    """Wrap every projection in an adapter that changes the results, which a fresh one does not."""
    import peft

    torch.manual_seed(0)
    options = {"r": 4, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def padded(sequences, device, side="left"):
    width = max(map(len, sequences))
    ids = torch.full((len(sequences), width), 2)
    mask = torch.zeros_like(ids)
    for row, sequence in enumerate(sequences):
        start = {"left": width - len(sequence), "right": 0, "both": (width - len(sequence)) // 2}[side]
        ids[row, start : start + len(sequence)] = torch.tensor(sequence)
        mask[row, start : start + len(sequence)] = 1
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def forward_logprobs(model, sequences, side="left"):
    """Return what `decoder.logprobs` does, from one padded forward."""
    inputs = padded(sequences, next(model.parameters()).device, side)
    ids, mask = inputs["input_ids"], inputs["attention_mask"].bool()
    scores = ops.token_logprobs(model(**inputs).logits[:, :-1], ids[:, 1:], temperature=TEMPERATURE)
    return [row[real] for row, real in zip(scores, mask[:, :-1] & mask[:, 1:], strict=True)]


def small_engine(model, **options):
    return truewarp.Engine(model, max_batch=8, pages=32, prefill_chunk=16, **options)


def roll_out(engine):
    sampling = truewarp.Sampling(max_tokens=6, temperature=TEMPERATURE, seed=0, n=2, ignore_eos=True)
    return engine.generate(PROMPTS, sampling)


def checked_rollout(engine, model):
    """Assert that a rollout has the bits of the model's forward, and return the latter's log-probs."""
    done = roll_out(engine)
    scores = forward_logprobs(model, [one.prompt_tokens + one.tokens for one in done])
    trained = torch.cat([row[-len(one.tokens) :] for row, one in zip(scores, done, strict=True)])
    assert same_bits(trained.cpu(), torch.tensor([value for one in done for value in one.logprobs]))
    return trained


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )
