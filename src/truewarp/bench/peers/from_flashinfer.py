"""FlashInfer's kernels, as called in its version 0.6.13."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from truewarp.bench import processes
from truewarp.bench.peers.from_torch import Peer, Writer, is_ragged
from truewarp.bench.timing import Run
from truewarp.ops.verification.suite import Call

# Pages of [heads, tokens, dim], from which it decodes up to 1% faster than from our default.
LAYOUT = "HND"

_ATTENTION = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32, 128, 128, 0, False, False, False)
_MLA = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32, 512, 64, False)
_XQA = (torch.bfloat16, torch.bfloat16, 16, 128)

# The functions that compile FlashInfer's modules, with their arguments and the rows that they serve.
# A rollout needs nearly all.
_MODULES: dict[str, tuple[str, tuple[Any, ...], set[str]]] = {
    "norm": ("norm.get_norm_module", (), {"rms_norm", "add_rms_norm", "rope_write_kv", "host_time"}),
    "activation": ("activation.get_act_and_mul_module", ("silu",), {"gated_activation", "gated_linear"}),
    "rope": ("rope.get_rope_module", (), {"rope", "rope_write_kv"}),
    "page": ("page.get_page_module", (), {"write_kv", "rope_write_kv"}),
    "sampling": ("sampling.get_sampling_module", (), {"sample"}),
    "fa2": ("prefill.get_batch_prefill_module", ("fa2", *_ATTENTION), {"paged_attention"}),
    "decode": ("decode.get_batch_decode_module", _ATTENTION[:-1], {"paged_attention"}),
    "xqa 2": ("xqa.get_xqa_module", (*_XQA, 2, False, torch.bfloat16, 1), {"paged_attention"}),
    "xqa 4": ("xqa.get_xqa_module", (*_XQA, 4, False, torch.bfloat16, 1), {"paged_attention"}),
    "fa2 mla": ("mla._core.get_batch_mla_module", ("fa2", *_MLA), {"latent_attention"}),
    "fa3 mla": ("mla._core.get_batch_mla_module", ("fa3", *_MLA), {"latent_attention"}),
    "fa3": ("prefill.get_batch_prefill_module", ("fa3", *_ATTENTION), {"attention", "paged_attention"}),
}


@functools.cache
def flashinfer() -> Any:
    if not importlib.util.find_spec("flashinfer"):
        raise ModuleNotFoundError("flashinfer-python is not installed")
    # Its other norm kernels need the CuTe DSL, which is a separate install.
    os.environ.setdefault("FLASHINFER_USE_CUDA_NORM", "1")
    return importlib.import_module("flashinfer")


def compile_module(name: str) -> None:
    path, arguments, _ = _MODULES[name]
    pkgutil.resolve_name(f"{flashinfer().__name__}.{path}")(*arguments)


@contextlib.contextmanager
def compiling_ahead(groups: Collection[str], device: torch.device) -> Iterator[Callable[[], object]]:
    """Compile the modules side by side, since one takes up to minutes. Yield a function that awaits them.

    A peer that needs one sooner waits on FlashInfer's own lock. If a compile fails here, it fails again
    there and is reported.
    """
    wanted = [name for name, (_, _, served) in _MODULES.items() if {*served, "rollout"} & {*groups}]
    if device.type != "cuda" or not importlib.util.find_spec("flashinfer"):
        wanted = []
    elif torch.cuda.get_device_capability(device)[0] != 9:
        wanted = [name for name in wanted if not name.startswith(("fa3", "xqa"))]
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(processes.in_background(compile_module, name)) for name in wanted]
        yield lambda: [child.wait() for child in children]


def _add_rms_norm(call: Call) -> Run:
    fused, x, residual = flashinfer().fused_add_rmsnorm, call["x"].clone(), call["residual"].clone()

    def run() -> tuple[Tensor, Tensor]:
        fused(x, residual, call["weight"], call["eps"])
        return x, residual

    return run


def _gated_linear(call: Call) -> Run:
    activate = flashinfer().silu_and_mul
    return lambda: activate(torch.nn.functional.linear(call["x"], call["weight"]))


def _rope(call: Call) -> Run:
    q, k = call["q"], call["k"]
    rotate = flashinfer().apply_rope_with_cos_sin_cache
    return functools.partial(
        rotate, call["positions"], q.flatten(1), k.flatten(1), q.shape[2], call["cos_sin"]
    )


def _writer(call: Call) -> Writer:
    """In one request that owns every page in order, a token's position is its slot."""
    append, caches = flashinfer().append_paged_kv_cache, (call["k_cache"].clone(), call["v_cache"].clone())
    (pages, page_size), slots = caches[0].shape[:2], call["slots"].int()
    counting = torch.arange(pages + 1, dtype=torch.int32, device=slots.device)
    request = (counting[:-1], counting[:2] * pages, counting[1:2] * page_size)
    owners = torch.zeros_like(slots)

    def write(k: Tensor) -> tuple[Tensor, Tensor]:
        append(k, call["v"], owners, slots, caches, *request)
        return caches

    return write


def _rope_write_kv(call: Call) -> Run:
    """Its own fusion of these steps writes only FP8."""
    kernels, write, (q_weight, k_weight) = flashinfer(), _writer(call), call["norm_weights"]

    def run() -> tuple[Tensor, ...]:
        q, k = (
            kernels.rmsnorm(call["q"], q_weight, call["eps"]),
            kernels.rmsnorm(call["k"], k_weight, call["eps"]),
        )
        kernels.apply_rope_with_cos_sin_cache_inplace(call["positions"], q, k, q.shape[2], call["cos_sin"])
        return q, *write(k)

    return run


def _noise(call: Call) -> dict[str, Any]:
    """Without a seed and an offset it reads torch's generator, which a graph capture forbids."""
    return {"seed": int(call.draw.integers(0, 2**31, 1)), "offset": 0, "deterministic": False}


def _sample_from_logits(call: Call) -> Run:
    return functools.partial(flashinfer().sampling.sampling_from_logits, call["logits"], **_noise(call))


def _sample_from_probs(call: Call) -> Run:
    """These are the steps of `top_k_top_p_sampling_from_logits`, with a faster softmax than torch's."""
    sampling, logits, noise = flashinfer().sampling, call["logits"], _noise(call)
    top_k, top_p = call.arguments.get("top_k"), call.arguments.get("top_p")

    def run() -> Tensor:
        probs = sampling.softmax(sampling.top_k_mask_logits(logits, top_k) if top_k else logits)
        if top_p:
            return sampling.top_p_sampling_from_probs(probs, top_p, **noise)
        return sampling.sampling_from_probs(probs, **noise)

    return run


@functools.cache
def workspace(device: torch.device, owner: str = "wrappers") -> Tensor:
    """XQA keeps counters in its workspace, which must stay zero between calls, so it has one of its own."""
    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def _attention(call: Call) -> Run:
    q, k = call["q"], call["k"]
    wrapper = flashinfer().BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device))
    sizes = (q.shape[1], k.shape[1], q.shape[2])
    wrapper.plan(call["cu_seqlens_q"], call["cu_seqlens_k"], *sizes, causal=True, q_data_type=q.dtype)
    return functools.partial(wrapper.run, q, k, call["v"])


@functools.lru_cache(maxsize=1)
def _paged_plan(
    offsets: Tensor, lengths: Tensor, table: Tensor, sizes: tuple[int, ...], kernel: str, split_keys: int
) -> Any:
    """The copies of a call share one plan, as the layers of a model do."""
    page_size, device = sizes[-1], table.device
    counts = -(-lengths // page_size)
    indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    pages = table[torch.arange(table.shape[1], device=device) < counts[:, None]]
    layout = (indptr, pages, (lengths - 1) % page_size + 1, *sizes)
    if kernel != "prefill":
        wrapper = flashinfer().BatchDecodeWithPagedKVCacheWrapper(
            workspace(device), LAYOUT, use_tensor_cores=kernel == "tensor cores"
        )
        wrapper.plan(*layout, q_data_type=torch.bfloat16, fixed_split_size=split_keys // page_size or None)
    else:
        wrapper = flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace(device), LAYOUT)
        wrapper.plan(offsets, *layout, causal=True, q_data_type=torch.bfloat16)
    return wrapper


_RELAID = WeakIdKeyDictionary()


def _caches(call: Call) -> tuple[Tensor, ...]:
    """All its kernels share one copy in its layout, with no NaN in the unused slots."""
    caches = call["k_cache"], call["v_cache"]
    if caches[0] not in _RELAID:
        _RELAID[caches[0]] = tuple(cache.transpose(1, 2).contiguous().nan_to_num_() for cache in caches)
    return _RELAID[caches[0]]


def _paged_attention(call: Call, kernel: str = "prefill", split_keys: int = 0) -> Run:
    q, caches, (_, page_size, kv_heads, dim) = call["q"], _caches(call), call["k_cache"].shape
    requests = call["cu_seqlens_q"], call["kv_lengths"], call["page_table"]
    wrapper = _paged_plan(*requests, (q.shape[1], kv_heads, dim, page_size), kernel, split_keys)
    # Without `out`, its prefill would first fill the result with zeros.
    return lambda: wrapper.run(q, caches, out=torch.empty_like(q))


def _xqa(call: Call) -> Run:
    q, keys = call["q"], call["max_seqlen_k"]
    # It splits the keys by the table's width, so the table is cut to the longest request.
    table = call["page_table"][:, : -(-keys // call["k_cache"].shape[1])].contiguous()
    arguments = q, _caches(call), workspace(q.device, "xqa"), table, call["kv_lengths"].int(), keys
    decode = flashinfer().decode.xqa_batch_decode_with_kv_cache
    return functools.partial(decode, *arguments, bmm1_scale=q.shape[2] ** -0.5, kv_layout=LAYOUT)


def _decoders(call: Call) -> list[Peer]:
    found: list[Peer] = [
        functools.partial(_paged_attention, kernel=kind) for kind in ("tensor cores", "cuda cores")
    ]
    # Left to itself the planner splits no request of a large batch, and the longest then ends last, alone.
    if is_ragged(call):
        found.append(functools.partial(_paged_attention, kernel="tensor cores", split_keys=2048))
    if torch.cuda.get_device_capability(call.draw.device)[0] >= 9:
        found.append(_xqa)
    return found


_PEERS: dict[str, Peer] = {
    "add_rms_norm": _add_rms_norm,
    "attention": _attention,
    "gated_activation": lambda call: functools.partial(flashinfer().silu_and_mul, call["x"]),
    "gated_linear": _gated_linear,
    "paged_attention": _paged_attention,
    "rms_norm": lambda call: functools.partial(flashinfer().rmsnorm, call["x"], call["weight"], call["eps"]),
    "rope": _rope,
    "rope_write_kv": _rope_write_kv,
    "sample": _sample_from_probs,
    "write_kv": lambda call: functools.partial(_writer(call), call["k"]),
}


def ways(call: Call) -> list[Peer]:
    name = call.suite.name
    if name == "paged_attention" and call["max_seqlen_q"] == 1:
        return _decoders(call)
    found = [_PEERS[name]] if name in _PEERS else []
    if name == "sample" and "top_p" not in call.arguments:
        found.append(_sample_from_logits)
    return found
