"""Paged attention and mixed-adapter LoRA as embedding bags.

An embedding bag is a weighted sum of chosen rows of a table: a vector-matrix product that reads
its matrix in place, wherever the rows lie. One call serves every row of a batch, without copying
any KV or adapter.
"""

import math
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from serve_app.engine.attention import AttentionSpec, visibility
from serve_app.engine.blocks import BLOCK_SIZE, blocks_for
from serve_app.engine.cache import LayerCache
from serve_app.engine.layout import NO_ADAPTER, Layout
from serve_app.engine.lora import SegmentedLora, Site


class Bags:
    def __init__(self, rows: Tensor, sizes: Tensor | None = None) -> None:
        """`rows` is [..., bag size], or flat with each bag's size in `sizes`."""
        if sizes is None:
            sizes = torch.full((math.prod(rows.shape[:-1]),), rows.shape[-1])
        self._rows = rows.flatten().int()
        self._offsets = torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0)).int()

    def sum(self, table: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(
            table, self._rows, self._offsets, False, 0, False, weights.reshape(-1), True
        )[0]


@dataclass(frozen=True)
class _AttentionPlan:
    """Work is listed by page: one block of one row, as one query head sees it."""

    query_of_page: Tensor
    pages: Tensor | None  # among all [rows, heads, most blocks]; None if every one is used
    scores: Bags
    hidden: Tensor  # [rows, 1, most blocks * BLOCK_SIZE]
    outputs: Bags


class BagDecode:
    def __init__(self, layout: Layout) -> None:
        self._positions = layout.positions[: layout.decoding]
        longest = max(chunk.end for chunk in layout.chunks[: layout.decoding])
        self._tables = layout.tables[: layout.decoding, : blocks_for(longest)]
        self._plans: dict[object, _AttentionPlan] = {}

    def __call__(self, query: Tensor, cache: LayerCache, spec: AttentionSpec) -> Tensor:
        rows, heads, size = query.shape
        key = (heads, cache.keys.shape, spec.window)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(heads, cache.keys.shape[1], size, spec.window)
        queries = (query * spec.scale).reshape(-1, size).index_select(0, plan.query_of_page)
        scores = plan.scores.sum(cache.keys.view(-1, BLOCK_SIZE), queries).view(rows, heads, -1)
        if spec.softcap:
            scores.div_(spec.softcap).tanh_().mul_(spec.softcap)
        shares = scores.masked_fill_(plan.hidden, -torch.inf).softmax(-1)
        if plan.pages is not None:
            shares = shares.view(-1, BLOCK_SIZE).index_select(0, plan.pages)
        return plan.outputs.sum(cache.values.view(-1, size), shares).view(rows, heads, size)

    def _plan(self, heads: int, kv_heads: int, size: int, window: int | None) -> _AttentionPlan:
        rows, width = self._tables.shape
        visible = visibility(self._positions, torch.arange(width * BLOCK_SIZE), window)
        used = visible.view(rows, 1, width, BLOCK_SIZE).any(-1).expand(rows, heads, width)
        row, head, column = used.nonzero(as_tuple=True)
        block, kv_head = self._tables[row, column].int(), (head // (heads // kv_heads)).int()
        key_rows = ((block * kv_heads + kv_head) * size)[:, None] + torch.arange(size).int()
        # Past a row's end its last slot is read again, with no weight: other slots may hold NaN.
        last = (self._positions[row] - column * BLOCK_SIZE).int()
        offsets = torch.minimum(torch.arange(BLOCK_SIZE).int(), last[:, None])
        value_rows = (block * BLOCK_SIZE * kv_heads + kv_head)[:, None] + offsets * kv_heads
        return _AttentionPlan(
            query_of_page=row * heads + head,
            pages=None if used.all() else (row * heads + head) * width + column,
            scores=Bags(key_rows, used * size),
            hidden=~visible[:, None],
            outputs=Bags(value_rows, used.sum(-1) * BLOCK_SIZE),
        )


@dataclass(frozen=True)
class _LoraPlan:
    shrink: Bags
    expand: Bags
    stripe: int
    """`b` is read in stripes of this many columns, so that each lies within one module."""
    module_of_stripe: Tensor | None


class BagLora:
    """Decoding rows of several adapters go through bags, and longer runs through plain products."""

    def __init__(self, layout: Layout) -> None:
        slots = list(takewhile(NO_ADAPTER.__ne__, layout.adapter_slots[: layout.decoding]))
        self._count = len(slots) if len(set(slots)) > 1 else 0
        self._slots = torch.tensor(slots)
        self._segments = SegmentedLora(layout, first_chunk=self._count)
        self._plans: dict[object, _LoraPlan] = {}

    def __call__(self, site: Site, inputs: Tensor, outputs: Tensor) -> None:
        self._segments(site, inputs, outputs)
        if not (count := self._count):
            return
        if count < inputs.shape[0]:
            inputs, outputs = inputs[:count], outputs[:count]
        key = (site.inputs, site.rank, *site.outputs)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(site)
        hidden = plan.shrink.sum(site.a.flatten(0, 1), inputs)
        if plan.module_of_stripe is not None:
            hidden = hidden.view(-1, site.rank).index_select(0, plan.module_of_stripe)
        outputs.add_(plan.expand.sum(site.b.view(-1, plan.stripe), hidden).view(count, -1))

    def _plan(self, site: Site) -> _LoraPlan:
        slots, modules = self._slots, len(site.modules)
        stripe = math.gcd(*site.outputs)
        stripes = sum(site.outputs) // stripe
        ranks = slots[:, None, None] * site.rank + torch.arange(site.rank)
        module = torch.repeat_interleave(torch.tensor(site.outputs) // stripe)
        module = (torch.arange(len(slots))[:, None] * modules + module).flatten()
        return _LoraPlan(
            shrink=Bags(slots[:, None] * site.inputs + torch.arange(site.inputs)),
            expand=Bags(ranks * stripes + torch.arange(stripes)[:, None]),
            stripe=stripe,
            module_of_stripe=module if stripes > modules else None,
        )
