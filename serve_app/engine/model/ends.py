"""The two ends of the model: from tokens to embeddings, and from hidden states to logits.

Adapters may add tokens, so the rows of one batch can differ in vocabulary.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.adapters.adapter import TokenChange
from serve_app.base.encoders import token_embedding
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.modules import AdaptableModules


class Embedding:
    def __init__(self, modules: AdaptableModules, base: Any, takes_prompts: bool = True) -> None:
        """`base` is the model's own. Virtual tokens go only into a model's first stack."""
        self._modules = modules
        self._base = base
        self._takes_prompts = takes_prompts
        # An adapter changes the embedding of an encoder-decoder's encoder with a layer of PEFT's.
        self._takes_token_changes = base is token_embedding(modules.model)
        self._name = next(n for n, m in modules.model.named_modules() if m is self._base)

    def __call__(self, batch: Batch) -> Tensor:
        out: Tensor = self._base(batch.tokens.clamp(max=len(self._base.weight) - 1))
        out = out.to(self._modules.kernels.dtype)
        self._modules.run_peft_layers(self._name, batch.tokens[None], out[None], batch)
        for segment in batch.segments:
            if segment.adapter.embedding and self._takes_token_changes:
                _change_rows(
                    out[segment.tokens], batch.tokens[segment.tokens], segment.adapter.embedding
                )
        for chunk, span, adapter in zip(batch.chunks, batch.spans, batch.adapters, strict=True):
            if (
                self._takes_prompts
                and adapter.prompt is not None
                and chunk.start < len(adapter.prompt)
            ):
                virtual = adapter.prompt[chunk.start : chunk.end]
                out[span][: len(virtual)] = virtual
        for image in batch.images:
            out[image.tokens] = image.span.embeddings[image.part]
        return out


def _change_rows(embeddings: Tensor, ids: Tensor, change: TokenChange) -> None:
    if len(change.ids):
        place = torch.searchsorted(change.ids, ids).clamp_(max=len(change.ids) - 1)
        is_changed = change.ids[place] == ids
        embeddings.copy_(change.rows[place].where(is_changed[:, None], embeddings))
    if change.a is not None and change.b is not None:
        embeddings += change.b[ids] @ change.a


class LanguageHead:
    def __init__(self, modules: AdaptableModules) -> None:
        self._dtype = modules.kernels.model_dtype
        base = modules.model.get_output_embeddings()
        self.name = next(name for name, module in modules.model.named_modules() if module is base)
        self._product = modules.add_product(self.name)

    def __call__(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        """As wide as the largest vocabulary. A row's columns past its own hold anything."""
        logits = self._product(hidden)
        added = max(segment.adapter.vocabulary_size for segment in segments) - logits.shape[1]
        if added > 0:
            logits = pad(logits, (0, added))
        for segment in segments:
            adapter = segment.adapter
            if adapter.head or self.name in adapter.layers:
                lines = logits[segment.tokens, : adapter.vocabulary_size]
                self._change_logits(lines, hidden[segment.tokens], adapter)
        return logits

    def _change_logits(self, logits: Tensor, x: Tensor, adapter: DeviceAdapter) -> None:
        if self.name in adapter.layers:
            logits.copy_(adapter.layers[self.name](x[None].to(self._dtype))[0])
        change = adapter.head
        if change and adapter.head_rows:
            if len(change.ids) == adapter.vocabulary_size:
                logits.copy_(adapter.head_rows(x))
            else:
                logits[:, change.ids] = adapter.head_rows(x)
        if change and change.a is not None and change.b is not None:
            logits += x.to(self._dtype) @ change.a.T @ change.b.T
