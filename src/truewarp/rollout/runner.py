"""Runs a schedule on the device: the forward over the paged cache, then sampling and log-probs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from truewarp import ops
from truewarp.errors import InputError
from truewarp.models.decoder import Decoder, Layer
from truewarp.ops.kv_cache.formats import Cache
from truewarp.rollout.batch import Batch, PageTable, Shape
from truewarp.rollout.draws import Draws, Step
from truewarp.rollout.graphs import Graphs, graph_shapes, padded
from truewarp.rollout.pages import allocate_cache, pages_for
from truewarp.rollout.scheduler import Schedule


class Runner:
    """Owns the KV cache, the steps' buffers and the graphs. The weights are the model's own."""

    cache: Tensor
    _layer_caches: list[tuple[Cache, Cache]]

    def __init__(
        self,
        model: Decoder,
        *,
        kv_dtype: str | None,
        pages: int,
        page_size: int,
        max_batch: int,
        prefill_chunk: int,
        graphs: bool,
    ) -> None:
        self._model, self._max_batch = model, max_batch
        self._device = device = model.device
        self._dtype, self._kv_dtype = model.dtype, kv_dtype
        table_pages = min(pages, pages_for(model.config.context_length, page_size))
        max_tokens = min(prefill_chunk + max_batch, min(pages, max_batch * table_pages) * page_size)
        self._graph_shapes = [shapes for shapes in graph_shapes(max_tokens, max_batch) if shapes]
        max_tokens = max(max_tokens, *(shapes[0].tokens for shapes in self._graph_shapes))
        self._pages, self._page_size = pages, page_size
        with self._scope():
            self._allocate_cache()
            page_table = PageTable(max_batch, table_pages, pages, device)
            self._batch = Batch(max_tokens, max_batch, page_size, page_table)
            self.draws = Draws(model.config.vocab_size, max_batch, device)
        self.graphs = Graphs(model, device) if graphs and device.type == "cuda" else None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Steps are launched in this context, and the model must not change in it. None outlasts it."""
        with self._scope(), self._model.frozen():
            try:
                if not self._layer_caches:
                    self._allocate_cache()
                if self.graphs and self.graphs.drop_if_stale():
                    # Smaller graphs then reuse this memory. Growing ones would each add their own.
                    self._run_on_padding(shapes[0] for shapes in self._graph_shapes)
                yield
            except BaseException:
                if self._device.type == "cuda":
                    torch.cuda.current_stream().synchronize()
                raise

    def launch(self, schedule: Schedule) -> Step:
        """Queue a step that caches the scheduled tokens and draws each row's next one.

        The step before it may still be in flight, but no earlier one.
        """
        shape = Shape(sum(schedule.values()), len(schedule), max(schedule.values()))
        if self.graphs and (graph_shape := padded(shape, self._max_batch)):
            samples = self._batch.upload(schedule, graph_shape)
            self.graphs.run(graph_shape, self._compute)
        else:
            samples = self._batch.upload(schedule, shape)
            longest = max(sample.cached + count for sample, count in schedule.items())
            self._compute(shape._replace(max_seqlen_k=longest))
        return self.draws.download(samples)

    def capture_graphs(self) -> None:
        with self.running():
            self._run_on_padding(shape for shapes in self._graph_shapes for shape in shapes)

    def release_memory(self) -> None:
        """Free the cache, and the graphs that hold its address. `running` makes both again."""
        if self.graphs:
            self.graphs.drop()
        self._layer_caches, self.cache = [], self.cache.new_empty(0)
        self._model.release()
        if self._device.type == "cuda":
            # Until then, torch lends a dead graph's memory to nothing else.
            torch.cuda.empty_cache()

    def _allocate_cache(self) -> None:
        self.cache, self._layer_caches = allocate_cache(
            self._model, self._pages, self._page_size, self._kv_dtype
        )

    def _run_on_padding(self, shapes: Iterable[Shape]) -> None:
        if self.graphs:
            for shape in shapes:
                self._batch.upload({}, shape)
                self.graphs.run(shape, self._compute)
                self.draws.download([]).wait()

    def _compute(self, shape: Shape) -> None:
        model, inputs = self._model, self._batch.inputs(shape)
        cos_sin, eps = model.cos_sin, model.config.norm_eps

        def attend(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            caches = self._layer_caches[layer.index]
            q = ops.rope_write_kv(
                q,
                k,
                v,
                inputs["positions"],
                cos_sin,
                *caches,
                inputs["slots"],
                norm_weights=layer.qk_norms,
                eps=eps,
            )
            return ops.paged_attention(
                q,
                *caches,
                inputs["cu_seqlens"],
                inputs["kv_lengths"],
                inputs["page_table"],
                window=layer.window,
                max_seqlen_q=shape.max_seqlen_q,
                max_seqlen_k=shape.max_seqlen_k,
            )

        wanted = inputs["last_tokens"] if shape.max_seqlen_q > 1 else None
        logits = model.logits(model(self.draws.resolve(inputs["ids"]), attend, wanted=wanted))
        tokens, logprobs = self.draws.tokens[: shape.rows], self.draws.logprobs[: shape.rows]
        # Noise is keyed by the new token's position, which is the number of tokens before it.
        ops.sample(
            logits,
            inputs["seeds"],
            inputs["kv_lengths"],
            temperature=inputs["temperature"],
            top_k=inputs["top_k"],
            top_p=inputs["top_p"],
            min_p=inputs["min_p"],
            out=tokens,
        )
        ops.token_logprobs(logits, tokens, temperature=inputs["temperature"], out=logprobs)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        model = self._model
        if (model.device, model.dtype) != (self._device, self._dtype):
            raise InputError(
                f"this engine was made for {self._dtype} on {self._device}, and the model is now "
                f"{model.dtype} on {model.device}; move it back or make a new Engine"
            )
        # Buffers made in a caller's inference mode could not be written once the caller had left it.
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with torch.inference_mode(False), torch.no_grad(), on_device:
            yield
