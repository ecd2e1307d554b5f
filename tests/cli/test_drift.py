import dataclasses
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from safetensors.torch import load_file, save_file
from tiny_models import byte_tokenizer, save_tiny

from truewarp.cli.main import main

HOSTILE = ["</script><script>document.title=1</script>", "<img src=x onerror=alert(1)>", "<!--<script>",
           "{{script}}", "\x1b[31m\u202e"]  # fmt: skip
QUICK = ("--max-tokens", 2, "--batch-size", 3, "--prompt", "a", "bcd")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, vocab_size=272)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(HOSTILE)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def drift(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        capsys.readouterr()
        status = main(["drift", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_stock_model_drifts_and_a_patched_one_does_not(drift, folder, tmp_path, device):
    flags = ("--model", folder, "--device", device, *QUICK)
    status, out, err = drift(*flags, "--check")
    first = json.loads((tmp_path / "drift/drift.json").read_text())["comparisons"]["decode"]["first"]
    assert status == 1 and f"prefill and decode: {first['module']} (" in out
    assert err == "wrote drift/drift.json and drift/drift.html\n"
    assert drift(*flags)[0] == 0

    status, out, _ = drift(*flags, "--check", "--patch", "--dtype", "bfloat16")
    assert status == 0 and out.count("the same bits in all") == 3


@pytest.mark.parametrize("flags", [("--attention", "eager", "--padding", "right"), ("--patch",)])
def test_a_report_is_enough_to_repeat_the_run(drift, folder, tmp_path, flags):
    report = json.loads(drift("--model", folder, "--dtype", "bfloat16", "--json", *flags, *QUICK)[1])
    assert report == json.loads((tmp_path / "drift/drift.json").read_text())
    assert report["format"] == 1 and {"device", "torch", "transformers"} <= report["machine"].keys()
    status, out, err = drift("--repeat", "drift/drift.json", "--output", "again", "--json")
    assert (status, json.loads(out)) == (0, report) and "the results equal those" in err

    report["machine"]["torch"], report["comparisons"]["batch"]["logprobs_differing"] = "1.0", -1
    (tmp_path / "other.json").write_text(json.dumps(report))
    err = drift("--repeat", "other.json", "--model", shutil.copytree(folder, tmp_path / "moved"))[2]
    assert "torch was 1.0, and is" in err and "the results differ" in err


def test_a_run_repeats_when_transformers_renames_the_attention(drift, folder, monkeypatch):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    from truewarp.training.drift import loading

    load = loading._model

    def with_a_substitute(folder, source, device):
        """What happens to flash_attention_2 where `kernels` is installed and flash-attn is not."""
        model = load(folder, dataclasses.replace(source, attention="sdpa"), device)
        model.config._attn_implementation = "substitute"
        return model

    monkeypatch.setitem(AttentionInterface._global_mapping, "substitute", sdpa_attention_forward)
    monkeypatch.setattr(loading, "_model", with_a_substitute)
    assert drift("--model", folder, "--attention", "flash_attention_2", *QUICK)[0] == 0
    assert "the results equal those" in drift("--repeat", "drift/drift.json", "--output", "again")[2]


def test_a_repeat_refuses_other_weights_and_damaged_reports(drift, folder, tmp_path):
    report = json.loads(drift("--model", folder, "--json", *QUICK)[1])
    assert "would overwrite" in drift("--repeat", "drift/drift.json")[2]
    model, batch = report["model"], report["batch"]
    for change, message in [
        ({"format": 2}, "its format is 2, and this version reads 1"),
        ({"model": model | {"sha256": "0"}}, "not those of the run to be repeated"),
        ({"model": model | {"attention": "someone/kernel"}}, "model.attention is not valid"),
        ({"batch": batch | {"rows": [[1, 2, 3], [999]]}}, "row 2 has 999"),
        ({"batch": batch | {"decoded": 500}}, "fewer rows or tokens"),
        ({"batch": None}, "is no report"),
    ]:
        (tmp_path / "damaged.json").write_text(json.dumps(report | change))
        status, out, err = drift("--repeat", "damaged.json")
        assert (status, out) == (1, "") and message in err


@pytest.fixture
def hostile_page(drift, folder, tmp_path):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "".join(HOSTILE)}))
    status, out, err = drift("--model", folder, "--prompts", "prompts.jsonl", "--raw", "--max-tokens", 2)
    assert status == 0 and "\x1b" not in out + err
    return tmp_path / "drift/drift.html"


def test_the_page_holds_the_report_as_data_and_loads_nothing(hostile_page):
    page, stored = Page(hostile_page.read_text()), hostile_page.with_suffix(".json").read_text()
    (embedded,) = (json.loads(text) for text in page.texts if text.startswith('{"format"'))
    assert embedded == json.loads(stored) and embedded["token_texts"][0][1:6] == HOSTILE
    assert [tag for tag, _ in page.tags].count("script") == 2
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in page.tags)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_the_map_and_shows_tokens_as_text(hostile_page, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
             "--disable-background-networking", "--disable-component-update", "--dump-dom"]  # fmt: skip
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        ["chromium", *flags, hostile_page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    page = Page(shown.stdout)
    assert {text.replace(" ", "·") for text in HOSTILE[:4]} | {r"\u{1b}[31m\u{202e}"} <= set(page.texts)
    assert "img" not in dict(page.tags)
    comparisons = json.loads(hostile_page.with_suffix(".json").read_text())["comparisons"]
    found = comparisons["batch" if comparisons["batch"]["first"] else "decode"]
    differing = sum(
        bool(value) for row in found["heat_maps"][found["first"]["prompt"]]["differences"] for value in row
    )
    assert sum(tag == "td" and "style" in attributes for tag, attributes in page.tags) == differing > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "name a model with --model"),
        (("--model", "./absent"), "cannot load ./absent: no such folder"),
        (("--model", "model.gguf"), "needs a checkpoint in safetensors"),
        (("--model", ".", "--prompt", ""), "prompt 1 is empty"),
        (("--model", ".", "--max-tokens", -1), "decoded tokens must be from 0"),
        (("--model", ".", "--dtype", "int8"), "--dtype must be one of"),
        (("--model", ".", "--attention", "someone/kernel"), "--attention must be one of"),
        (("--model", ".", "--attention", "eager", "--patch"), "its own attention"),
        (("--model", ".", "--output", __file__), "cannot write to the folder"),
        (("--repeat", "absent.json"), "cannot read absent.json"),
        (("--repeat", __file__), "is no report of truewarp drift"),
        (("--repeat", "drift.json", "--max-tokens", 0), "--max-tokens cannot go with --repeat"),
    ],
)
def test_bad_flags_are_refused_in_a_line(drift, flags, message):
    status, out, err = drift(*flags)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


def test_checkpoints_that_cannot_be_used_are_refused(drift, folder, tmp_path):
    save_tiny(tmp_path / "gemma", "gemma", tokenizer=True)
    assert drift("--model", "gemma", *QUICK)[0] == 0
    status, _, err = drift("--model", "gemma", "--patch", *QUICK)
    assert status == 1 and "gemma" in err.lower()

    copy = shutil.copytree(folder, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, copy / "model.safetensors", metadata={"format": "pt"})
    assert "missing or misshapen, such as model.norm.weight" in drift("--model", copy)[2]
    (copy / "config.json").write_text('{"model_type": "t5"}')
    assert "no causal language model of the type 't5'" in drift("--model", copy)[2]
