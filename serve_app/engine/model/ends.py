"""The two ends of the model: from tokens to embeddings, and from hidden states to logits.

Adapters may add tokens, so the rows of one batch can differ in vocabulary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.modules import AdaptableModules


class Embedding:
    def __init__(self, modules: AdaptableModules) -> None:
        self._modules = modules
        self._base = modules.model.get_input_embeddings()
        self._name = next(n for n, m in modules.model.named_modules() if m is self._base)

    def __call__(self, batch: Batch) -> Tensor:
        out: Tensor = self._base(batch.tokens.clamp(max=len(self._base.weight) - 1))
        out = out.to(self._modules.kernels.dtype)
        self._modules.run_peft_layers(self._name, batch.tokens[None], out[None], batch)
        for segment in batch.segments:
            if change := segment.adapter.embedding:
                ids, own = batch.tokens[segment.tokens], out[segment.tokens]
                if len(change.ids):
                    place = torch.searchsorted(change.ids, ids).clamp_(max=len(change.ids) - 1)
                    is_changed = change.ids[place] == ids
                    own.copy_(change.rows[place].where(is_changed[:, None], own))
                if change.a is not None and change.b is not None:
                    own += change.b[ids] @ change.a
        for chunk, span, adapter in zip(batch.chunks, batch.spans, batch.adapters, strict=True):
            if adapter.prompt is not None and chunk.start < len(adapter.prompt):
                virtual = adapter.prompt[chunk.start : chunk.end]
                out[span][: len(virtual)] = virtual
        return out


class Head:
    def __init__(self, modules: AdaptableModules) -> None:
        self._dtype = modules.kernels.model_dtype
        base = modules.model.get_output_embeddings()
        self.name = next(name for name, module in modules.model.named_modules() if module is base)
        self._product = modules.kernels.product([base])

    def __call__(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        """As wide as the largest vocabulary. A row's columns past its own hold anything."""
        logits = self._product(hidden)
        added = max(segment.adapter.vocabulary_size for segment in segments) - logits.shape[1]
        logits = pad(logits, (0, added)) if added > 0 else logits
        for segment in segments:
            adapter = segment.adapter
            layer, change = adapter.layers.get(self.name), adapter.head
            if not (layer or change):
                continue
            x, own = hidden[segment.tokens], logits[segment.tokens, : adapter.vocabulary_size]
            if layer:
                own.copy_(layer(x[None].to(self._dtype))[0])
            if change and adapter.head_rows:
                if len(change.ids) == adapter.vocabulary_size:
                    own.copy_(adapter.head_rows(x))
                else:
                    own[:, change.ids] = adapter.head_rows(x)
            if change and change.a is not None and change.b is not None:
                own += x.to(self._dtype) @ change.a.T @ change.b.T
        return logits
