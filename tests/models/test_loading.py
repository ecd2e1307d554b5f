import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import END, save_tiny

from truewarp import load_model
from truewarp.errors import InputError
from truewarp.models.files import find_gguf
from truewarp.models.weights import EMBEDDING, HEAD, named_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_tiny(folder, tokenizer=True)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)


def assert_refused(folder, message, **options):
    with pytest.raises(InputError, match=re.escape(message)):
        load_model(folder, **{"device": "cpu"} | options)


def test_shards_load_into_trainable_parameters(tmp_path, device):
    stock = save_tiny(tmp_path, "qwen2", shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    model = load_model(tmp_path, device=device)
    torch.testing.assert_close(named_tensors(model), stock.to(device).state_dict(), atol=0, rtol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert (model.tokenizer, model.end_tokens) == (None, {END})


def test_defaults_and_options(folder):
    model = load_model(str(folder))
    assert (model.device.type, model.dtype) == ("cuda" if torch.cuda.is_available() else "cpu", torch.float32)
    assert model.tokenizer.chat_template
    assert load_model(folder, dtype=torch.float16).dtype == torch.float16
    assert_refused(folder, "dtype must be", dtype=torch.int8)
    assert_refused(folder, "device must be cpu, cuda or cuda:N, not 'gpu'", device="gpu")
    assert_refused(folder, "device must be", device=1.5)
    assert_refused(None, "the model must be a Hub name or a folder, not a NoneType")
    assert_refused(folder, "there is no device cuda:99", device="cuda:99")


def test_end_tokens_come_from_the_generation_config_and_then_the_config(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[5, 7])
    assert load_model(folder).end_tokens == {5, 7}
    edit_json(folder / "generation_config.json", eos_token_id="</s>")
    assert_refused(folder, "eos_token_id must be")
    (folder / "generation_config.json").unlink()
    assert load_model(folder).end_tokens == {END}


def test_qwens_window_reaches_only_the_layers_that_use_it(tmp_path):
    save_tiny(tmp_path, "qwen2")
    for used, first_layer in ((False, 0), (True, 2)):
        edit_json(
            tmp_path / "config.json", sliding_window=8, use_sliding_window=used, max_window_layers=first_layer
        )
        assert load_model(tmp_path).config.windows == {}
    edit_json(tmp_path / "config.json", max_window_layers=1, layer_types=None)
    assert load_model(tmp_path).config.windows == {1: 8}


def test_an_old_style_config_with_yarn_extends_the_context(folder):
    edit_json(
        folder / "config.json",
        rope_parameters=None,
        rope_theta=500,
        rope_scaling={"type": "yarn", "factor": 4},
    )
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    config = load_model(folder).config
    assert (config.rope_theta, config.rope_scaling["rope_type"], config.context_length) == (500, "yarn", 512)


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_may_be_stored_under_either_name(folder, stored):
    matrix = torch.randn(259, 64)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {EMBEDDING: None, HEAD: None} | dict.fromkeys(stored, matrix))
    model = load_model(folder, device="cpu")
    assert model.head is None
    assert torch.equal(model.embedding, matrix)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported (supported: llama, qwen2, qwen3, "),
        ({"model_type": None}, "model_type None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "no tensor is packed as it says"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}}, "auto_map"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 8}, "sliding_window 8 is not supported"),
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": -1.0}}, "factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "freq_factor"),
        ({"rope_parameters": {"rope_theta": 0}}, "theta"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"max_position_embeddings": 10**10}, "max_position_embeddings"),
        ({"head_dim": 20}, "head_dim 20"),
        ({"num_key_value_heads": 3}, "num_key_value_heads (3) must divide"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a positive integer"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window must be"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is true, but lm_head.weight differs"),
        ({"num_hidden_layers": 3}, "lacks tensors that config.json calls for: model.layers.2."),
        ({"num_hidden_layers": 1}, "config.json has no place for tensors: model.layers.1."),
        ({"vocab_size": 10**12}, "lm_head.weight is [259, 64], not [1000000000000, 64]"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks tensors that config.json calls for: {UP}"),
        (
            {"model.layers.0.mlp.up_proj.bias": torch.ones(96)},
            "no place for tensors: model.layers.0.mlp.up_proj.bias",
        ),
        ({UP: torch.ones(1, 64)}, f"{UP} is [1, 64], not [96, 64]"),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, f"{UP} is I8"),
    ],
    ids=["missing", "surplus", "misshapen", "quantised"],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "kept_bytes", "message"),
    [
        ("model.safetensors", -1, "truncated or damaged (it ends before the end of model.norm.weight)"),
        ("model.safetensors", 100, "model.safetensors is truncated or damaged"),
        ("model.safetensors", 0, "model.safetensors is truncated or damaged"),
        ("config.json", 50, "config.json is not valid JSON"),
        ("generation_config.json", 5, "generation_config.json is not valid JSON"),
        ("tokenizer.json", 500, "tokenizer files cannot be read"),
    ],
)
def test_a_truncated_file_is_named(folder, name, kept_bytes, message):
    (folder / name).write_bytes((folder / name).read_bytes()[:kept_bytes])
    assert_refused(folder, message)


def test_a_missing_file_is_named(folder, tmp_path):
    assert_refused(tmp_path / "nowhere", f"cannot load {tmp_path / 'nowhere'}: no such folder")
    assert_refused(folder / "config.json", "give the folder")
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
        assert_refused(folder, f"{name} is missing")
    save_tiny(tmp_path, shard_size="60KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stand in for the Hub: return its one repository's folder, and the folder that downloads go to."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    save_tiny(remote, shard_size="200KB")
    cache.mkdir()

    def snapshot_download(name, *, allow_patterns, **options):
        if name != "owner/tiny":
            raise ConnectionError("404\nRepository Not Found")
        for pattern in allow_patterns:
            for path in remote.glob(pattern):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("truewarp.models.files.snapshot_download", snapshot_download)
    return remote, cache


def test_only_the_needed_files_are_downloaded(hub):
    remote, cache = hub
    needed = {path.name for path in remote.iterdir()}
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (remote / extra).touch()
    load_model("owner/tiny")
    assert {path.name for path in cache.iterdir()} == needed
    assert_refused(
        "owner/typo", "no such folder, and fetching it from the Hub failed: 404 Repository Not Found"
    )


def test_a_gguf_file_is_fetched_with_its_other_parts_alone(hub):
    remote, cache = hub
    parts = ["model[1]-00001-of-00002.gguf", "model[1]-00002-of-00002.gguf"]
    for name in (*parts, "model1-00001-of-00002.gguf"):
        (remote / name).touch()
    assert find_gguf(f"owner/tiny/{parts[0]}", None) == cache / parts[0]
    assert sorted(path.name for path in cache.iterdir()) == parts
    assert_refused("owner/tiny/other.gguf", "owner/tiny has no file other.gguf")
    assert_refused(remote / "other.gguf", "no such file")
    assert_refused(cache, "config.json is missing; name one of its .gguf files")


def test_a_refused_config_downloads_no_weights(hub):
    remote, cache = hub
    edit_json(remote / "config.json", hidden_act="relu")
    assert_refused("owner/tiny", "hidden_act")
    assert not list(cache.glob("*.safetensors"))
