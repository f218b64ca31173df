"""Keep the running adapters in stacked tensors, so that their rows share one forward pass."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from serve_app.artifacts.plain_lora import LowRank
from serve_app.engine.layout import NO_ADAPTER, Layout
from serve_app.engine.row import Weights


@dataclass(eq=False)
class Site:
    """One matrix product, which may stand for several modules that take the same input."""

    modules: Sequence[str]
    inputs: int
    outputs: Sequence[int]
    rank: int = 0
    """The largest among the adapters seen; smaller ones are padded with zeros."""
    a: Tensor = field(default_factory=Tensor)  # [slots, inputs, modules * rank]
    b: Tensor = field(default_factory=Tensor)  # [slots, rank, all outputs], scale included
    _views: dict[int, tuple[Tensor, Sequence[Tensor]]] = field(default_factory=dict)

    def store(self, a: Tensor, b: Tensor, rank: int) -> None:
        self.a, self.b, self.rank, self._views = a, b, rank, {}

    def views(self, slot: int) -> tuple[Tensor, Sequence[Tensor]]:
        """One adapter's `a`, and its `b` for each module. Slicing costs as much as a product."""
        if slot not in self._views:
            self._views[slot] = self.a[slot], self.b[slot].split_with_sizes(self.outputs, 1)
        return self._views[slot]

    def columns(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.outputs, initial=0))]


class LoraBank:
    def __init__(
        self, capacity: int, dtype: torch.dtype, device: torch.device, grows: bool
    ) -> None:
        """With `grows`, the stacks hold only as many slots as have been needed at once."""
        self.version = 0
        """Changes whenever the stacks move in memory."""
        self._capacity = capacity
        self._size = self._first_size = 1 if grows else capacity
        self.dtype, self._device = dtype, device
        self._sites: list[Site] = []
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest; least recent first

    def add_site(self, modules: Sequence[str], inputs: int, outputs: Sequence[int]) -> Site:
        self._sites.append(Site(modules, inputs, outputs))
        return self._sites[-1]

    def slots_of(self, batch: Sequence[Weights]) -> list[int]:
        """Each row's slot. Missing adapters replace those that ran longest ago."""
        wanted = {weights.digest: weights for weights in batch if weights.lora}
        for digest in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(digest)
        for digest, weights in wanted.items():
            if digest not in self._slots:
                if len(self._slots) == self._capacity:
                    self._slots.popitem(last=False)
                slot = min(set(range(self._capacity)) - set(self._slots.values()))
                self._fill(slot, weights)
                self._slots[digest] = slot
        return [self._slots[weights.digest] if weights.lora else NO_ADAPTER for weights in batch]

    def clear(self) -> None:
        self._slots.clear()
        self._size = self._first_size
        self.version += 1
        for site in self._sites:
            site.store(Tensor(), Tensor(), 0)

    def _fill(self, slot: int, weights: Weights) -> None:
        if slot == self._size:
            self._size = min(2 * self._size, self._capacity)
        for site in self._sites:
            terms = [weights.lora.get(module) for module in site.modules]
            rank = max([site.rank, *(len(term.a) for term in terms if term)])
            if rank > site.rank or (rank and len(site.a) < self._size):
                self._widen(site, rank)
            if site.rank:
                _write(site, slot, terms)

    def _widen(self, site: Site, rank: int) -> None:
        parts, like = len(site.modules), torch.empty(0, dtype=self.dtype, device=self._device)
        # Not zeroed: on a CPU, a slot takes no memory until an adapter is written to it.
        a = like.new_empty(self._size, site.inputs, parts, rank)
        b = like.new_empty(self._size, rank, sum(site.outputs))
        for slot in self._slots.values():
            a[slot], b[slot] = 0, 0
            if site.rank:
                a[slot, :, :, : site.rank] = site.a[slot].unflatten(1, (parts, site.rank))
                b[slot, : site.rank] = site.b[slot]
        site.store(a.flatten(2), b, rank)
        self.version += 1


def _write(site: Site, slot: int, terms: Iterable[LowRank | None]) -> None:
    a, b = site.a[slot].zero_(), site.b[slot].zero_()
    for index, (term, columns) in enumerate(zip(terms, site.columns(), strict=True)):
        if term:
            first, rank = index * site.rank, len(term.a)
            a[:, first : first + rank] = term.a.T
            b[:rank, columns] = term.b.T.float() * term.scale


class LoraProduct(Protocol):
    """Adds each token's own low-rank term. It is built once a step, and called once a site."""

    def __call__(self, site: Site, inputs: Tensor, outputs: Tensor) -> None:
        """`inputs` and `outputs` are [tokens, width], in the bank's dtype; `outputs` is changed."""


class SegmentedLora:
    """The plain path, for any device: two products for each run of tokens with one adapter."""

    def __init__(self, layout: Layout, first_chunk: int = 0) -> None:
        self._tokens = len(layout.tokens)
        self._segments: list[tuple[int, int, int]] = []
        runs = list(zip(layout.adapter_slots, layout.spans(), strict=True))[first_chunk:]
        for slot, (start, end) in runs:
            if self._segments and self._segments[-1][::2] == (slot, start):
                start = self._segments.pop()[1]
            if slot != NO_ADAPTER:
                self._segments.append((slot, start, end))

    def __call__(self, site: Site, inputs: Tensor, outputs: Tensor) -> None:
        for slot, start, end in self._segments:
            whole = end - start == self._tokens
            source, target = (inputs, outputs) if whole else (inputs[start:end], outputs[start:end])
            a, parts = site.views(slot)
            hidden = source.mm(a)
            if len(parts) == 1:
                target.addmm_(hidden, parts[0])
                continue
            targets, lefts = target.split_with_sizes(site.outputs, 1), hidden.chunk(len(parts), 1)
            for into, left, right in zip(targets, lefts, parts, strict=True):
                into.addmm_(left, right)
