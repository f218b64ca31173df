"""The modules of the base that adapters can change, and how each adapter's tokens pass them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.adapters.adapter import Layer, LinearChange, LoweredAdapter, TokenChange
from serve_app.base.linears import is_unquantized, linear_shape
from serve_app.base.packed import drop_weight, hand_over_weight, with_weights
from serve_app.base.views import make_view
from serve_app.engine.kernels.contract import Kernels, PackedProduct
from serve_app.engine.kernels.weights import (
    COLUMNS,
    DeviceAdapter,
    Linear,
    Norm,
    PackedAdapter,
    Product,
)
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.terms import pack_terms

_NO_TERM = [0] * COLUMNS


class AdaptableModules:
    """A decoder registers its linears and norms here, and then runs them through here."""

    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        self.kernels = kernels
        self.model = make_view(base)
        self._base = base
        self._views = [self.model]
        self._linears: list[Linear] = []
        self._norms: dict[str, Norm] = {}
        self._unpackers: dict[str, Callable[[], Tensor]] = {}
        """For each module whose weight the kernels hold, the way to get it back."""

    def view(self) -> PreTrainedModel:
        """One more view of the base, for a decoder to rewire."""
        self._views.append(make_view(self.model))
        return self._views[-1]

    def add_product(self, *names: str) -> Product:
        """For modules that no term changes, such as the head."""
        modules = [self.model.get_submodule(name) for name in names]
        product = self.kernels.product(modules)
        first = 0
        for name, module in zip(names, modules, strict=True):
            columns = slice(first, first + linear_shape(module)[1])
            first = columns.stop
            if isinstance(product, PackedProduct) and not self._is_tied(module):
                is_transposed = isinstance(module, Conv1D)
                self._unpackers[name] = partial(_unpacked, product, columns, is_transposed)
            elif is_unquantized(module):  # the kernels may have moved its weight beside the others
                self._base.get_submodule(name).weight.data = module.weight.data
        return product

    def add_linear(self, *names: str) -> Linear:
        shapes = [linear_shape(self.model.get_submodule(name)) for name in names]
        inputs, widths = zip(*shapes, strict=True)
        linear = Linear(self._count(), names, inputs[0], widths, self.add_product(*names))
        self._linears.append(linear)
        return linear

    def add_norm(self, name: str) -> Norm:
        module: Any = self.model.get_submodule(name)
        weight = module.weight.detach().float()
        self._norms[name] = Norm(self._count(), name, weight, module.variance_epsilon)
        return self._norms[name]

    def drop_packed_weights(self) -> None:
        """From our own views. It comes before the probe, which so shows that none is still read."""
        for view in self._views:
            for name in self._unpackers:
                drop_weight(view.get_submodule(name))

    def take_over_weights(self) -> None:
        """From the base too, so that the kernels hold the only copy."""
        for name, unpack in self._unpackers.items():
            hand_over_weight(self._base.get_submodule(name), unpack)

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        out = self.kernels.project(x, linear, batch)
        if batch.has_peft_layers:
            for name, columns in zip(linear.names, linear.columns(), strict=True):
                self.run_peft_layers(name, x[None], out[None, :, columns], batch)
        return out

    def norm(self, x: Tensor, norm: Norm, batch: Batch, add: Tensor | None = None) -> Tensor:
        out = self.kernels.norm(x, norm, batch, add)
        if batch.has_peft_layers:
            shape = (1, len(x), -1, len(norm.weight))
            self.run_peft_layers(norm.name, x.view(shape), out.view(shape), batch)
        return out

    def run_peft_layers(
        self, name: str, x: Tensor, out: Tensor, batch: Batch, dim: int = 1
    ) -> None:
        """Overwrite `out` for the tokens whose adapter has a layer of its own for this module."""
        for segment in batch.segments:
            if name not in segment.adapter.layers:
                continue
            self.kernels.synchronize()
            tokens = (*[slice(None)] * dim, segment.tokens)
            inputs = x[tokens]
            if inputs.is_floating_point():
                inputs = inputs.to(self.kernels.model_dtype)
            out[tokens] = segment.adapter.layers[name](inputs)

    def pack(self, adapter: LoweredAdapter) -> PackedAdapter:
        """The slow part of bringing an adapter to the device. Any thread may do it."""
        if isinstance(adapter, PackedAdapter):
            return adapter
        other_linears = dict(adapter.linears)
        changes = {}
        for linear in self._linears:
            parts = [self._take_change(other_linears, name, linear) for name in linear.names]
            if any(parts):
                changes[linear] = parts
        other_norms = dict(adapter.norms)
        norm_weights = {
            norm.index: other_norms.pop(name)["weight"].view_as(norm.weight)
            for name, norm in self._norms.items()
            if name in adapter.norms
        }
        buffer, terms = pack_terms(changes, norm_weights, self.kernels.model_dtype)
        rest = replace(adapter, linears=other_linears, norms=other_norms)
        return PackedAdapter(**vars(rest), buffer=buffer, terms=terms)

    def to_device(self, adapter: LoweredAdapter) -> DeviceAdapter:
        packed = self.pack(adapter)
        device = self.kernels.device
        terms = packed.terms
        if packed.buffer.device != device:
            buffer = packed.buffer.to(device)
            terms = {index: term.within(buffer) for index, term in terms.items()}
        rows = [terms[i].table_row() if i in terms else _NO_TERM for i in range(self._count())]
        layers = dict(packed.layers)
        layers |= {name: self._scaling_layer(name, each) for name, each in packed.linears.items()}
        layers |= {name: self._norm_layer(name, each) for name, each in packed.norms.items()}
        head = packed.head
        return DeviceAdapter(
            vocabulary_size=packed.vocabulary_size,
            terms=terms,
            table=torch.tensor(rows, device=device),
            largest_rank=max((term.rank for term in terms.values()), default=0),
            scales_inputs=any(term.scale_in is not None for term in terms.values()),
            layers=layers,
            embedding=packed.embedding and _moved(packed.embedding, device),
            head=head and _moved(replace(head, rows=head.rows[:0]), device),
            head_rows=self._rows_product(head) if head and len(head.ids) else None,
            prompt=None if packed.prompt is None else packed.prompt.to(device),
            prefix=None if packed.prefix is None else packed.prefix.to(device),
        )

    def _count(self) -> int:
        return len(self._linears) + len(self._norms)

    def _is_tied(self, module: nn.Module) -> bool:
        """Tokens are looked up in the embedding's own layout, so that copy must stay."""
        embedding = self.model.get_input_embeddings().weight
        return bool(module.get_parameter("weight").data_ptr() == embedding.data_ptr())

    @staticmethod
    def _take_change(
        changes: dict[str, LinearChange], name: str, linear: Linear
    ) -> LinearChange | None:
        """The parts of a product share their input, so one of several cannot scale it."""
        if name not in changes or (len(linear.names) > 1 and changes[name].scale_in is not None):
            return None
        return changes.pop(name)

    def _scaling_layer(self, name: str, change: LinearChange) -> Layer:
        if change.scale_in is None:
            raise ValueError(f"{name} is no linear layer of the decoder")
        module = with_weights(self._base.get_submodule(name))
        scale = change.scale_in.to(self.kernels.device)
        return lambda x: module((x * scale).to(x.dtype))

    def _norm_layer(self, name: str, parameters: Mapping[str, Tensor]) -> Layer:
        module: nn.Module = make_view(self._base.get_submodule(name))
        for key, value in parameters.items():
            setattr(module, key, nn.Parameter(value.to(self.kernels.device), requires_grad=False))
        return module

    def _rows_product(self, head: TokenChange) -> Product:
        module = nn.Linear(head.rows.shape[1], len(head.rows), bias=False, device="meta")
        module.weight = nn.Parameter(head.rows, requires_grad=False)
        if head.bias is not None:
            module.bias = nn.Parameter(head.bias, requires_grad=False)
        return self.kernels.product([module.to(self.kernels.device)])


def _unpacked(product: PackedProduct, columns: slice, is_transposed: bool) -> Tensor:
    weight = product.unpack(columns)
    return weight.T if is_transposed else weight


def _moved(change: TokenChange, device: torch.device) -> TokenChange:
    tensors = {key: value.to(device) for key, value in vars(change).items() if value is not None}
    return replace(change, **tensors)
