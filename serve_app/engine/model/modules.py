"""The modules of the base that adapters can change, and how each adapter's tokens pass them."""

from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.adapters.adapter import (
    Layer,
    LinearChange,
    LoweredAdapter,
    SegmentedAdapter,
    TokenChange,
)
from serve_app.base.encoders import token_embedding
from serve_app.base.experts import stores_inputs_first
from serve_app.base.linears import is_unquantized, joined_weight, linear_shape
from serve_app.base.packed import drop_weight, hand_over_weight, with_weights
from serve_app.base.quantized.parameter import QuantizedParameter, hand_over
from serve_app.base.split.parameter import ranks_of, shard_of
from serve_app.base.split.shard import Shard
from serve_app.base.views import make_view
from serve_app.engine.cache.tables import upload
from serve_app.engine.kernels.contract import Kernels
from serve_app.engine.kernels.weights import (
    COLUMNS,
    DeviceAdapter,
    ExpertLinear,
    ExpertWeights,
    Linear,
    Norm,
    PackedAdapter,
    PackedWeights,
    Product,
    Projection,
    QuantizedWeights,
)
from serve_app.engine.model.batch import Batch
from serve_app.engine.model.shards import own_change, own_layer
from serve_app.engine.model.terms import pack_terms
from serve_app.errors import UnsupportedError
from serve_app.ranks.group import on_every_rank

Rewrite = Callable[[LinearChange], Mapping[str, LinearChange]]
"""From the change to one module, to the changes to the products that compute it."""

_NO_TERM = [0] * COLUMNS


class AdaptableModules:
    """A decoder registers its linears and norms here, and then runs them through here."""

    def __init__(self, base: PreTrainedModel, kernels: Kernels) -> None:
        self.kernels = kernels
        self.model = make_view(base)
        self.ranks = ranks_of(base)
        self._base = base
        self._views = [self.model]
        self._linears: list[Projection] = []
        self._norms: dict[str, Norm] = {}
        self._shards: dict[str, Shard] = {}
        self._rewrites: dict[str, Rewrite] = {}
        self._unpackers: dict[str, Callable[[], Tensor]] = {}
        """For each weight that the kernels hold, the way to get it back."""

    def view(self) -> PreTrainedModel:
        """One more view of the base, for a decoder to rewire."""
        self._views.append(make_view(self.model))
        return self._views[-1]

    def own_linear(self, name: str) -> nn.Module:
        """The layer of this name, or this rank's shard of it."""
        module = self.model.get_submodule(name)
        shard = shard_of(module.get_parameter("weight"))
        if shard:
            self._shards[name] = shard
        return shard or module

    def add_product(self, *names: str) -> Product:
        """Register modules that no term changes, such as the head."""
        modules = list(map(self.own_linear, names))
        if len(modules) > 1 and not _can_fuse(modules):
            return partial(self._side_by_side, [self.add_product(name) for name in names])
        product = self.kernels.product(modules)
        first = 0
        for name, module in zip(names, modules, strict=True):
            columns = slice(first, first + linear_shape(module)[1])
            first = columns.stop
            if isinstance(product, QuantizedWeights):
                hand_over(module.get_parameter("weight"), partial(product.quantized, columns))
            elif isinstance(product, PackedWeights) and not self._is_tied(module):
                is_transposed = isinstance(module, Conv1D)
                self._unpackers[f"{name}.weight"] = partial(
                    _unpacked, product, columns, is_transposed
                )
            elif is_unquantized(module) and name not in self._shards:
                # The kernels may have moved its weight beside the others.
                for view in (self._base, *self._views):
                    view.get_submodule(name).weight.data = module.weight.data
        return product

    def add_linear(self, *names: str) -> Linear:
        shapes = [linear_shape(self.own_linear(name)) for name in names]
        inputs, widths = zip(*shapes, strict=True)
        product = self.add_product(*names)
        linear = Linear(
            index=self._count(),
            names=names,
            inputs=inputs[0],
            widths=widths,
            product=product,
            shards=[self._shards[name] for name in names if name in self._shards],
        )
        self._linears.append(linear)
        return linear

    def add_terms(self, name: str, inputs: int, outputs: int) -> Projection:
        """For a product that is computed elsewhere, as a router's. The kernels apply its terms."""
        linear = Projection(index=self._count(), names=[name], inputs=inputs, widths=[outputs])
        self._linears.append(linear)
        return linear

    def add_experts(self, module_name: str, weight_name: str) -> ExpertLinear:
        module = self.model.get_submodule(module_name)
        name = f"{module_name}.{weight_name}"
        weight = module.get_parameter(weight_name).data
        bias = getattr(module, f"{weight_name}_bias", None)
        is_transposed = stores_inputs_first(module)
        shard = shard_of(weight)
        if shard:
            self._shards[name] = shard
            weight, bias, is_transposed = shard.weight.data, shard.bias, False
        if is_transposed:
            weight = weight.mT
        linear = self.add_stack(name, ExpertWeights(weight, bias))
        if isinstance(linear.weights, QuantizedWeights):
            hand_over(weight, partial(linear.weights.quantized, slice(None)))
        elif isinstance(linear.weights, PackedWeights):
            self._unpackers[name] = partial(_unpacked, linear.weights, slice(None), is_transposed)
        return linear

    def add_stack(self, name: str, stacked: ExpertWeights) -> ExpertLinear:
        count, outputs, inputs = stacked.weight.shape
        linear = ExpertLinear(
            index=self._count(),
            names=[name],
            inputs=inputs,
            widths=[outputs],
            stack=(count,),
            shards=[self._shards[name]] if name in self._shards else [],
            weights=self.kernels.stack(stacked),
        )
        self._linears.append(linear)
        return linear

    def add_rewrite(self, name: str, rewrite: Rewrite) -> None:
        """For a module that is never called, since other products stand for it."""
        self._rewrites[name] = rewrite

    def refuse_changes_to(self, name: str) -> None:
        """For a module whose weights a hook has read once, for all adapters."""
        self.add_rewrite(name, lambda change: {})

    def add_norm(self, name: str, epsilon: float, offset: float = 0) -> Norm:
        """If the module has no weight, neither has the Norm."""
        saved = getattr(self.model.get_submodule(name), "weight", None)
        weight = torch.empty(0) if saved is None else saved.detach().float() + offset
        self._norms[name] = Norm(self._count(), name, weight, epsilon, offset)
        return self._norms[name]

    @property
    def summary(self) -> str:
        """A hook that stops matching changes no answer, so only these counts would show it."""
        fused = sum(len(linear.names) > 1 for linear in self._linears)
        return f"{len(self._linears)} matmuls ({fused} of them fused) and {len(self._norms)} norms"

    def drop_packed_weights(self) -> None:
        """Free our own views' packed weights. The probe then shows that none is still read."""
        for view in self._views:
            for name in self._unpackers:
                if not shard_of(view.get_parameter(name)):
                    drop_weight(view, name)

    @on_every_rank
    def take_over_weights(self) -> None:
        """Free the base's packed weights, so that the kernels hold the only copy."""
        for name, unpack in self._unpackers.items():
            shard = shard_of(self._base.get_parameter(name))
            if shard:
                hand_over_weight(shard, "weight", unpack)
            else:
                hand_over_weight(self._base, name, unpack)

    def project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
        if not linear.shards:
            return self._project(x, linear, batch)
        shard = linear.shards[0]
        self.kernels.synchronize()
        out = self._project(shard.inputs(x), linear, batch)
        self.kernels.synchronize()
        return shard.outputs(out)

    def _project(self, x: Tensor, linear: Linear, batch: Batch) -> Tensor:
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

    def run_peft_layers(self, name: str, x: Tensor, out: Tensor, batch: Batch) -> None:
        """Overwrite `out` for the tokens whose adapter has a layer of its own for this module.

        Both are [1, tokens, ...].
        """
        for segment in batch.segments:
            if name in segment.adapter.layers:
                self.kernels.synchronize()
                inputs = self.as_peft_takes_it(x[:, segment.tokens])
                out[:, segment.tokens] = segment.adapter.layers[name](inputs)

    def as_peft_takes_it(self, x: Tensor) -> Tensor:
        return x.to(self.kernels.model_dtype) if x.is_floating_point() else x

    def pack(self, adapter: LoweredAdapter) -> PackedAdapter:
        """The slow part of bringing an adapter to the device. Any thread may do it."""
        if isinstance(adapter, PackedAdapter):
            return adapter
        return self.ranks.mirror(self._pack, adapter)

    def _pack(self, adapter: LoweredAdapter) -> PackedAdapter:
        other_linears = self._own_changes(adapter)
        changes = {}
        for linear in self._linears:
            parts = [self._take_change(other_linears, name, linear) for name in linear.names]
            if any(parts):
                changes[linear] = parts
        other_norms = dict(adapter.norms)
        norm_weights = {
            norm.index: other_norms.pop(name)["weight"].float().view_as(norm.weight) + norm.offset
            for name, norm in self._norms.items()
            if name in adapter.norms
        }
        buffer, terms = pack_terms(changes, norm_weights, self.kernels)
        # What is left must be a scaling of the input of one part of a product, as IA3 may have.
        for name, change in other_linears.items():
            if change.scale_in is None:
                raise UnsupportedError(f"it changes {name}, which the kernels do not compute")
        rest = replace(adapter, linears=other_linears, norms=other_norms)
        return PackedAdapter(**vars(rest), buffer=buffer, terms=terms)

    def to_device(self, adapter: LoweredAdapter) -> DeviceAdapter:
        packed = self.pack(adapter)
        device = self.kernels.device
        terms = packed.terms
        if packed.buffer.device != device:
            buffer = packed.buffer.to(device, non_blocking=True)
            terms = {index: term.within(buffer) for index, term in terms.items()}
        rows = [terms[i].table_row() if i in terms else _NO_TERM for i in range(self._count())]
        layers = dict(packed.layers)
        layers |= {name: self._scaling_layer(name, each) for name, each in packed.linears.items()}
        layers |= {name: self._norm_layer(name, each) for name, each in packed.norms.items()}
        for name in layers.keys() & self._shards.keys():
            layers[name] = own_layer(layers[name], self._shards[name])
        head = packed.head
        return DeviceAdapter(
            vocabulary_size=packed.vocabulary_size,
            terms=terms,
            table=upload(array("q", chain(*rows)), device).view(-1, COLUMNS),
            largest_rank=max((term.rank for term in terms.values()), default=0),
            scales_inputs=any(term.scale_in is not None for term in terms.values()),
            layers=layers,
            embedding=packed.embedding and _moved(packed.embedding, device),
            head=head and _moved(replace(head, rows=head.rows[:0]), device),
            head_rows=self._rows_product(head) if head and len(head.ids) else None,
            prompt=None if packed.prompt is None else packed.prompt.to(device),
            prefix=None if packed.prefix is None else packed.prefix.to(device),
        )

    def _own_changes(self, adapter: LoweredAdapter) -> dict[str, LinearChange]:
        """As this rank's products take them."""
        changes = dict(adapter.linears)
        for name in changes.keys() & self._shards.keys():
            changes[name] = own_change(changes[name], self._shards[name])
        layers = adapter.layers if isinstance(adapter, SegmentedAdapter) else {}
        for name, rewrite in self._rewrites.items():
            if name in layers or (name in changes and adapter.invocation):
                raise UnsupportedError(
                    f"it changes {name}, which the kernels compute in another way"
                )
            if name in changes:
                changes |= rewrite(changes.pop(name))
        return changes

    def _side_by_side(self, products: list[Product], x: Tensor) -> Tensor:
        outputs = [product(x) for product in products]
        self.kernels.synchronize()
        return torch.cat(outputs, dim=1)

    def _count(self) -> int:
        return len(self._linears) + len(self._norms)

    def _is_tied(self, module: nn.Module) -> bool:
        """Tokens are looked up in the embedding's own layout, so that copy must stay."""
        embedding = token_embedding(self.model).weight
        return bool(module.get_parameter("weight").data_ptr() == embedding.data_ptr())

    @staticmethod
    def _take_change(
        changes: dict[str, LinearChange], name: str, linear: Projection
    ) -> LinearChange | None:
        """The parts of a product share their input, so one of several cannot scale it."""
        if name not in changes or (len(linear.names) > 1 and changes[name].scale_in is not None):
            return None
        return changes.pop(name)

    def _scaling_layer(self, name: str, change: LinearChange) -> Layer:
        module = with_weights(self._base.get_submodule(name))
        scale = cast(Tensor, change.scale_in).to(self.kernels.device)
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


def _can_fuse(modules: list[nn.Module]) -> bool:
    """Quantized layers may differ in their bits, their groups or the order of their inputs."""
    has_packed = any(isinstance(module.weight, QuantizedParameter) for module in modules)
    return not has_packed or joined_weight(modules) is not None


def _unpacked(weights: PackedWeights, columns: slice, is_transposed: bool) -> Tensor:
    weight = weights.unpack(columns)
    return weight.mT if is_transposed else weight


def _moved(change: TokenChange, device: torch.device) -> TokenChange:
    tensors = {key: value.to(device) for key, value in vars(change).items() if value is not None}
    return replace(change, **tensors)
