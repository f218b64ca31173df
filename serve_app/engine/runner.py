"""Chunks in, logits out."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from serve_app.engine.attention import AttentionSpec, PagedAttention
from serve_app.engine.backend import Backend, Step
from serve_app.engine.cache import PagedCache
from serve_app.engine.cpu.llama import FusedLlamaForward, can_fuse
from serve_app.engine.cpu.lone_row import LoneRow
from serve_app.engine.forward import TransformersForward
from serve_app.engine.gpu.graphs import DecodeGraphs
from serve_app.engine.layout import NO_ADAPTER, Layout, lay_out
from serve_app.engine.lora import LoraBank
from serve_app.engine.merge import Merger
from serve_app.engine.row import Weights
from serve_app.engine.scheduler import Chunk


class Runner:
    def __init__(
        self,
        model: PreTrainedModel,
        backend: Backend,
        max_adapters: int,
        blocks: int,
        only_adapter: Weights | None = None,
    ) -> None:
        self.backend = backend
        self._device = model.device
        # A CPU computes fastest in float32; only the base's weights gain from being smaller.
        dtype = torch.float32 if self._device.type == "cpu" else model.dtype
        to_merge = only_adapter if backend.merges else None
        self.merger = Merger(to_merge)
        slots = max_adapters + bool(to_merge)  # once it is merged, the base needs one too
        self.bank = LoraBank(slots, dtype, self._device, grows=backend.pack is None)
        self.cache = PagedCache(blocks, dtype, self._device)
        self.graphs = DecodeGraphs(self._compute, self.cache, self.bank) if backend.graphs else None
        self.attention_specs: list[AttentionSpec] = []
        """What each layer asked for in the last step."""
        self.lone_row: LoneRow | None = None
        fused = backend.pack is not None and can_fuse(model)
        self.forward = (FusedLlamaForward if fused else TransformersForward)(
            model, self.bank, backend, self.merger
        )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> Tensor:
        """The logits of the chunks that want them, in order."""
        if self.lone_row and self.lone_row.takes(chunks):
            return self.lone_row.run(chunks[0], self.cache, lambda: self._run_batch(chunks))
        return self._run_batch(chunks)

    def _run_batch(self, chunks: list[Chunk]) -> Tensor:
        slots = self.bank.slots_of([self.merger.remainder(chunk.weights) for chunk in chunks])
        order = sorted(
            range(len(chunks)),
            key=lambda i: (len(chunks[i].tokens) > 1, slots[i] == NO_ADAPTER, slots[i]),
        )
        ordered, slots = [chunks[i] for i in order], [slots[i] for i in order]
        places = {original: place for place, original in enumerate(order)}
        wanted = [places[i] for i, chunk in enumerate(chunks) if chunk.wants_logits]
        # Made first: a copy to the device would otherwise wait for the whole pass.
        selection = torch.tensor(wanted, dtype=torch.long, device=self._device)

        logits = self.graphs.replay(ordered, slots, self._device) if self.graphs else None
        if logits is None:
            logits = self._compute(lay_out(ordered, slots, self._device))
        return logits.index_select(0, selection)

    def _compute(self, layout: Layout) -> Tensor:
        attention = PagedAttention(layout, self.cache, self.backend.decode_attention)
        self.attention_specs = attention.specs
        return self.forward(Step(layout, attention, self.backend.lora(layout)))
