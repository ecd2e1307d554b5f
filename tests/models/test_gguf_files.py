"""GGUF files load as the models that were written to them."""

import copy
import itertools
import json
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf_files import write_gguf
from tiny_models import (
    END,
    START,
    assert_same_bits_in_any_batch,
    byte_tokenizer,
    random_prompts,
    save_tiny,
    transformers_logprobs,
)
from transformers import AutoModelForCausalLM

from truewarp import load_model
from truewarp.cli.main import main
from truewarp.errors import InputError
from truewarp.ops.gguf_blocks.layouts import LAYOUTS

SEQUENCES = random_prompts([60, 9])
FP16_TOLERANCE = 0.03
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 16384}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3-tied": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3-moe": (
        "qwen3_moe",
        {"moe_intermediate_size": 256, "norm_topk_prob": True, "mlp_only_layers": [1]},
    ),
    "mixtral": ("mixtral", {}),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def in_turn(*formats):
    turns = itertools.cycle(formats)
    return lambda name: next(turns)


def distance(model, stock):
    return (torch.cat(model.logprobs(SEQUENCES)).cpu() - transformers_logprobs(stock, SEQUENCES)).abs()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mix_of_formats_gives_the_dequantised_model(variant, tmp_path):
    model_type, options = VARIANTS[variant]
    stock = save_tiny(tmp_path, model_type, **WIDE, **copy.deepcopy(options))
    formats = np.roll([*LAYOUTS, "F32", "F16", "BF16"], 5 * list(VARIANTS).index(variant)).tolist()
    path = write_gguf(tmp_path / "model.gguf", stock, in_turn(*formats))
    model = load_model(path, device="cpu", dtype=torch.float16)
    assert distance(model, stock).max() < FP16_TOLERANCE
    torch.testing.assert_close(model.cos_sin, load_model(tmp_path, device="cpu").cos_sin)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_transformers_reads_the_same_model_from_the_file(model_type, tmp_path):
    """This would notice a mistake, as in the order of the queries' rows, that our writer and reader share."""
    pytest.importorskip("accelerate")
    source = save_tiny(tmp_path / "source", model_type)
    path = write_gguf(tmp_path / "model.gguf", source, in_turn("Q4_1", "Q8_0"))
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    assert distance(load_model(path, device="cpu", dtype=torch.float16), stock).max() < FP16_TOLERANCE


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_the_engine_keeps_the_same_bits_and_the_weights_stay_packed(model_type, tmp_path, device):
    stock = save_tiny(tmp_path, model_type, **WIDE)
    # As in llama.cpp's Q4_K_M.
    wider = ("attn_v", "ffn_down", "output.")
    path = write_gguf(
        tmp_path / "model.gguf", stock, lambda name: "Q6_K" if any(map(name.count, wider)) else "Q4_K"
    )
    model = load_model(path, device=device)
    assert model.dtype == torch.bfloat16
    assert sum(tensor.nbytes for tensor in model.state_dict().values()) < 1.05 * path.stat().st_size
    assert distance(model, stock).median() < 0.05
    assert_same_bits_in_any_batch(model)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("stock"))


@pytest.fixture
def write(stock, tmp_path):
    def run(format="Q8_0", **options):
        return write_gguf(tmp_path / "model.gguf", copy.deepcopy(stock), lambda name: format, **options)

    return run


@pytest.mark.parametrize(("format", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_floats_is_trainable_in_its_own_dtype(write, format, dtype):
    model = load_model(write(format), device="cpu")
    assert (model.dtype, model.embedding.requires_grad, model.tokenizer) == (dtype, True, None)


def test_a_split_model_loads_from_its_first_file(write, tmp_path):
    expected = load_model(write(), device="cpu").logprobs(SEQUENCES)
    write(split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("model-*-of-00003.gguf"))
    assert all(map(torch.equal, load_model(first, device="cpu").logprobs(SEQUENCES), expected))
    with pytest.raises(InputError, match="give the one that ends in -00001-of-"):
        load_model(second)
    third.unlink()
    with pytest.raises(InputError, match=f"{third.name}: the file cannot be read"):
        load_model(first)


def _with_a_merge(writer, pair="a b"):
    """The format has no empty arrays, and the bytes' vocabulary no merges. This one takes <pad>'s place."""
    writer.kv_data[0]["tokenizer.ggml.tokens"].value[2] = pair.replace(" ", "")
    writer.kv_data[0]["tokenizer.ggml.token_type"].value[2] = gguf.TokenType.NORMAL
    writer.add_token_merges([pair])


def test_text_is_cut_as_the_file_says_or_with_a_warning(write):
    def tokenizer(split):
        def change(writer):
            _with_a_merge(writer, "1 2")
            writer.add_tokenizer_pre(split)

        return load_model(write(tokenizer=byte_tokenizer(), change=change), device="cpu").tokenizer

    assert tokenizer("default").tokenize("12") == ["12"]
    assert tokenizer("smollm").tokenize("12") == ["1", "2"]
    with pytest.warns(RuntimeWarning, match="does not know tokenizer.ggml.pre 'unheard-of'"):
        tokenizer("unheard-of")


def test_a_tokenizer_beside_the_file_is_not_used(write):
    path = write(tokenizer=byte_tokenizer(), change=_with_a_merge)
    byte_tokenizer().save_pretrained(path.parent)
    tokenizer = load_model(path, device="cpu").tokenizer
    assert (tokenizer.encode("ab"), tokenizer.eos_token_id) == ([START, 2], END)


def test_generate_uses_the_files_tokenizer_template_and_end_tokens(write, capsys):
    source = byte_tokenizer()
    path = write(tokenizer=source, change=lambda writer: (_with_a_merge(writer), writer.add_eot_token_id(7)))
    model = load_model(path, device="cpu")
    assert model.end_tokens == {END, 7}
    assert model.tokenizer.encode("ab é</s>") == [START, 2, *source.encode(" é</s>")[1:]]

    assert (
        main(["generate", "--model", str(path), "--prompt", "hi", "--max-tokens", "3", "--json", "--check"])
        == 0
    )
    chat = source.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)
    assert json.loads(capsys.readouterr().out)["prompt_tokens"] == chat["input_ids"]


def _patch(path, name, offset, replacement):
    """Overwrite bytes at `offset` from the end of a tensor's name in the header."""
    content = bytearray(path.read_bytes())
    start = content.index(name.encode()) + len(name) + offset
    content[start : start + len(replacement)] = replacement
    path.write_bytes(content)


# After a matrix's name come its rank, columns, rows, format and offset.
@pytest.mark.parametrize(
    ("offset", "replacement", "message"),
    [
        (4, struct.pack("<Q", 48), "has rows of 48, but Q8_0 needs a multiple of 32"),
        (12, struct.pack("<Q", 0), "is empty"),
        (12, struct.pack("<Q", 2**62), "ends .* bytes past it"),
        (
            20,
            struct.pack("<I", gguf.GGMLQuantizationType.Q4_K),
            "has rows of 64, but Q4_K needs a multiple of 256",
        ),
        (20, struct.pack("<I", gguf.GGMLQuantizationType.TQ1_0), r"is in TQ1_0 \(supported: F32, .*Q4_K"),
        (20, struct.pack("<I", 999), "is in an unknown format, number 999"),
        (24, struct.pack("<Q", 3), "does not start at a multiple of 32"),
    ],
)
def test_a_damaged_tensor_is_named(write, offset, replacement, message):
    path = write()
    _patch(path, "blk.1.attn_k.weight", offset, replacement)
    with pytest.raises(InputError, match=rf"blk\.1\.attn_k\.weight {message}"):
        load_model(path)


def test_a_truncated_file_is_refused_wherever_it_ends(write):
    path = write()
    content = path.read_bytes()
    path.write_bytes(content[:-100])
    with pytest.raises(InputError, match=r"truncated: output\.weight ends"):
        load_model(path)
    for length in [*range(0, 2500, 13), len(content) // 2]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="truncated" if length else "not a GGUF file"):
            load_model(path)


def _set(key, value):
    return lambda writer: writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_set("general.architecture", "gemma3"), "general.architecture 'gemma3' is not supported"),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "the metadata lacks llama.block_count"),
        (_set("llama.attention.head_count", "four"), "llama.attention.head_count must be a positive integer"),
        (
            _set("llama.rope.dimension_count", 8),
            "llama.rope.dimension_count must be a head's size, 16, not 8",
        ),
        (_set("llama.rope.scaling.type", "longrope"), "longrope"),
        (_set("llama.rope.scaling.attn_factor", 1.5), "llama.rope.scaling.attn_factor is not supported"),
        (_set("llama.attention.sliding_window", 16), "sliding_window 16 is not supported"),
        (_set("llama.feed_forward_length", 64), r"mlp\.down_proj\.weight is \[64, 96\], not \[64, 64\]"),
        (
            lambda writer: writer.tensors[0].pop("blk.0.attn_v.weight"),
            r"lacks .*layers\.0\.self_attn\.v_proj",
        ),
        (
            lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f")),
            "no place for blk.0.attn_sinks",
        ),
        (
            lambda writer: writer.add_tensor("rope_freqs.weight", np.full(8, 2, "f")),
            "rope_freqs.weight is not supported",
        ),
    ],
)
def test_what_the_decoder_cannot_honour_is_named(write, change, message):
    with pytest.raises(InputError, match=message):
        load_model(write(change=change))
