"""What a user of torch would write."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from truewarp.bench.timing import Run
from truewarp.ops.verification.suite import Call

Peer = Callable[[Call], Run]
# Stores these keys and a call's values in copies of its caches, and returns the copies.
Writer = Callable[[Tensor], tuple[Tensor, Tensor]]


def _rms_norm(call: Call) -> Run:
    return functools.partial(
        functional.rms_norm, call["x"], call["weight"].shape, call["weight"], call["eps"]
    )


def _add_rms_norm(call: Call) -> Run:
    x, residual, weight, eps = call["x"], call["residual"], call["weight"], call["eps"]

    def run() -> tuple[Tensor, Tensor]:
        total = x + residual
        return functional.rms_norm(total, weight.shape, weight, eps), total

    return run


def _gated_activation(call: Call) -> Run:
    gate, up = call["x"].chunk(2, -1)
    return lambda: functional.silu(gate).mul_(up)


def _gated_linear(call: Call) -> Run:
    def run() -> Tensor:
        gate, up = functional.linear(call["x"], call["weight"]).chunk(2, -1)
        return functional.silu(gate).mul_(up)

    return run


def _linear_in_fp32(call: Call) -> Run:
    """A CPU without bf16 instructions multiplies several times faster in fp32."""
    return functools.partial(functional.linear, call["x"].float(), call["weight"].float())


def _rotation(call: Call) -> Callable[[Tensor], Tensor]:
    """A model looks its rows of the table up once for all layers, so that is not timed."""
    cos, sin = call["cos_sin"][call["positions"]].to(call["q"].dtype)[:, None].chunk(2, -1)
    cos, sin, half = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), cos.shape[-1]
    return lambda x: torch.addcmul(x * cos, x.roll(half, -1), sin)


def _writer(call: Call) -> Writer:
    caches = call["k_cache"].clone(), call["v_cache"].clone()
    k_rows, v_rows = (cache.flatten(0, 1) for cache in caches)

    def write(k: Tensor) -> tuple[Tensor, Tensor]:
        k_rows.index_copy_(0, call["slots"], k)
        v_rows.index_copy_(0, call["slots"], call["v"])
        return caches

    return write


def _rope(call: Call) -> Run:
    rotate = _rotation(call)
    return lambda: (rotate(call["q"]), rotate(call["k"]))


def _rope_write_kv(call: Call) -> Run:
    rotate, write, (q_weight, k_weight) = _rotation(call), _writer(call), call["norm_weights"]

    def prepare(x: Tensor, weight: Tensor) -> Tensor:
        return rotate(functional.rms_norm(x, weight.shape, weight, call["eps"]))

    return lambda: (prepare(call["q"], q_weight), *write(prepare(call["k"], k_weight)))


def attention(call: Call, backend: SDPBackend) -> Run:
    """torch has no paged attention, so it is handed contiguous keys. All requests have one length."""
    requests, keys = len(call["cu_seqlens_q"]) - 1, call["max_seqlen_k"]
    if "page_table" in call.arguments:
        pages = call["page_table"][:, : -(-keys // call["k_cache"].shape[1])]
        k, v = (call[name][pages].flatten(1, 2)[:, :keys] for name in ("k_cache", "v_cache"))
    else:
        k, v = (call[name].unflatten(0, (requests, keys)) for name in ("k", "v"))
    q, k, v = (x.transpose(1, 2) for x in (call["q"].unflatten(0, (requests, -1)), k, v))

    def run() -> Tensor:
        with sdpa_kernel(backend):
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out.transpose(1, 2)

    return run


def _ragged_decode(call: Call) -> Run:
    """Requests of different lengths need FlashAttention's packed form, which SDPA does not expose."""
    q, lengths, table = call["q"], call["kv_lengths"], call["page_table"]
    owners, offsets = torch.repeat_interleave(lengths), functional.pad(lengths.cumsum(0), (1, 0)).int()
    positions, page_size = (
        torch.arange(len(owners), device=q.device) - offsets[owners],
        call["k_cache"].shape[1],
    )
    slots = table[owners, positions // page_size], positions % page_size
    packed = q, call["k_cache"][slots], call["v_cache"][slots], call["cu_seqlens_q"], offsets
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
    return lambda: torch.ops.aten._flash_attention_forward(*packed, 1, call["max_seqlen_k"], **options)[0]


def is_ragged(call: Call) -> bool:
    return "kv_lengths" in call.arguments and int(call["kv_lengths"].min()) < call["max_seqlen_k"]


def _sample(call: Call) -> Run:
    logits, top_k, top_p = call["logits"], call.arguments.get("top_k"), call.arguments.get("top_p")

    def draw(probs: Tensor) -> Tensor:
        return probs.div_(torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)

    def filtered() -> Tensor:
        ranked, ids = logits.topk(top_k) if top_k else logits.sort(descending=True)
        probs = ranked.softmax(-1)
        return ids.gather(1, draw(probs * (probs.cumsum(-1) - probs < top_p)))

    return filtered if top_p else lambda: draw(logits.softmax(-1))


def _logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.float32).gather(1, tokens[:, None])


def _linear_logprobs(call: Call) -> Run:
    """The logits are fp32, as ours are. Only on a GPU can torch give those from 16-bit operands."""
    hidden, weight, tokens = call["hidden"], call["weight"].T, call["tokens"]
    if hidden.is_cuda:
        return lambda: _logprobs(torch.mm(hidden, weight, out_dtype=torch.float32), tokens)
    hidden, weight = hidden.float(), weight.float()
    return lambda: _logprobs(hidden @ weight, tokens)


@functools.cache
def _compiled_logprobs() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_logprobs, dynamic=False)


_EAGER: dict[str, Peer] = {
    "add_rms_norm": _add_rms_norm,
    "embedding": lambda call: functools.partial(functional.embedding, call["tokens"], call["weight"]),
    "gated_activation": _gated_activation,
    "gated_linear": _gated_linear,
    "gelu": lambda call: functools.partial(functional.gelu, call["x"]),
    "linear": lambda call: functools.partial(functional.linear, call["x"], call["weight"]),
    "linear_logprobs": _linear_logprobs,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "rope_write_kv": _rope_write_kv,
    "sample": _sample,
    "token_logprobs": lambda call: functools.partial(_logprobs, call["logits"], call["tokens"]),
    "write_kv": lambda call: functools.partial(_writer(call), call["k"]),
}


def peers(call: Call) -> dict[str, Peer]:
    operator, on_gpu = call.suite.name, call.draw.device.type == "cuda"
    if is_ragged(call):
        return {"torch flash": _ragged_decode}
    if operator in ("attention", "paged_attention"):
        backends = {"torch SDPA": SDPBackend.FLASH_ATTENTION}
        if on_gpu:
            backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch flash": SDPBackend.FLASH_ATTENTION}
        return {name: functools.partial(attention, backend=backend) for name, backend in backends.items()}
    found = {"cuBLAS" if on_gpu and operator == "linear" else "torch": _EAGER[operator]}
    if operator == "linear" and not on_gpu:
        found["torch in fp32"] = _linear_in_fp32
    if on_gpu and operator == "token_logprobs":
        found["torch.compile"] = lambda call: functools.partial(
            _compiled_logprobs(), call["logits"], call["tokens"]
        )
    return found
