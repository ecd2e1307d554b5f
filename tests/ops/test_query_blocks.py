"""The attentions' references, and the gradients that come from them, hold one block's scores at a time."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from truewarp import ops
from truewarp.ops import query_blocks
from truewarp.ops.dispatch import use_reference
from truewarp.ops.latent import reference as latent_reference

TOKENS, HEADS, BLOCK = 96, 2, 20
CALLS = ("ranges", "tree", "sparse", "latent")


def _call(name, device):
    """Return a function of no arguments, and the tensors that it has gradients for."""
    generator = torch.Generator().manual_seed(0)
    dim, dtype = (576, torch.bfloat16) if name == "latent" else (8, torch.float32)
    q, k, v, sinks = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in ((TOKENS, HEADS, dim), (TOKENS, 1, 1, dim), (TOKENS, 1, 1, dim), (HEADS,))
    )
    nodes = torch.arange(TOKENS, device=device)
    # The first queries see no key.
    pages = nodes.new_tensor([0, TOKENS]), nodes.new_tensor([TOKENS - 3]), nodes[None]
    if name == "latent":
        return lambda: ops.latent_attention(q, k[:, 0], *pages, scale=0.04, return_lse=True), (q, k)
    if name == "sparse":
        chosen = torch.stack([nodes // 2, nodes - 4, nodes + 1], 1)
        return lambda: ops.sparse_attention(q, k, v, *pages, chosen, return_lse=True), (q, k, v)
    masks = {"parents": nodes - 2} if name == "tree" else {"key_ranges": torch.stack([nodes // 2, nodes], 1)}
    options = {"window": 9, "soft_cap": 2.0, "sinks": sinks, "return_lse": True, **masks}
    return lambda: ops.paged_attention(q, k, v, *pages, **options), (q, k, v, sinks)


def _results(call, inputs):
    out, lse = call()
    return out, lse, *torch.autograd.grad((out, lse), inputs, (out.detach(), torch.ones_like(lse)))


def _use_blocks(monkeypatch, queries):
    monkeypatch.setattr(query_blocks, "SCORES_AT_ONCE", queries * HEADS * TOKENS)
    monkeypatch.setattr(latent_reference, "_QUERIES_AT_ONCE", queries)


@pytest.mark.parametrize("name", CALLS)
def test_blocks_change_neither_results_nor_gradients(name, device, monkeypatch):
    call, inputs = _call(name, device)
    found = []
    for queries in (TOKENS, BLOCK):
        _use_blocks(monkeypatch, queries)
        with use_reference():
            found.append(_results(call, inputs))
    tolerance = 2**-5 if name == "latent" else 1e-5
    torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


class _Softmaxes(TorchDispatchMode):
    """Records each softmax's number of rows, and None for each softmax's derivative."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._softmax.default:
            self.rows.append(arguments[0][..., 0].numel())
        elif function is torch.ops.aten._softmax_backward_data.default:
            self.rows.append(None)
        return function(*arguments, **options or {})


@pytest.mark.parametrize("name", CALLS)
def test_a_block_is_small_and_is_computed_again_for_its_gradients(name, monkeypatch):
    _use_blocks(monkeypatch, BLOCK)
    call, inputs = _call(name, "cpu")
    out, _ = call()
    # A mode would send the backward through an opaque operator, whose inside it cannot watch.
    monkeypatch.setattr("truewarp.ops.dispatch.is_traced", lambda: False)
    with _Softmaxes() as seen:
        torch.autograd.grad(out.sum(), inputs[0])
    blocks = seen.rows.count(None)
    assert blocks == 5
    assert seen.rows[-2 * blocks + 1 :: 2] == [None] * blocks
    assert max(filter(None, seen.rows)) <= BLOCK * HEADS


def test_blocks_serve_a_compiled_backward(monkeypatch):
    _use_blocks(monkeypatch, BLOCK)
    call, inputs = _call("ranges", "cpu")
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(_results(compiled, inputs), _results(call, inputs), rtol=0, atol=0)
