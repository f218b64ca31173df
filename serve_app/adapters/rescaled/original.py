"""Compare a base with the model that it was made from, to find how each layer was rescaled."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.adapters.tensor_names import map_tensors
from serve_app.base.linears import inner_linears, weight_matrix
from serve_app.base.packed import with_weights
from serve_app.base.report import read_tensor, saved_tensor_names
from serve_app.errors import UnsupportedError
from serve_app.files.locate import Artifact

_ROUNDING = 2**-6  # of a copy in another 16-bit dtype
_SAMPLE_TOKENS = 256
_SPREAD_BY_ROUNDING = 0.05  # of estimated scales whose true values are all 1
_FITTING_ROUNDS = 6
_AS_GOOD = 1.05  # times the least squared error
_MOST_ERROR = 0.4**2  # of the weight's squares. Rounding to 4 bits leaves about 0.1 ** 2.


@dataclass(frozen=True)
class Scales:
    """The base's weight is the original's, with its lines and its columns multiplied by these."""

    of_outputs: Tensor
    of_inputs: Tensor


@dataclass(frozen=True)
class NormChange:
    """A norm's outputs are `factors` times the original's."""

    factors: Tensor
    offset: float
    """What it adds to its weight. Gemma's adds 1."""


class Original:
    """Its tensors are read one at a time, when an adapter needs them."""

    def __init__(self, artifact: Artifact, base: PreTrainedModel) -> None:
        self._base = base
        files = saved_tensor_names(artifact)
        names = map_tensors(dict.fromkeys(files, torch.ones(1)), base).names
        self._places = {name: (files[saved], saved) for saved, name in names.items()}
        self._scales: dict[str, Scales] = {}

    @cached_property
    def is_the_same_model(self) -> bool:
        """Quantizers leave the embeddings alone, and any training moves them."""
        embedding = self._base.get_input_embeddings()
        name = next(name for name, module in self._base.named_modules() if module is embedding)
        if f"{name}.weight" not in self._places:
            return False
        theirs = read_tensor(*self._places[f"{name}.weight"])
        return _is_close(theirs[:_SAMPLE_TOKENS], embedding.weight[:_SAMPLE_TOKENS])

    @cached_property
    def changed_norms(self) -> dict[str, NormChange]:
        changed = {}
        for name, module in self._base.named_modules():
            if "Norm" not in type(module).__name__ or f"{name}.weight" not in self._places:
                continue
            theirs = self._weight_of(name)
            if not _is_close(theirs, module.weight):
                offset = _offset_of(module)
                factors = _ratio(module.weight.float() + offset, theirs + offset)
                changed[name] = NormChange(factors, offset)
        return changed

    @cached_property
    def has_changed_linears(self) -> bool:
        """It may read the whole original, so it is asked only where no norm has changed."""
        for scales in map(self.scales_of, inner_linears(self._base)):
            if max(scales.of_inputs.std(), scales.of_outputs.std()) > _SPREAD_BY_ROUNDING:
                return True
        return False

    def scales_of(self, name: str) -> Scales:
        """Those of a linear layer. Raises UnsupportedError if scales do not explain its change."""
        if name not in self._scales:
            module = with_weights(self._base.get_submodule(name))
            ours = weight_matrix(module).float()
            theirs = self._weight_of(name)
            if isinstance(module, Conv1D):
                theirs = theirs.T
            if theirs.shape != ours.shape:
                raise UnsupportedError(f"{name} has another shape in the original")
            self._scales[name] = _Fit(ours, theirs).best(list(self._norms_before(name)), name)
        return self._scales[name]

    def _norms_before(self, name: str) -> Iterator[Tensor]:
        """The scales that a layer would take on, from each changed norm of its block."""
        for norm, change in self.changed_norms.items():
            if name.startswith(f"{norm.rpartition('.')[0]}."):
                yield _ratio(torch.ones_like(change.factors), change.factors)

    def _weight_of(self, module: str) -> Tensor:
        if f"{module}.weight" not in self._places:
            raise UnsupportedError(f"the original has no {module}")
        return read_tensor(*self._places[f"{module}.weight"]).to(self._base.device, torch.float32)


class _Fit:
    """Least squares for `ours` = of_outputs * `theirs` * of_inputs."""

    def __init__(self, ours: Tensor, theirs: Tensor) -> None:
        self._total = float(ours.square().sum())
        self._products = ours * theirs
        self._squares = theirs.square()

    def best(self, of_norms: list[Tensor], name: str) -> Scales:
        """Exact scales come first, since rounding makes an estimate a little wrong."""
        outputs, inputs = self._squares.shape
        same_outputs = self._squares.new_ones(outputs)
        known = [each for each in of_norms if len(each) == inputs]
        known.append(self._squares.new_ones(inputs))
        free = self._given_outputs(same_outputs)
        candidates = [Scales(same_outputs, each) for each in known]
        candidates += [*map(self._given_inputs, known), free]
        for _ in range(_FITTING_ROUNDS):
            free = self._given_outputs(self._given_inputs(free.of_inputs).of_outputs)
        least_error = self._error(free)
        if not least_error <= _MOST_ERROR * self._total:
            raise UnsupportedError(f"no scales turn the original's {name} into the base's")
        # Free scales also fit some of the rounding, and more of it in a small layer.
        allowed = least_error * (_AS_GOOD + 1 / outputs + 1 / inputs)
        return next((each for each in candidates if self._error(each) <= allowed), free)

    def _given_inputs(self, of_inputs: Tensor) -> Scales:
        return Scales(_ratio(self._products @ of_inputs, self._squares @ of_inputs**2), of_inputs)

    def _given_outputs(self, of_outputs: Tensor) -> Scales:
        of_inputs = _ratio(of_outputs @ self._products, of_outputs**2 @ self._squares)
        return Scales(of_outputs, of_inputs)

    def _error(self, scales: Scales) -> float:
        agreement = scales.of_outputs @ self._products @ scales.of_inputs
        size = scales.of_outputs**2 @ self._squares @ scales.of_inputs**2
        # The floor is what these sums can tell apart in float32.
        return max(self._total - 2 * float(agreement) + float(size), 1e-5 * self._total)


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    """Where either is 0 the scale cannot be known, and is taken to be 1."""
    return torch.where(above * below == 0, 1, above / below)


def _is_close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return torch.allclose(first.float().cpu(), second.float().cpu(), rtol=_ROUNDING, atol=1e-5)


def _offset_of(norm: Any) -> float:
    zeros = {name: torch.zeros_like(each) for name, each in norm.named_parameters()}
    x = torch.arange(len(norm.weight)).to(norm.weight)[None]
    return float(functional_call(norm, zeros, x).any())
