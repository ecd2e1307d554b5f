import pytest
import torch
from tiny_models import TINY, random_prompts, save_tiny, tiny_decoder, transformers_logprobs

from truewarp import load_model
from truewarp.errors import InputError
from truewarp.models.decoder import Decoder
from truewarp.models.synthetic import QWEN3_0_6B, QWEN3_8B
from truewarp.models.weights import named_tensors
from truewarp.ops.logprobs import tiles

SEQUENCES = random_prompts([40, 1, 17])


@pytest.fixture
def small_chunks(monkeypatch):
    limits = tiles._Limits(forward_bytes=16 * 4 * TINY.vocab_size, rows=16, columns=64)
    return lambda: monkeypatch.setattr(tiles, "_LIMITS", {"cpu": limits, "cuda": limits})


def test_packing_and_chunking_change_no_bit(device, small_chunks):
    model = tiny_decoder(device)
    alone = [model.logprobs([sequence])[0] for sequence in SEQUENCES]
    small_chunks()
    packed = model.logprobs(SEQUENCES)
    assert [(scores.dtype, *scores.shape) for scores in packed] == [(torch.float32, n) for n in (39, 0, 16)]
    assert all(map(torch.equal, alone, packed))
    assert model.logprobs([]) == []


@pytest.mark.parametrize("chunked", [False, True])
def test_gradients_are_those_of_transformers(tmp_path, small_chunks, chunked):
    stock = save_tiny(tmp_path, "qwen3", attention_bias=True, tie_word_embeddings=True)
    model = load_model(tmp_path, device="cpu")
    if chunked:
        small_chunks()
    advantages = torch.randn(55, generator=torch.Generator().manual_seed(0))
    (torch.cat(model.logprobs(SEQUENCES)) @ advantages).backward()
    (transformers_logprobs(stock, SEQUENCES) @ advantages).backward()
    for parameter in model.parameters():
        assert parameter.grad.any()
        parameter.data = parameter.grad  # So that `named_tensors` gives gradients under transformers' names.
    gradients = {name: parameter.grad for name, parameter in stock.named_parameters()}
    torch.testing.assert_close(named_tensors(model), gradients, atol=1e-3, rtol=1e-3)


def test_temperatures_may_be_a_tensor_or_an_array():
    model, temperatures = tiny_decoder(), torch.tensor([0.5, 1.0, 2.0])
    expected = model.logprobs(SEQUENCES, temperature=temperatures.tolist())
    for given in (temperatures, temperatures.numpy()):
        assert all(map(torch.equal, model.logprobs(SEQUENCES, temperature=given), expected))


def test_an_optimiser_step_raises_the_logprobs(device):
    model = tiny_decoder(device)
    before = torch.cat(model.logprobs(SEQUENCES)).mean()
    (-before).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert torch.cat(model.logprobs(SEQUENCES)).mean() > before + 0.1


def test_autograd_keeps_no_logits_of_a_long_batch(small_chunks):
    small_chunks()
    model, shapes = tiny_decoder(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        model.logprobs(SEQUENCES)
    assert shapes
    assert not [shape for shape in shapes if shape[-1:] == (TINY.vocab_size,)]


def test_the_rope_table_stays_fp32_and_out_of_the_state_dict():
    model = tiny_decoder(dtype=torch.float32)
    table = model.rope_bits.view(torch.float32).clone()
    assert torch.equal(model.to(torch.bfloat16).rope_bits.view(torch.float32), table)
    assert model.state_dict().keys() == dict(model.named_parameters()).keys()


@pytest.mark.parametrize(("config", "parameters"), [(QWEN3_0_6B, 596_049_920), (QWEN3_8B, 8_190_735_360)])
def test_named_shapes_have_the_published_number_of_parameters(config, parameters):
    model = Decoder(config, torch.device("meta"), torch.bfloat16)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


@pytest.mark.parametrize(
    ("sequences", "temperature", "message"),
    [
        ([[1], []], 1.0, "sequence 1 is empty"),
        ([[1, 259]], 1.0, "sequence 0 has 259 at position 1"),
        ([[1] * 129], 1.0, "context holds 128"),
        ([1, 2], 1.0, "sequence 0 must be a list of token ids, not int"),
        (None, 1.0, "sequences must be a list of token lists, not NoneType"),
        (["text"], 1.0, "not str"),
        ([[1, 2]], -1.0, "temperature must be"),
        ([[1, 2]], [1.0, 1.0], "got 2 temperatures for 1 sequences"),
    ],
)
def test_bad_input_is_named(sequences, temperature, message):
    with pytest.raises(InputError, match=message):
        tiny_decoder().logprobs(sequences, temperature=temperature)
