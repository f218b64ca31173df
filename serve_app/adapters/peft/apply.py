"""Apply an adapter of any PEFT method to a view of the base, and prove that all of it applied."""

import warnings
from dataclasses import dataclass

import torch
from peft import (
    PeftModel,
)
from transformers import PreTrainedModel

from serve_app.adapters.peft.filling import fill
from serve_app.adapters.peft.rewrites import parking_rewrites
from serve_app.adapters.peft.wrapping import WRONG_BASE, wrap
from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.tensor_names import TensorMap, map_tensors
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.errors import LoadError, summary


@dataclass(frozen=True)
class AppliedAdapter:
    model: PeftModel
    base: PreTrainedModel
    """The same model without the adapter."""
    tensor_map: TensorMap
    lost: list[str]
    """Saved tensors whose values the model does not hold after loading."""


def apply_adapter(adapter: SavedAdapter, base: PreTrainedModel) -> AppliedAdapter:
    """Raises LoadError unless every saved tensor has a place and every target is filled."""
    view = make_view(base)
    tensor_map = map_tensors(adapter.tensors, base)
    try:
        with CopyOnWrite(view), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            with parking_rewrites(view):
                model = wrap(adapter, view, tensor_map)
            lost = fill(model, adapter, tensor_map)
    except LoadError:
        raise
    except Exception as error:
        hint = f" {WRONG_BASE}" if "not found in the base model" in str(error) else ""
        raise LoadError(
            f"PEFT cannot apply the adapter in {adapter.folder}: {summary(error)}{hint}"
        ) from error
    return AppliedAdapter(model.eval().requires_grad_(False), base, tensor_map, lost)
