"""transformers' own encoder, with our kernels hooked into it and the rows laid end to end."""

import inspect
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.base.encoders import POOLER, first_position
from serve_app.engine.cache.blocks import blocks_for
from serve_app.engine.cache.tables import BlockTables, upload
from serve_app.engine.continuous.sequence import Chunk
from serve_app.engine.decoders.hooks import leaves
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.kernels.weights import DeviceAdapter
from serve_app.engine.masks import LAZY_MASKS, LazyMask, make_masks_lazy
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.ends import Embedding
from serve_app.engine.model.modules import AdaptableModules
from serve_app.engine.process import register_attention
from serve_app.errors import UnsupportedError
from serve_app.private.transformers import uses_the_attention_interface


@dataclass(frozen=True)
class Text:
    adapter: LoweredAdapter
    tokens: list[int]
    token_types: Sequence[int] | None = None


class BatchedEncoder:
    """Any thread may run it."""

    @torch.inference_mode()
    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        if not uses_the_attention_interface(base):
            raise UnsupportedError("it does not use transformers' attention interface")
        self.kernels = kernels
        self.modules = AdaptableModules(base, kernels)
        self._embedding = Embedding(self.modules)
        self._tables = BlockTables(slots=1, width=1, pools=[0], device=kernels.device)
        view = self._view = self.modules.view()
        if hasattr(view, POOLER):
            setattr(view, POOLER, None)
        self._takes_types = "token_type_ids" in inspect.signature(view.forward).parameters
        self._first_position = first_position(view)
        self._step = Step(self.modules, leaves.activation_dtype(view, kernels))
        unhooked = leaves.fuse_gates(view, set(view.modules()), self._step)
        leaves.install(view, unhooked, self._step)
        register_attention(LAZY_MASKS, _attend)
        for module in view.modules():
            vars(module)["step"] = self._step
            if isinstance(getattr(module, "config", None), PreTrainedConfig):
                make_masks_lazy(module.config)
        self.modules.drop_packed_weights()

    @torch.inference_mode()
    def run(self, texts: Sequence[Text], adapters: Sequence[DeviceAdapter]) -> list[Tensor]:
        """Each text's last hidden states. It is fastest with an adapter's texts together."""
        batch = Batch(list(map(_as_chunk, texts)), adapters, self._tables, self.kernels.tile_sizes)
        step = self._step
        step.batch = batch
        step.embeddings = self._embedding(batch).to(step.dtype)[None]
        inputs = {"input_ids": batch.tokens, "position_ids": self._positions(batch)}
        if self._takes_types:
            types = [kind for text in texts for kind in text.token_types or [0] * len(text.tokens)]
            inputs["token_type_ids"] = batch.tokens.new_tensor(types)
        inputs["attention_mask"] = torch.ones_like(batch.tokens)
        hidden = self._view(**{name: each[None] for name, each in inputs.items()})[0][0]
        return [hidden[span] for span in batch.spans]

    def _positions(self, batch: Batch) -> Tensor:
        if not self._first_position:
            return batch.positions
        padding_id = self._first_position - 1
        counts = batch.tokens != padding_id
        counted = torch.cat([counts[span].cumsum(0) for span in batch.spans])
        return counted * counts + padding_id


def _as_chunk(text: Text) -> Chunk:
    blocks = [0] * blocks_for(len(text.tokens))
    return Chunk(
        adapter=text.adapter.digest, tokens=text.tokens, start=0, slot=0, blocks=blocks, outputs=0
    )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | None,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Each row by itself, so that no other row can change it. All are [1, heads, tokens, size]."""
    if softcap:
        raise UnsupportedError("its attention has a soft cap")
    batch: Batch = vars(module)["step"].batch
    longest = _longest(batch)
    if _has_flash_attention(query, key, value) and _mask(attention_mask, longest, batch) is None:
        queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
        edges = _edges(batch)
        together = varlen_attn(queries, keys, values, edges, edges, longest, longest, scale=scaling)
        return cast(Tensor, together)[None], None
    out = value.new_empty(1, batch.size, query.shape[1], value.shape[3])
    for span in batch.spans:
        out[:, span] = scaled_dot_product_attention(
            query[:, :, span],
            key[:, :, span],
            value[:, :, span],
            _mask(attention_mask, span.stop - span.start, batch),
            scale=scaling,
            enable_gqa=query.shape[1] != key.shape[1],
        ).transpose(1, 2)
    return out, None


def _has_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """It takes all rows in one launch."""
    if not query.is_cuda or not query.shape == key.shape == value.shape or query.shape[3] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, False))


def _longest(batch: Batch) -> int:
    return max(len(chunk.tokens) for chunk in batch.chunks)


def _edges(batch: Batch) -> Tensor:
    if "edges" not in batch.masks:
        edges = array("q", [0, *(span.stop for span in batch.spans)])
        batch.masks["edges"] = upload(edges, batch.tokens.device).int()
    return batch.masks["edges"]


def _mask(lazy: LazyMask | None, length: int, batch: Batch) -> Tensor | None:
    """None where every token sees all others. A window is the same wherever a row lies."""
    if lazy is None:
        return None
    if lazy not in batch.masks:
        longest = range(_longest(batch))
        mask = lazy.part(longest, longest)
        batch.masks[lazy] = mask[:0] if mask.all() else mask
    mask = batch.masks[lazy]
    return mask[:length, :length] if len(mask) else None
