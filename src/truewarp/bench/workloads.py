"""The shapes at which operators and the engine are timed, and the least work that each shape demands."""

import dataclasses
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truewarp.models.config import DecoderConfig
from truewarp.models.synthetic import QWEN3_0_6B, QWEN3_8B
from truewarp.ops.verification.suite import Call, Draw, Outputs
from truewarp.ops.verification.trials import suites

SMOLLM2_135M = DecoderConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    layers=30,
    heads=9,
    kv_heads=3,
    head_dim=64,
    context_length=8192,
    tied_embeddings=True,
)
GPU_MODELS = {"Qwen3-8B": QWEN3_8B, "Qwen3-0.6B": QWEN3_0_6B}

# One layer's keys and values take 8 GiB at this count, and a row holds them several times over.
_MOST_KEYS = 1 << 21
_RAGGED_KEYS = (512, 32768)
# The arguments that a model's layers share.
_SHARED = ("cos_sin", "cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "page_table")


@dataclasses.dataclass(frozen=True)
class Workload:
    """An operator's own case, at a model's size."""

    operator: str
    shape: str
    parameters: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        return f"{self.operator} {self.shape}"

    def call(self, device: torch.device) -> Call:
        return suites()[self.operator].call(Draw(device, self.dtype), **self.parameters)


@dataclasses.dataclass(frozen=True)
class Load:
    """A rollout from random prompts, on a model with random weights."""

    model: str
    batch: int
    prompt_tokens: int = 512
    new_tokens: int = 512
    # The engine runs a patched transformers model, and not our own decoder.
    patched: bool = False
    # As for `load_model`.
    quantize: str | None = None

    @property
    def shape(self) -> str:
        variant = " patched" if self.patched else f" {self.quantize}" if self.quantize else ""
        return f"{self.model}{variant}, batch {self.batch}"

    @property
    def name(self) -> str:
        return f"rollout {self.shape}"


ROLLOUTS = [Load(model, batch) for model in GPU_MODELS for batch in (1, 32, 256)]
PATCHED_ROLLOUTS = [Load(model, 32, patched=True) for model in GPU_MODELS]
QUANTIZED_ROLLOUTS = [
    Load("Qwen3-8B", batch, quantize=recipe) for recipe in ("int4", "int8", "w8a8-fp8") for batch in (1, 32)
]
ROLLOUT_PEER = "cuBLAS and FlashInfer"


@dataclasses.dataclass(frozen=True)
class Batch:
    """Random tokens for a training step, on a model with random weights."""

    model: str
    sequences: int
    length: int

    @property
    def shape(self) -> str:
        return f"{self.model}, {self.sequences}x{self.length}"


TRAINING = Batch("Qwen3-0.6B", 8, 2048)
TRAINING_PEER = "transformers"
# The ways to train a patched transformers model, by the prefix of their facts in a row.
PATCHED_TRAINING = {"patched_": "patched, `engine.model.logprobs`", "labels_": "patched, `labels=`"}


@dataclasses.dataclass(frozen=True)
class _Sizes:
    models: dict[str, DecoderConfig]
    rows: tuple[int, ...]
    linear_rows: tuple[int, ...]
    gated_rows: tuple[int, ...]
    sample_rows: tuple[int, ...]
    # The deviation of the normal logits that are sampled from, by name.
    logit_spreads: dict[str, float]
    logprob_rows: tuple[int, ...]
    loss_rows: int
    # Requests, and the keys of each.
    prefills: tuple[tuple[int, int], ...]
    decodes: tuple[tuple[int, int], ...]
    ragged_requests: tuple[int, ...]


_SIZES = {
    "cuda": _Sizes(
        models=GPU_MODELS,
        rows=(16, 16384),
        linear_rows=(1, 4, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384),
        gated_rows=(1, 32, 256, 4096),
        sample_rows=(1, 16, 64, 256),
        logit_spreads={"flat": 1.0, "peaked": 8.0},
        logprob_rows=(16, 4096),
        loss_rows=8192,
        prefills=((16, 1024), (4, 4096), (1, 16384)),
        decodes=tuple(itertools.product((1, 4, 16, 64, 256), (512, 2048, 8192, 32768))),
        ragged_requests=(16, 64, 256),
    ),
    "cpu": _Sizes(
        models={"SmolLM2-135M": SMOLLM2_135M},
        rows=(1, 1024),
        linear_rows=(1, 16, 512),
        gated_rows=(1, 512),
        sample_rows=(1, 16),
        logit_spreads={"": 3.0},
        logprob_rows=(1, 256),
        loss_rows=64,
        prefills=((1, 1024),),
        decodes=((1, 256), (1, 4096), (16, 1024)),
        ragged_requests=(),
    ),
}


def counted(count: int, unit: str = "row") -> str:
    return f"1 {unit}" if count == 1 else f"{count} {unit}s"


def projections(model: DecoderConfig) -> dict[str, tuple[int, int]]:
    """Return N and K of each of a layer's weights."""
    hidden, attended = model.hidden_size, model.heads * model.head_dim
    return {
        "qkv": (attended + 2 * model.kv_heads * model.head_dim, hidden),
        "output": (hidden, attended),
        "gate_up": (2 * model.intermediate_size, hidden),
        "down": (hidden, model.intermediate_size),
    }


def _linear(name: str, model: DecoderConfig, sizes: _Sizes) -> Iterator[Workload]:
    weights = projections(model) | {"head": (model.vocab_size, model.hidden_size)}
    for part, (n, k) in weights.items():
        for rows in sizes.linear_rows:
            yield Workload(
                "linear", f"{name} {part} {n}x{k}, {counted(rows)}", {"rows": rows, "n": n, "k": k}
            )
    n, k = weights["gate_up"]
    for rows in sizes.gated_rows:
        yield Workload("gated_linear", f"{name} {n}x{k}, {counted(rows)}", {"rows": rows, "n": n, "k": k})


def _loss(name: str, model: DecoderConfig, rows: int) -> Workload:
    vocabulary, k = model.vocab_size, model.hidden_size
    parameters = {"rows": rows, "vocabulary": vocabulary, "k": k}
    return Workload("linear_logprobs", f"{name} {vocabulary}x{k}, {counted(rows)}", parameters)


def _row_wise(name: str, model: DecoderConfig, sizes: _Sizes) -> Iterator[Workload]:
    heads = (model.heads, model.kv_heads)
    operators: dict[str, dict[str, Any]] = {
        "embedding": {"width": model.hidden_size, "vocabulary": model.vocab_size},
        "rms_norm": {"width": model.hidden_size, "eps": 1e-6},
        "add_rms_norm": {"width": model.hidden_size, "eps": 1e-6},
        "gated_activation": {"width": 2 * model.intermediate_size},
        "gelu": {"width": model.intermediate_size},
        "rope": {"heads": heads, "dim": model.head_dim, "context": 8192},
        "write_kv": {"heads": model.kv_heads, "dim": model.head_dim},
        "rope_write_kv": {"heads": heads, "dim": model.head_dim, "context": 8192, "eps": 1e-6},
    }
    for operator, parameters in operators.items():
        for rows in sizes.rows:
            yield Workload(operator, f"{name}, {counted(rows)}", {"rows": rows, **parameters})


def _ragged_lengths(requests: int) -> list[int]:
    """Return lengths that are evenly spaced in their logarithm, in a fixed random order."""
    shortest, longest = _RAGGED_KEYS
    lengths = [
        round(shortest * (longest / shortest) ** (index / (requests - 1))) for index in range(requests)
    ]
    return random.Random(0).sample(lengths, requests)


def _attention(name: str, model: DecoderConfig, sizes: _Sizes) -> Iterator[Workload]:
    def batch(queries: int, lengths: list[int]) -> dict[str, Any]:
        return {
            "requests": [(queries, keys) for keys in lengths],
            "heads": (model.heads, model.kv_heads),
            "dim": model.head_dim,
            "return_lse": False,
            "max_seqlen_q": queries,
            "max_seqlen_k": max(lengths),
        }

    for operator in ("attention", "paged_attention"):
        for requests, keys in sizes.prefills:
            yield Workload(operator, f"{name} prefill {requests}x{keys}", batch(keys, [keys] * requests))
    decodes = {f"{requests}x{keys}": [keys] * requests for requests, keys in sizes.decodes}
    decodes |= {f"{requests} ragged": _ragged_lengths(requests) for requests in sizes.ragged_requests}
    for label, lengths in decodes.items():
        if sum(lengths) <= _MOST_KEYS:
            yield Workload("paged_attention", f"{name} decode {label}", batch(1, lengths))


def _logits(vocabulary: int, sizes: _Sizes) -> Iterator[Workload]:
    for rows in sizes.logprob_rows:
        parameters = {"rows": rows, "vocabulary": vocabulary}
        yield Workload("token_logprobs", f"vocabulary {vocabulary}, {counted(rows)}", parameters)
    filters = {"unfiltered": {}, "top-k top-p": {"top_k": 50, "top_p": 0.9}, "top-p alone": {"top_p": 0.9}}
    for (label, settings), (kind, scale), rows in itertools.product(
        filters.items(), sizes.logit_spreads.items(), sizes.sample_rows
    ):
        shape = f"vocabulary {vocabulary} {label} {kind}".rstrip() + f", {counted(rows)}"
        sizing = {"rows": rows, "vocabulary": vocabulary, "scale": scale}
        yield Workload("sample", shape, sizing | settings, torch.float32)  # type: ignore[operator]


def workloads(device_type: str) -> list[Workload]:
    """Return them by operator. Those whose peers take longest to compile come last."""
    sizes = _SIZES[device_type]
    models = sizes.models.items()
    found = [each for family in (_linear, _row_wise) for item in models for each in family(*item, sizes)]
    for vocabulary in sorted({model.vocab_size for _, model in models}):
        found += _logits(vocabulary, sizes)
    found += [_loss(*item, sizes.loss_rows) for item in models]
    found += [each for item in models for each in _attention(*item, sizes)]
    operators = [workload.operator for workload in found]
    return sorted(found, key=lambda workload: operators.index(workload.operator))


def eager_workloads() -> list[Workload]:
    """Return the GPU's workloads whose host time is measured too. `linear` launches differently by size."""
    wanted = {
        "rms_norm Qwen3-8B, 16 rows",
        "linear Qwen3-8B qkv 6144x4096, 16 rows",
        "linear Qwen3-8B qkv 6144x4096, 512 rows",
    }
    return [workload for workload in workloads("cuda") if workload.name in wanted]


def loss_workloads(device_type: str) -> list[Workload]:
    """Return those that are timed with their backward. A GPU's last shows how memory grows with the batch."""
    sizes = _SIZES[device_type]
    found = [_loss(*item, sizes.loss_rows) for item in sizes.models.items()]
    return found + [_loss("Qwen3-8B", QWEN3_8B, 10 * sizes.loss_rows)] * (device_type == "cuda")


ATTENTION_TRAINING, BACKWARD = "attention_training", "with backward"
DETERMINISTIC_FLASH, UNSHARED = "torch flash, deterministic", "unshared"


def attention_training_workloads() -> Iterator[Workload]:
    for name, model in GPU_MODELS.items():
        common = {"heads": (model.heads, model.kv_heads), "dim": model.head_dim, "return_lse": False}
        for requests, keys in ((16, 1024), (8, 2048), (4, 4096), (1, 16384)):
            batch = {"requests": [(keys, keys)] * requests, "max_seqlen_q": keys, "max_seqlen_k": keys}
            yield Workload("attention", f"{name} {requests}x{keys} {BACKWARD}", common | batch)
        requests_sharing = [(4096, 4096), *[(256, 256)] * 8]
        shared = {"requests": requests_sharing, "prompts": [0, 9], "max_seqlen_q": 4096, "max_seqlen_k": 4352}
        for passes in ("forward", BACKWARD):
            yield Workload("attention", f"{name} shared prompt 4096 + 8x256 {passes}", common | shared)


def another(call: Call) -> Call:
    """Return the same work on other memory. Lookup and page tables stay, as they would in a model."""
    if call.suite.name == "embedding":
        return call.replace(tokens=call.draw.integers(0, len(call["weight"]), len(call["tokens"])))
    return call.map(torch.clone, [name for name in call.arguments if name not in _SHARED])


def bytes_moved(call: Call, outputs: Outputs) -> int:
    """Count each byte that must be read or written once."""
    written = sum(output.nbytes for output in outputs)
    match call.suite.name:
        case "embedding":
            return 2 * written
        case "rope" | "write_kv" | "rope_write_kv":
            # The table of angles is shared among the calls, and may stay in cache.
            return 2 * sum(call[name].nbytes for name in ("q", "k", "v") if name in call.arguments)
    return written + sum(value.nbytes for value in call.arguments.values() if isinstance(value, Tensor))


def matrix_flops(workload: Workload) -> int:
    sizes = workload.parameters
    if workload.operator in ("linear", "gated_linear"):
        return 2 * sizes["rows"] * sizes["n"] * sizes["k"]
    if workload.operator == "linear_logprobs":
        return 2 * sizes["rows"] * sizes["vocabulary"] * sizes["k"]
    # The causal mask hides a triangle of the scores.
    scores = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in sizes.get("requests", ()))
    for prompt, end in itertools.pairwise(sizes.get("prompts", ())):
        (_, keys), *continuations = sizes["requests"][prompt:end]
        scores += keys * sum(queries for queries, _ in continuations)
    return 4 * scores * sizes["heads"][0] * sizes["dim"] if scores else 0
