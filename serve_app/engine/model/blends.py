"""Add up adapters that are on the device, as PEFT's `add_weighted_adapter` does with `cat`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from serve_app.adapters.adapter import TokenChange
from serve_app.engine.kernels import weights
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.kernels.weights import DeviceAdapter, Term

Weighted = Sequence[tuple[DeviceAdapter, float]]


def blend_on_device(parts: Weighted, kernels: Kernels) -> DeviceAdapter:
    adapters = [adapter for adapter, _ in parts]
    terms = {}
    if kernels.chains_terms:
        table = _chained(parts)
    else:
        indices = {index for adapter in adapters for index in adapter.terms}
        terms = {index: _side_by_side(parts, index, kernels) for index in indices}
        rows = (terms.get(index, Term()).table_row() for index in range(len(adapters[0].table)))
        table = torch.tensor(list(rows)).to(kernels.device, non_blocking=True)
    return replace(
        adapters[0],
        terms=terms,
        table=table,
        largest_rank=sum(adapter.largest_rank for adapter in adapters),
        embedding=_added_up([(adapter.embedding, weight) for adapter, weight in parts]),
        head=_added_up([(adapter.head, weight) for adapter, weight in parts]),
        parts=adapters,
    )


def _chained(parts: Weighted) -> Tensor:
    tables = torch.stack([adapter.table for adapter, _ in parts])
    gains = torch.tensor([weight for _, weight in parts], dtype=torch.float32)
    tables[:, :, weights.GAIN] = gains.view(torch.int32)[:, None]
    row_bytes = tables[0, 0].nbytes
    addresses = tables.data_ptr() + row_bytes * torch.arange(tables[..., 0].numel())
    tables[:-1, :, weights.NEXT] = addresses.view(len(parts), -1)[1:]
    return tables.flatten(0, 1)


def _side_by_side(parts: Weighted, index: int, kernels: Kernels) -> Term:
    """A Term's `a` has the ranks of a product's first part, then those of its second."""
    found = [(each.terms[index], weight) for each, weight in parts if index in each.terms]
    a_pieces = []
    bs: list[Tensor | None] = []
    for place in range(len(found[0][0].bs)):
        b_pieces = []
        for term, weight in found:
            b = term.bs[place]
            if term.a is not None and b is not None:
                first = sum(each.shape[-2] for each in term.bs[:place] if each is not None)
                a_pieces.append(term.a.narrow(-1, first, b.shape[-2]) * weight)
                b_pieces.append(b)
        bs.append(_with_room(torch.cat(b_pieces, dim=-2)) if b_pieces else None)
    if not a_pieces:
        return Term()
    a = torch.cat(a_pieces, dim=-1)
    return Term(a=_with_room(a.mT).mT if kernels.stores_inputs_last else _with_room(a), bs=bs)


def _with_room(tensor: Tensor) -> Tensor:
    """A contiguous copy with zeros after it, so that a kernel may read a whole last vector."""
    return torch.nn.functional.pad(tensor.flatten(), (0, 64))[:-64].view(tensor.shape)


def _added_up(changes: Sequence[tuple[TokenChange | None, float]]) -> TokenChange | None:
    factors = [(c, c.a * weight, c.b) for c, weight in changes if c and c.a is not None]
    if not factors:
        return None
    a = torch.cat([a for _, a, _ in factors])
    b = torch.cat([b for _, _, b in factors if b is not None], dim=1)
    return replace(factors[0][0], a=a, b=b)
