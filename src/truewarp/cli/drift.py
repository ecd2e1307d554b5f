"""`truewarp drift`: find the first module whose output depends on the batch or on decoding."""

import argparse
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from truewarp.cli.terminal import console, plain
from truewarp.errors import InputError

_PROMPTS = (
    "Why is the sky blue?",
    "A train covers 180 km in two and a half hours. What is its average speed? Show your working.",
    "Name three prime numbers.",
    "Write a Python function that reverses a string.",
)
_SETTINGS: dict[str, Any] = {"max_tokens": 16, "batch_size": 8, "inspect": 4, "padding": "left"}
# What a report fixes, so that --repeat cannot take it.
_RECORDED = ("prompt", "prompts", "raw", "revision", "dtype", "attention", "patch", *_SETTINGS)
_TITLES = {"batch": "alone and batched", "decode": "prefill and decode", "rerun": "alone, twice"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="M", help="a causal model's name on the Hugging Face Hub, or a folder")
    add("--patch", action="store_true", default=None, help="apply truewarp.patch first")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--prompt", nargs="+", action="extend", metavar="TEXT", help="default: four built in")
    source.add_argument(
        "--prompts", metavar="FILE", help="text or JSON Lines, a prompt on each line; - is stdin"
    )
    add("--raw", action="store_true", default=None, help="use text as it is, without the chat template")
    add("--max-tokens", type=int, metavar="N", help="tokens to decode; 0 leaves decode out (default: 16)")
    add("--batch-size", type=int, metavar="B", help="fill the batch with random rows up to B (default: 8)")
    add("--inspect", type=int, metavar="K", help="compare the first K prompts (default: 4)")
    add("--padding", choices=("left", "right"), help="default: left")
    add("--dtype", metavar="T", help="bfloat16, float16 or float32 (default: the checkpoint's)")
    add("--attention", metavar="A", help="eager, sdpa, flash_attention_2, ... (default: transformers')")
    add("--revision", metavar="R", help="a branch, tag or commit on the Hub")
    add("--device", metavar="D", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--repeat", type=Path, metavar="JSON", help="run the model and tokens of an earlier report again")
    add("--output", type=Path, default=Path("drift"), metavar="DIR", help="for both files (default: drift)")
    add("--check", action="store_true", help="fail if any module differs")
    add("--json", action="store_true", help="print the report in place of its summary")


def run(arguments: argparse.Namespace) -> int:
    if arguments.model is None and arguments.repeat is None:
        raise InputError("name a model with --model, or an earlier report with --repeat")
    report = _measure(arguments) if arguments.repeat is None else _repeat(arguments)
    from truewarp.training.drift.report import JSON_NAME, PAGE_NAME, write

    write(report, arguments.output)
    print(json.dumps(report) if arguments.json else _summary(report), flush=True)
    _say(f"wrote {arguments.output / JSON_NAME} and {arguments.output / PAGE_NAME}")
    return int(arguments.check and any(found["first"] for found in report["comparisons"].values()))


def _measure(arguments: argparse.Namespace) -> dict[str, Any]:
    from truewarp.ops.devices import choose_device
    from truewarp.training.drift.comparisons import check_settings, find_drift
    from truewarp.training.drift.loading import Source, load
    from truewarp.training.drift.report import ATTENTIONS, DTYPES, describe

    prompts, given = _prompts(arguments), vars(arguments)
    settings = {name: default if given[name] is None else given[name] for name, default in _SETTINGS.items()}
    check_settings(len(prompts), **settings)
    for name, choices in (("dtype", DTYPES), ("attention", ATTENTIONS)):
        if given[name] not in (None, *choices):
            raise InputError(f"--{name} must be one of {', '.join(choices)}, not {given[name]!r}")
    if arguments.patch and arguments.attention:
        raise InputError("--patch brings its own attention, so --attention cannot go with it")
    device = choose_device(arguments.device)
    _prepare(arguments.output)

    source = Source(
        arguments.model, arguments.revision, arguments.dtype, arguments.attention, bool(arguments.patch)
    )
    model, tokenizer, source = load(source, device)
    tokens = [_encode(model, tokenizer, prompt, place, arguments.raw) for place, prompt in prompts]
    inspected, decoded = min(settings["inspect"], len(tokens)), settings["max_tokens"]
    with _progress(inspected * (decoded + _forwards(decoded))) as progress:
        drift = find_drift(model, tokens, **settings, progress=progress)
    return describe(drift, source, tokenizer, device)


def _repeat(arguments: argparse.Namespace) -> dict[str, Any]:
    from truewarp.ops.devices import choose_device
    from truewarp.training.drift.comparisons import check_settings, repeat_drift
    from truewarp.training.drift.loading import load
    from truewarp.training.drift.report import JSON_NAME, describe, read

    for name in _RECORDED:
        if getattr(arguments, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} cannot go with --repeat: the report fixes it")
    earlier, source, batch = read(arguments.repeat)
    check_settings(len(batch.rows), batch.decoded, len(batch.rows), batch.inspected, batch.padding)
    if (arguments.output / JSON_NAME).resolve() == arguments.repeat.resolve():
        raise InputError(f"this run would overwrite {arguments.repeat}; choose another --output")
    if arguments.model is not None:
        source = dataclasses.replace(source, name=arguments.model)
    device = choose_device(arguments.device)
    _prepare(arguments.output)

    model, tokenizer, source = load(source, device)
    with _progress(batch.inspected * _forwards(batch.decoded)) as progress:
        report = describe(repeat_drift(model, batch, progress), source, tokenizer, device)
    for name in earlier["machine"] | report["machine"]:
        then, now = (run["machine"].get(name, "unset") for run in (earlier, report))
        if then != now:
            _say(f"{name} was {then}, and is {now}")
    same = earlier["comparisons"] == report["comparisons"]
    _say(f"the results {'equal' if same else 'differ from'} those in {arguments.repeat}")
    return report


def _prompts(arguments: argparse.Namespace) -> list[tuple[str, Any]]:
    from truewarp.cli.prompt_files import check_prompt, read_prompts

    if arguments.prompts is not None:
        return read_prompts(arguments.prompts)
    prompts = [(f"prompt {number}", text) for number, text in enumerate(arguments.prompt or _PROMPTS, 1)]
    for place, text in prompts:
        check_prompt(text, place)
    return prompts


def _encode(model: Any, tokenizer: Any, prompt: Any, place: str, raw: bool) -> list[int]:
    from truewarp.models.text import encode, has_chat_template
    from truewarp.training.drift.comparisons import token_limits

    reader: Any = SimpleNamespace(tokenizer=tokenizer, config=token_limits(model))
    if isinstance(prompt, str) and not raw and has_chat_template(reader):
        prompt = [{"role": "user", "content": prompt}]
    return encode(reader, prompt, place)


def _prepare(folder: Path) -> None:
    """Learn before the run, not after it, that its results cannot be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _forwards(decoded: int) -> int:
    """Count one prompt's forwards: alone, rerun and batched, then a prefill and each decoded token."""
    return 3 + (1 + decoded if decoded else 0)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    errors = console(stderr=True)
    columns = (TextColumn("{task.description:8}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=total)
        yield lambda stage: progress.update(task, description=stage, advance=1)


def _summary(report: dict[str, Any]) -> str:
    lines = []
    for name, title in _TITLES.items():
        if (found := report["comparisons"].get(name)) is None:
            continue
        if (first := found["first"]) is None:
            count = sum(bool(module["tokens_compared"]) for module in found["modules"])
            lines.append(f"{title}: the same bits in all {count} compared modules")
            continue
        # ascii() shows a token's spaces and line breaks, and suits a terminal of any encoding.
        token = ascii(report["token_texts"][first["prompt"]][first["position"]])
        lines.append(f"{title}: {first['module']} ({first['class_name']}) is the first to differ")
        lines.append(f"  at position {first['position']} of prompt {first['prompt'] + 1}, {token}")
        if first["arises_in"] != first["module"]:
            lines.append(f"  the difference arises before it, in the code of {first['arises_in']}")
        largest = f", by up to {found['largest_logprob_difference']}" if found["logprobs_differing"] else ""
        lines.append(
            f"  {found['logprobs_differing']} of {found['logprobs_compared']} log-probs differ{largest}"
        )
    if unaligned := report["unaligned_modules"]:
        lines.append(f"modules without an output for each token, so not compared: {len(unaligned)}")
    return plain("\n".join(lines))


def _say(message: str) -> None:
    print(plain(message), file=sys.stderr)
