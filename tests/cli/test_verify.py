import json

import pytest

from truewarp.cli.main import main
from truewarp.ops import activation
from truewarp.ops.dispatch import use_reference


def test_the_table_names_each_operator(capsys):
    assert main(["verify", "--device", "cpu", "--op", "gelu", "--op", "write_kv"]) == 0
    printed = capsys.readouterr().out
    assert "gelu" in printed
    assert "write_kv" in printed
    assert "linear" not in printed
    assert "cases passed" in printed
    assert "\nerror:" not in printed  # A run that passed must not look like one that failed.


def test_json_lists_every_case(capsys, device):
    assert main(["verify", "--device", device, "--op", "gelu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {case["dtype"] for case in report["cases"]} == {"bf16", "fp16", "fp32"}
    assert all(case["passed"] and case["values_compared"] for case in report["cases"])


def test_a_kernel_that_depends_on_the_batch_fails(capsys, monkeypatch):
    kernel = activation._ACTIVATION.run

    def faulty(*arguments):
        kernel(*arguments)
        if len(arguments[0]) == 257:
            arguments[-1][0, 0] += 1

    monkeypatch.setattr(activation._ACTIVATION, "run", faulty)
    assert main(["verify", "--device", "cpu", "--op", "gelu"]) == 1
    printed = capsys.readouterr().out
    assert "257 rows from row 0: output 0 differs in 1 of" in printed
    assert "3 of 18 cases failed" in printed


def test_references_do_not_pass(capsys):
    with use_reference():
        assert main(["verify", "--device", "cpu"]) == 1
    assert "references are standing in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--op", "softmax"], "no operator 'softmax'; there are add_rms_norm"),
        (["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "there is no device cuda:99"),
    ],
)
def test_bad_options_are_explained(capsys, arguments, complaint):
    assert main(["verify", *arguments]) == 1
    assert complaint in capsys.readouterr().err
