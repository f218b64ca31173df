"""The modules of the base that adapters can change, and how each adapter's tokens pass them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, Layer, LinearChange, TokenChange
from serve_app.base.linears import is_unquantized, linear_shape
from serve_app.base.views import make_view
from serve_app.engine.kernels.plain.kernels import Kernels
from serve_app.engine.kernels.weights import (
    COLUMNS,
    DeviceAdapter,
    Linear,
    Norm,
    Product,
    Term,
    with_slack,
)
from serve_app.engine.model.batch import Batch


class AdaptableModules:
    """A decoder registers its linears and norms here, and then runs them through here."""

    def __init__(self, model: PreTrainedModel, kernels: Kernels) -> None:
        self._base, self.model = model, make_view(model)
        self.kernels = kernels
        self._linears: list[Linear] = []
        self._norms: dict[str, Norm] = {}

    def add_linear(self, *names: str) -> Linear:
        modules = [self.model.get_submodule(name) for name in names]
        inputs, widths = zip(*map(linear_shape, modules), strict=True)
        linear = Linear(self._count(), names, inputs[0], widths, self.kernels.product(modules))
        self._linears.append(linear)
        for name, module in zip(names, modules, strict=True):
            if is_unquantized(module):  # the kernels may have moved its weight beside the others
                self._base.get_submodule(name).weight.data = module.weight.data
        return linear

    def add_norm(self, name: str) -> Norm:
        module: Any = self.model.get_submodule(name)
        weight = module.weight.detach().float()
        self._norms[name] = Norm(self._count(), name, weight, module.variance_epsilon)
        return self._norms[name]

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
            if layer := segment.adapter.layers.get(name):
                self.kernels.synchronize()
                own = (*[slice(None)] * dim, segment.tokens)
                out[own] = layer(
                    x[own].to(self.kernels.model_dtype) if x.is_floating_point() else x[own]
                )

    def to_device(self, adapter: Adapter) -> DeviceAdapter:
        layers, terms = dict(adapter.layers), {}
        for linear in self._linears:
            changes = [adapter.linears.get(name) for name in linear.names]
            for part, change in enumerate(changes):
                # The parts of a product share their input, so one of them cannot scale it.
                if len(changes) > 1 and change and change.scale_in is not None:
                    layers[linear.names[part]] = self._scaling_layer(linear.names[part], change)
                    changes[part] = None
            if any(changes):
                terms[linear.index] = self._term(linear, [c or LinearChange() for c in changes])
        for name, module in adapter.norms.items():
            if norm := self._norms.get(name):
                weight = module.get_parameter("weight").float().view_as(norm.weight)
                terms[norm.index] = Term(scale_out=weight)
            else:
                layers[name] = module
        rows = [terms[i].table_row() if i in terms else [0] * COLUMNS for i in range(self._count())]
        head, device = adapter.head, self.kernels.device
        return DeviceAdapter(
            adapter.vocabulary_size,
            terms,
            torch.tensor(rows, device=device),
            largest_rank=max((term.rank for term in terms.values()), default=0),
            scales_inputs=any(term.scale_in is not None for term in terms.values()),
            layers=layers,
            embedding=adapter.embedding and _moved(adapter.embedding, device),
            head=head and _moved(replace(head, rows=head.rows[:0]), device),
            head_rows=self._rows_product(head) if head and len(head.ids) else None,
            prompt=None if adapter.prompt is None else adapter.prompt.to(device),
            prefix=None if adapter.prefix is None else adapter.prefix.to(device),
            classifier=adapter.classifier and adapter.classifier.to(device),
        )

    def _count(self) -> int:
        return len(self._linears) + len(self._norms)

    def _term(self, linear: Linear, changes: Sequence[LinearChange]) -> Term:
        """Compiled kernels trust these shapes, so `view` checks every one of them."""
        dtype, device = self.kernels.model_dtype, self.kernels.device

        def joined(vectors: list[Tensor | None], widths: Sequence[int], absent: int) -> Any:
            if all(vector is None for vector in vectors):
                return None
            parts = [
                torch.full([width], absent) if vector is None else vector.view(width)
                for vector, width in zip(vectors, widths, strict=True)
            ]
            return torch.cat(parts).to(device, torch.float32)

        downs: list[Tensor] = []
        ups: list[Tensor | None] = []
        for change, width in zip(changes, linear.widths, strict=True):
            if change.a is None or change.b is None or not (rank := len(change.a)):
                ups.append(None)
            else:
                downs.append(change.a.view(rank, linear.inputs))
                ups.append(with_slack(change.b.view(width, rank).T, dtype, device))
        return Term(
            with_slack(torch.cat(downs).T, dtype, device) if downs else None,
            ups,
            joined([changes[0].scale_in], [linear.inputs], 1),
            joined([change.scale_out for change in changes], linear.widths, 1),
            joined([change.shift for change in changes], linear.widths, 0),
        )

    def _scaling_layer(self, name: str, change: Any) -> Layer:
        module, scale = self.model.get_submodule(name), change.scale_in.to(self.kernels.device)
        return lambda x: module((x * scale).to(x.dtype))

    def _rows_product(self, head: TokenChange) -> Product:
        module = nn.Linear(head.rows.shape[1], len(head.rows), bias=False, device="meta")
        module.weight = nn.Parameter(head.rows, requires_grad=False)
        if head.bias is not None:
            module.bias = nn.Parameter(head.bias, requires_grad=False)
        return self.kernels.product([module.to(self.kernels.device)])


def _moved(change: TokenChange, device: torch.device) -> TokenChange:
    tensors = {key: value.to(device) for key, value in vars(change).items() if value is not None}
    return replace(change, **tensors)
