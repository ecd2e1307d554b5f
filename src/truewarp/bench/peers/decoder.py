"""A Qwen3 decoder on cuBLAS and FlashInfer, which reads one of our models' weights.

It is spared all that an engine does besides computing. Its batch is fixed, every prompt has one length,
and each step reads its tokens from the last on the device, so the GPU never waits for the host.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from truewarp.bench.peers.from_flashinfer import LAYOUT, flashinfer, workspace
from truewarp.models.decoder import Decoder, Layer
from truewarp.rollout.pages import pages_for

# Attends from the queries to one layer's cache.
_Attend = Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]


class _Inputs:
    """FlashInfer's description of requests that bring `queries` tokens each, packed for a single copy."""

    def __init__(self, page_table: Tensor, page_size: int, queries: int, device: torch.device) -> None:
        self._page_table, self._page_size, self._queries = page_table.numpy(), page_size, queries
        requests = len(page_table)
        sizes = {
            "noise_offset": 2,
            "owners": requests * queries,
            "positions": requests * queries,
            "indptr": requests + 1,
            "last_page_len": requests,
            "indices": page_table.numel(),
        }
        self._on_host = torch.zeros(sum(sizes.values()), dtype=torch.int32, pin_memory=True)
        self._on_device = torch.empty_like(self._on_host, device=device)
        self.host, self.device = (
            dict(zip(sizes, packed.split(list(sizes.values())), strict=True))
            for packed in (self._on_host, self._on_device)
        )
        self._arrays = {name: field.numpy() for name, field in self.host.items()}
        self._counting = torch.arange(requests + 1).numpy()
        self._arrays["owners"][:] = self._counting[:-1].repeat(queries)

    def upload(self, length: int) -> None:
        """Describe the step after which each request has `length` tokens in the cache."""
        arrays, pages = self._arrays, self._page_table[:, : pages_for(length, self._page_size)]
        arrays["noise_offset"][0] = length
        arrays["positions"].reshape(-1, self._queries)[:] = range(length - self._queries, length)
        arrays["indptr"][:] = self._counting * pages.shape[1]
        arrays["last_page_len"][:] = (length - 1) % self._page_size + 1
        arrays["indices"][: pages.size] = pages.ravel()
        self._on_device.copy_(self._on_host, non_blocking=True)


class FlashInferDecoder:
    """Continues `batch` prompts to `length` tokens each, sampling at temperature 1."""

    def __init__(self, model: Decoder, batch: int, length: int, page_size: int, prefill_chunk: int) -> None:
        config, device = model.config, model.device
        self._model, self._length, self._page_size, self._chunk = model, length, page_size, prefill_chunk
        self._sizes = (config.heads, config.kv_heads, config.head_dim, page_size)
        self._page_table = torch.arange(batch * pages_for(length, page_size)).view(batch, -1)
        shape = (config.layers, 2, self._page_table.numel(), config.kv_heads, page_size, config.head_dim)
        self._caches = [(k, v) for k, v in torch.zeros(shape, dtype=model.dtype, device=device)]
        self._seed = torch.zeros(1, dtype=torch.int64, device=device)
        # The latest tokens and their log-probs share a buffer, so that one copy takes both to the host.
        self._latest = torch.zeros(2, batch, dtype=torch.int64, device=device)
        self._history = torch.zeros(length, 2, batch, dtype=torch.int64, pin_memory=True)
        # A plan leaves from pinned memory, which the next plan may overwrite only once it has gone.
        self._uploaded = torch.cuda.Event()

        self._prefiller = flashinfer().BatchPrefillWithPagedKVCacheWrapper(workspace(device), LAYOUT)
        self._inputs = _Inputs(self._page_table, page_size, 1, device)
        # The planner splits keys only while the pieces fit in two blocks an SM. A batch too large for that
        # needs just one plan for all lengths, and is spared the merge that the graph mode always launches.
        self._splits = (
            batch * config.kv_heads <= torch.cuda.get_device_properties(device).multi_processor_count
        )
        self._decoder = flashinfer().BatchDecodeWithPagedKVCacheWrapper(
            workspace(device),
            LAYOUT,
            use_cuda_graph=self._splits,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=self._inputs.device["indptr"],
            paged_kv_indices_buffer=self._inputs.device["indices"],
            paged_kv_last_page_len_buffer=self._inputs.device["last_page_len"],
        )
        self._graph = self._capture()

    @torch.no_grad()
    def generate(self, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new tokens of `prompts` [batch, tokens] and their log-probs, on the host."""
        batch, given = prompts.shape
        prompts, together = prompts.to(self._model.device), max(1, self._chunk // given)
        for first in range(0, batch, together):
            self.prefill(prompts[first : first + together], first)
        self._history[given].copy_(self._latest, non_blocking=True)
        for length in range(given + 1, self._length):
            self._prepare_decode(length)
            self._graph.replay()
            self._history[length].copy_(self._latest, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        tokens, logprobs = self._history[given:].unbind(1)
        return tokens.T, logprobs.view(torch.float32)[:, :batch].T

    @torch.no_grad()
    def prefill(self, prompts: Tensor, first: int) -> None:
        """Cache the prompts of the requests from `first` on, and sample their first tokens."""
        requests, given = prompts.shape
        rows = slice(first, first + requests)
        inputs = _Inputs(self._page_table[rows], self._page_size, given, self._model.device)
        self._uploaded.synchronize()
        inputs.upload(given)
        offsets = torch.arange(requests + 1, dtype=torch.int32) * given
        pages = inputs.host["indptr"], inputs.device["indices"], inputs.host["last_page_len"]
        self._prefiller.plan(offsets, *pages, *self._sizes, causal=True, q_data_type=self._model.dtype)
        self._uploaded.record()

        def attend(q: Tensor, cache: tuple[Tensor, Tensor]) -> Tensor:
            # Without `out`, FlashInfer would first fill its result with zeros.
            return self._prefiller.run(q, cache, out=q.new_empty(q.shape))

        hidden = self._forward(prompts.flatten(), inputs, attend, given)
        self._sample(hidden, inputs, rows)

    def _prepare_decode(self, length: int) -> None:
        inputs = self._inputs
        self._uploaded.synchronize()
        inputs.upload(length)
        if self._splits:
            pages = inputs.host["indptr"], inputs.device["indices"], inputs.host["last_page_len"]
            flashinfer().fast_decode_plan(self._decoder, *pages, *self._sizes, q_data_type=self._model.dtype)
        self._uploaded.record()

    @torch.no_grad()
    def _capture(self) -> torch.cuda.CUDAGraph:
        def step() -> None:
            hidden = self._forward(self._latest[0], self._inputs, self._decoder.run)
            self._sample(hidden, self._inputs, slice(0, len(hidden)))

        self._inputs.upload(1)
        pages = (self._inputs.device[name] for name in ("indptr", "indices", "last_page_len"))
        self._decoder.plan(
            *pages, *self._sizes, q_data_type=self._model.dtype, disable_split_kv=not self._splits
        )
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph

    def _forward(self, tokens: Tensor, inputs: _Inputs, attend: _Attend, each: int = 1) -> Tensor:
        """Return the hidden state of each request's last token, out of `each`.

        FlashInfer's norms, activation, attention and softmax overlap their launches by default.
        """
        model, config, kernels = self._model, self._model.config, flashinfer()
        eps, cos_sin, fields = config.norm_eps, model.rope_bits.view(torch.float32), inputs.device
        owners, positions = fields["owners"], fields["positions"]
        pages = fields["indices"], fields["indptr"], fields["last_page_len"]

        layers = cast(Sequence[Layer], model.layers)
        norms = [*(layer.attention_norm for layer in layers), model.norm]
        residual = functional.embedding(tokens, model.embedding)
        x = kernels.rmsnorm(residual, norms[0], eps)
        for layer, cache, next_norm in zip(layers, self._caches, norms[1:], strict=True):
            heads = functional.linear(x, layer.qkv).unflatten(1, (-1, config.head_dim))
            q, k, v = heads.split((config.heads, config.kv_heads, config.kv_heads), dim=1)
            kernels.rmsnorm(q, layer.q_norm, eps, out=q)
            kernels.rmsnorm(k, layer.k_norm, eps, out=k)
            kernels.apply_rope_with_cos_sin_cache_inplace(positions, q, k, config.head_dim, cos_sin)
            kernels.append_paged_kv_cache(k, v, owners, positions, cache, *pages, LAYOUT)
            x = attend(q, cache).flatten(1)
            if each > 1 and layer is layers[-1]:
                x, residual = x[each - 1 :: each].contiguous(), residual[each - 1 :: each].contiguous()
            x = functional.linear(x, layer.output)
            kernels.fused_add_rmsnorm(x, residual, layer.mlp_norm, eps)
            x = functional.linear(kernels.silu_and_mul(functional.linear(x, layer.gate_up)), layer.down)
            kernels.fused_add_rmsnorm(x, residual, next_norm, eps)
        return x

    def _sample(self, hidden: Tensor, inputs: _Inputs, rows: slice) -> None:
        """One softmax of the fp32 logits serves both the draw and its log-prob."""
        model, sampling = self._model, flashinfer().sampling
        head = model.embedding if model.head is None else model.head
        probs = sampling.softmax(torch.mm(hidden, head.T, out_dtype=torch.float32))
        noise = {"seed": self._seed, "offset": inputs.device["noise_offset"].view(torch.int64)}
        tokens, logprobs = self._latest[0, rows], self._latest[1].view(torch.float32)[rows]
        tokens.copy_(sampling.sampling_from_probs(probs, deterministic=False, **noise))
        torch.log(probs.gather(1, tokens[:, None])[:, 0], out=logprobs)
