"""transformers' own encoder, with our kernels hooked into it and the rows laid end to end."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.base.encoders import POOLER, first_position, hears_speech, token_embedding
from serve_app.engine.cache.tables import BlockTables
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.decoders.hooks import leaves, positions
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.encoder import attention
from serve_app.engine.encoder.source import Source
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.ends import Embedding
from serve_app.engine.model.modules import AdaptableModules


class Encoder:
    """A model of its own, or an encoder-decoder's. Any thread may run it."""

    def __init__(self, modules: AdaptableModules) -> None:
        self._kernels = kernels = modules.kernels
        self._tables = BlockTables(slots=1, width=1, pools=[0], device=kernels.device)
        view = modules.view()
        stack = self._stack = _stack_of(view)
        if hasattr(stack, POOLER):
            setattr(stack, POOLER, None)
        self._inputs = inspect.signature(stack.forward).parameters.keys()
        self._first_position = first_position(stack)
        step = self._step = Step(modules, leaves.activation_dtype(stack, kernels))
        unhooked = leaves.fuse_gates(view, set(stack.modules()), step)
        unhooked -= attention.install(view, stack, step)
        self._embedding = None
        if not hears_speech(view.config):
            self._embedding = Embedding(modules, _embedding_of(modules.model))
            unhooked -= leaves.give_embeddings(_embedding_of(view), step)
            unhooked -= positions.install(view, stack, step, skips_padding=True)
        leaves.install(view, stack, unhooked, step)

    def lay_out(self, chunks: Sequence[Chunk], adapters: Sequence[DeviceAdapter]) -> Batch:
        """It is fastest with an adapter's chunks together."""
        return Batch(chunks, adapters, self._tables, self._kernels.tile_sizes)

    def hidden_states(self, batch: Batch) -> Tensor:
        step = self._step
        step.batch = batch
        sources = [chunk.source for chunk in batch.chunks if chunk.source]
        if self._embedding is None:
            features = torch.stack([each.features for each in sources if each.features is not None])
            output = self._stack(features.to(batch.tokens.device, step.dtype))
        else:
            step.embeddings = self._embedding(batch).to(step.dtype)[None]
            inputs = self._text_inputs(batch, sources)
            output = self._stack(**{name: each[None] for name, each in inputs.items()})
        hidden: Tensor = output[0].reshape(batch.size, -1)
        return hidden

    def _text_inputs(self, batch: Batch, sources: list[Source]) -> dict[str, Tensor]:
        inputs = {"input_ids": batch.tokens, "attention_mask": torch.ones_like(batch.tokens)}
        if self._first_position:
            inputs["position_ids"] = positions.counted_past_padding(batch, self._first_position - 1)
        elif "position_ids" in self._inputs:
            inputs["position_ids"] = batch.positions
        if "token_type_ids" in self._inputs:
            types = [
                kind for each in sources for kind in each.token_types or [0] * len(each.tokens)
            ]
            inputs["token_type_ids"] = batch.tokens.new_tensor(types)
        return inputs


def _stack_of(model: PreTrainedModel) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _embedding_of(model: PreTrainedModel) -> Any:
    if model.config.is_encoder_decoder:
        return model.get_encoder().embed_tokens
    return token_embedding(model)
