"""Chunks in, logits out."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.engine.batching.blocks import BLOCK_SIZE
from serve_app.engine.batching.sequence import Chunk
from serve_app.engine.kernels.batch import Batch, Segment, segments_of
from serve_app.engine.kernels.cache import AttentionSpec, PagedCache
from serve_app.engine.kernels.plain import Kernels
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.model.adapter_cache import AdapterCache
from serve_app.engine.model.graphs import DecodeGraphs
from serve_app.engine.model.llama import LlamaDecoder, is_llama_family
from serve_app.engine.model.modules import AdaptableModules
from serve_app.engine.model.transformers_decoder import TransformersDecoder
from serve_app.engine.model.vocabulary import Embedding


class Decoder(Protocol):
    attention_specs: list[AttentionSpec]

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Run every layer, and write the tokens' keys and values to `cache`."""

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor: ...


class Model:
    """The base's weights, ready for one set of kernels. Several runners can share it."""

    @torch.inference_mode()
    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        self.kernels = kernels
        self.modules = AdaptableModules(base, kernels)
        self.embedding = Embedding(self.modules)
        decoder = LlamaDecoder if is_llama_family(base) else TransformersDecoder
        self.decoder: Decoder = decoder(self.modules)

    @property
    def kv_bytes_per_token(self) -> int:
        values = sum(2 * spec.kv_heads * spec.head_size for spec in self.decoder.attention_specs)
        return values * self.kernels.model_dtype.itemsize


class Runner:
    """A model with a KV cache and adapters of its own. It is used by one thread."""

    @torch.inference_mode()
    def __init__(
        self, model: Model, blocks: int, max_adapters: int, adapter_bytes: int, graphs: bool = True
    ) -> None:
        self.model = model
        kernels, decoder = model.kernels, model.decoder
        self.cache = PagedCache(
            decoder.attention_specs, blocks, kernels.model_dtype, kernels.device
        )
        self.adapters = AdapterCache(model.modules.to_device, max_adapters, adapter_bytes)
        self.graphs = None
        if graphs and kernels.make_recorder:
            self.graphs = DecodeGraphs(self._hidden_states, kernels, self.cache.spare_block)

    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The logits of each chunk's outputs, in order. Running the same chunks again is harmless.

        The result is [outputs, largest vocabulary], with -inf past a row's own vocabulary.
        """
        kernels = self.model.kernels
        adapters = self.adapters.fetch([chunk.adapter for chunk in chunks])
        order = []
        for index, (chunk, adapter) in enumerate(zip(chunks, adapters, strict=True)):
            if adapter.prefix is not None and chunk.start < len(adapter.prefix):
                self._write_prefix(chunk, adapter.prefix)
            else:
                order.append(index)
        if not order:
            return torch.empty(0, 0)
        # Single tokens come first, and each adapter's chunks lie together.
        order.sort(key=lambda i: (len(chunks[i].tokens) > 1, chunks[i].adapter.digest))
        ordered = [chunks[i] for i in order], [adapters[i] for i in order]
        batch = Batch(*ordered, kernels.tile_tokens, kernels.device)

        ends = {index: span.stop for index, span in zip(order, batch.spans, strict=True)}
        wanted = [ends[i] - back for i, c in enumerate(chunks) for back in range(c.outputs, 0, -1)]
        # Made before the pass, because a copy to a GPU waits for the work that is queued there.
        selection = torch.tensor(wanted, dtype=torch.long, device=kernels.device)
        embeddings = self.model.embedding(batch)
        hidden = self.graphs.replay(embeddings, batch) if self.graphs else None
        if hidden is None:
            hidden = self._hidden_states(embeddings, batch)
        if not wanted:
            return torch.empty(0, 0)
        return self._logits(hidden[selection], adapters, [chunk.outputs for chunk in chunks])

    def _hidden_states(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.model.decoder.hidden_states(embeddings, batch, self.cache)

    def _logits(self, hidden: Tensor, adapters: list[DeviceAdapter], counts: list[int]) -> Tensor:
        segments = segments_of(adapters, counts)
        logits = self.model.decoder.logits(hidden, segments).float()
        for segment in segments:
            if segment.adapter.vocabulary_size < logits.shape[1]:
                logits[segment.tokens, segment.adapter.vocabulary_size :] = -torch.inf
        return logits

    def _write_prefix(self, chunk: Chunk, prefix: Tensor) -> None:
        """Prefix tuning trains keys and values themselves, so its tokens need no forward pass."""
        positions = torch.arange(chunk.start, chunk.end, device=prefix.device)
        blocks = positions.new_tensor(chunk.blocks)[positions // BLOCK_SIZE]
        for layer, own in zip(self.cache.layers, prefix[positions].unbind(1), strict=True):
            keys, values = own.unflatten(-1, (layer.spec.kv_heads, layer.spec.head_size)).unbind(1)
            layer.write(blocks, positions % BLOCK_SIZE, keys, values)
