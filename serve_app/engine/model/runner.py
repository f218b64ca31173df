"""Chunks in, hidden states out."""

from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.adapters.adapter import LoweredAdapter, base_adapter
from serve_app.base.encoders import is_encoder, token_embedding
from serve_app.base.quantized.bitsandbytes import rounds_its_inputs
from serve_app.base.split.parameter import ranks_of
from serve_app.base.towers import placeholders_read_as_padding
from serve_app.engine.cache.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache.storage import Cache, CacheSizes
from serve_app.engine.cache.tables import BlockTables, upload
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.decoders.choice import cache_specs, make_decoder
from serve_app.engine.decoders.transformers import TransformersDecoder
from serve_app.engine.encoder.model import Encoder
from serve_app.engine.kernels.contract import Draw, Kernels
from serve_app.engine.model.adapter_cache import AdapterCache
from serve_app.engine.model.batch import Batch, segments_of
from serve_app.engine.model.ends import Embedding
from serve_app.engine.model.graphs import StepGraphs
from serve_app.engine.model.modules import AdaptableModules
from serve_app.ranks.group import on_every_rank

Adapters = Mapping[str, LoweredAdapter]
"""By the digests that chunks name."""

_FOUR_BIT_GPU_TOKENS = 4  # for more, bitsandbytes unpacks whole weights at every step


class BatchedModel:
    """The base's weights, ready for one set of kernels. Several runners can share it."""

    @torch.inference_mode()
    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        self.kernels = kernels
        self.ranks = ranks_of(base)
        self.cache_specs = cache_specs(base).of_one_rank(self.ranks.size)
        self.swapped_tokens = placeholders_read_as_padding(base)
        self.modules = AdaptableModules(base, kernels)
        self.has_decoder = not is_encoder(base.config)
        has_encoder = base.config.is_encoder_decoder or not self.has_decoder
        self.encoder = Encoder(self.modules) if has_encoder else None
        if self.has_decoder:
            own = token_embedding(self.modules.model)
            self.embedding = Embedding(self.modules, own, takes_prompts=not has_encoder)
            self.decoder = make_decoder(self.modules, self.cache_specs)
        self.modules.drop_packed_weights()
        self.free_tokens = _free_tokens(base, kernels)


def _free_tokens(base: PreTrainedModel, kernels: Kernels) -> int:
    if rounds_its_inputs(base):  # a draft's outliers would change the rounding
        return 0
    if getattr(base, "is_loaded_in_4bit", False) and kernels.device.type == "cuda":
        return _FOUR_BIT_GPU_TOKENS
    return kernels.free_tokens


@dataclass(frozen=True, kw_only=True)
class RunnerLimits:
    cache: CacheSizes
    slots: int
    context_length: int
    adapters: int
    source_length: int = 0
    adapter_bytes: int = 2**62


class Runner:
    """A model with a cache and adapters of its own. It is used by one thread."""

    @torch.inference_mode()
    def __init__(self, model: BatchedModel, limits: RunnerLimits) -> None:
        self.model = model
        self.ranks = model.ranks
        kernels = model.kernels
        self.cache = Cache(model.cache_specs, limits.cache, kernels.model_dtype, kernels.device)
        self.adapters = AdapterCache(model.modules, limits.adapters, limits.adapter_bytes)
        longest = max(limits.context_length, limits.source_length)
        width = min(limits.cache.blocks, blocks_for(longest))
        has_sources = model.cache_specs.has_cross_attention
        self._tables = BlockTables(
            limits.slots, width, limits.cache.pools, kernels.device, has_sources
        )
        self.base = base_adapter(model.modules.model)
        self._padding = Chunk(
            adapter=self.base.digest,
            tokens=[0],
            start=0,
            slot=self._tables.spare_slot,
            blocks=[limits.cache.blocks],
            window_blocks=[limits.cache.window_blocks],
            source_blocks=[limits.cache.blocks] * has_sources,
            source_length=1,
            outputs=1,
        )
        self.graphs = StepGraphs(kernels, self._tables, self._padding)
        self._late_tokens = torch.empty(0)

    @on_every_rank
    def take_late_tokens(self, tokens: Tensor) -> None:
        """Those that the last step chose, which the next one's chunks may refer to."""
        self._late_tokens = tokens

    @on_every_rank
    def forget(self, digest: str) -> None:
        """Any thread may call it."""
        self.adapters.forget(digest)

    @on_every_rank
    def drop_adapters_but(self, digests: Collection[str]) -> None:
        self.adapters.drop_all_but(digests)

    @on_every_rank
    @torch.inference_mode()
    def warm_up(self, rows: int, prompt_tokens: int) -> None:
        """Record the graphs and compile the kernels, so that no request has to wait for either."""
        if not self.model.has_decoder:
            return
        kernels = self.model.kernels
        [base] = self.adapters.fetch([self.base])
        self.graphs.record(rows, prompt_tokens, base, self.model.embedding, self._hidden_states)
        for tokens in ([0], [0, 0]):  # decoding and prompts have kernels of their own
            batch = Batch(
                [replace(self._padding, tokens=tokens)], [base], self._tables, kernels.tile_sizes
            )
            batch.largest_rank = 1
            batch.scales_inputs = True
            hidden = self._hidden_states(self.model.embedding(batch), batch)
        logits = self.logits(hidden[:1], [self._padding], {self.base.digest: self.base})
        kernels.sample(logits, [Draw(base.vocabulary_size, 1)])

    @on_every_rank
    @torch.inference_mode()
    def copy_blocks(self, copies: Sequence[Mapping[int, int]]) -> None:
        """For each block table, the blocks to fill, with their originals."""
        for table, originals in enumerate(copies):
            if originals:
                both = array("q", [*originals.values(), *originals])
                self.cache.copy_blocks(table, *upload(both, self.model.kernels.device).view(2, -1))

    @torch.inference_mode()
    def encode(self, chunks: Sequence[Chunk], named: Adapters) -> Tensor:
        """As `run`, for the encoder. It also gives cross-attention its keys and values."""
        encoder = cast(Encoder, self.model.encoder)
        order = sorted(range(len(chunks)), key=lambda index: chunks[index].adapter)
        ordered = [chunks[index] for index in order]
        batch = encoder.lay_out(ordered, self.adapters.fetch([named[c.adapter] for c in ordered]))
        hidden = encoder.hidden_states(batch)
        if self.model.has_decoder:
            self._with_an_encoder.cross_attention.write(hidden, batch, self.cache)
        return _outputs_of(chunks, order, hidden)

    @torch.inference_mode()
    def align(self, chunk: Chunk, named: Adapters) -> Tensor:
        """For each output, the weights of cross-attention: [heads, the encoder's tokens]."""
        self._tables.update([chunk])
        adapters = self.adapters.fetch([named[chunk.adapter]])
        batch = Batch([chunk], adapters, self._tables, self.model.kernels.tile_sizes)
        weights = self._with_an_encoder.alignments(self.model.embedding(batch), batch, self.cache)
        return weights[len(weights) - chunk.outputs :]

    @on_every_rank
    @torch.inference_mode()
    def run(self, chunks: Sequence[Chunk], named: Adapters, replay: bool = True) -> Tensor:
        """The hidden states of each chunk's outputs, in order. Running it again is harmless."""
        kernels = self.model.kernels
        adapters = self.adapters.fetch([named[chunk.adapter] for chunk in chunks])
        self._tables.update(chunks)
        order = []
        for index, (chunk, adapter) in enumerate(zip(chunks, adapters, strict=True)):
            if adapter.prefix is not None and chunk.start < len(adapter.prefix):
                self._write_prefix(chunk, adapter.prefix)
            else:
                order.append(index)
        if not order:
            return torch.empty(0, 0)
        # Single tokens come first, then prompts. Within each, an adapter's chunks lie together.
        order.sort(key=lambda i: (len(chunks[i].tokens) > 1, chunks[i].adapter))
        ordered = [self._as_the_model_reads_it(chunks[i]) for i in order]
        adapters = [adapters[i] for i in order]
        graph = self.graphs.find(ordered, adapters) if replay else None
        if graph:
            batch = self.graphs.lay_out(ordered, adapters, graph.shape)
        else:
            batch = Batch(ordered, adapters, self._tables, kernels.tile_sizes)
        ends = list(accumulate(len(chunk.tokens) for chunk in ordered))
        self._fill_in_late_tokens(batch, ordered, ends)
        embeddings = self.model.embedding(batch)
        hidden = (
            graph.replay(embeddings, batch) if graph else self._hidden_states(embeddings, batch)
        )

        return _outputs_of(chunks, order, hidden)

    @torch.inference_mode()
    def logits(self, hidden: Tensor, chunks: Sequence[Chunk], named: Adapters) -> Tensor:
        """For the chunks' outputs: [outputs, largest vocabulary], -inf past a row's vocabulary.

        Only rank 0 computes them.
        """
        if not len(hidden):
            return torch.empty(0, 0)
        adapters = self.adapters.fetch([named[chunk.adapter] for chunk in chunks])
        segments = segments_of(adapters, [chunk.outputs for chunk in chunks])
        logits = self.model.decoder.logits(hidden, segments).float()
        for segment in segments:
            if segment.adapter.vocabulary_size < logits.shape[1]:
                logits[segment.tokens, segment.adapter.vocabulary_size :] = -torch.inf
        return logits

    @property
    def _with_an_encoder(self) -> TransformersDecoder:
        return cast(TransformersDecoder, self.model.decoder)

    def _fill_in_late_tokens(self, batch: Batch, chunks: list[Chunk], ends: list[int]) -> None:
        places = array("q")
        sources = array("q")
        for chunk, end in zip(chunks, ends, strict=True):
            if chunk.late_token is not None:
                places.append(end - 1)
                sources.append(chunk.late_token)
        if not places:
            return
        place, source = upload(places + sources, self.model.kernels.device).view(2, -1)
        tokens = self._late_tokens[source]
        for token, read_as in self.model.swapped_tokens.items():
            tokens.masked_fill_(tokens == token, read_as)
        batch.tokens.index_copy_(0, place, tokens)

    def _as_the_model_reads_it(self, chunk: Chunk) -> Chunk:
        swapped = self.model.swapped_tokens
        if not swapped or swapped.keys().isdisjoint(chunk.tokens):
            return chunk
        return replace(chunk, tokens=[swapped.get(token, token) for token in chunk.tokens])

    def _hidden_states(self, embeddings: Tensor, batch: Batch) -> Tensor:
        return self.model.decoder.hidden_states(embeddings, batch, self.cache)

    def _write_prefix(self, chunk: Chunk, prefix: Tensor) -> None:
        """Prefix tuning trains keys and values themselves, so its tokens need no forward pass."""
        positions = torch.arange(chunk.start, chunk.end, device=prefix.device)
        blocks = self._tables.tensor[:, chunk.slot, positions // BLOCK_SIZE]
        layers = [layer for layer in self.cache.layers.values() if not layer.spec.is_cross]
        for layer, trained in zip(layers, prefix[positions].unbind(1), strict=True):
            heads = trained.unflatten(-1, (-1, layer.spec.head_size))
            keys, values = heads[:, :, self.ranks.own_heads(heads.shape[2])].unbind(1)
            layer.write(blocks[layer.table], positions % BLOCK_SIZE, keys, values)


def _outputs_of(chunks: Sequence[Chunk], order: list[int], hidden: Tensor) -> Tensor:
    """Those of each chunk in turn, from a batch in which they lay in this `order`."""
    ends = accumulate(len(chunks[index].tokens) for index in order)
    wanted = array("q")
    for index, end in sorted(zip(order, ends, strict=True)):
        wanted.extend(range(end - chunks[index].outputs, end))
    return hidden[upload(wanted, hidden.device)] if wanted else hidden[:0]
