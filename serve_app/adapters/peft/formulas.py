"""The PEFT layers that the batched kernels can compute, each as a LinearChange.

A method needs a formula here only if calling PEFT's own layer is too slow or unsafe.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.adalora.layer import AdaLoraLayer
from peft.tuners.ia3.layer import IA3Layer
from peft.tuners.loha.layer import LoHaLayer
from peft.tuners.lokr.layer import LoKrLayer
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from peft.tuners.lora.variants import ALoraLinearVariant, DoraLinearVariant
from peft.tuners.paca.layer import PacaLayer
from peft.tuners.vera.layer import VeraLayer
from torch import Tensor
from torch.nn.functional import one_hot

from serve_app.adapters.adapter import LinearChange
from serve_app.base.experts import stores_inputs_first
from serve_app.base.linears import linear_shape, weight_matrix
from serve_app.errors import LoadError
from serve_app.private.peft import has_swapped_features

NAME = "default"
"""What PEFT calls a model's only adapter."""
_SMALL_TERM = 2**19  # values


def linear_change(layer: Any) -> LinearChange | None:
    """What `layer` does on top of its own base layer, or None if there is no formula for it."""
    if isinstance(layer, AdaLoraLayer):
        scale = layer.scaling[NAME] / (layer.ranknum[NAME] + 1e-5)
        a = layer.lora_A[NAME].float() * layer.lora_E[NAME]
        return LinearChange(a, layer.lora_B[NAME].float() * scale)
    if isinstance(layer, LoraLayer):
        return _lora(layer)
    if isinstance(layer, IA3Layer):
        scale = layer.ia3_l[NAME].float().flatten()
        return LinearChange(**{"scale_in" if layer.is_feedforward else "scale_out": scale})
    if isinstance(layer, VeraLayer):
        inputs, outputs = linear_shape(layer.get_base_layer())
        a = layer.vera_lambda_d[NAME].float()[:, None] * layer.vera_A[NAME][:, :inputs]
        b = layer.vera_lambda_b[NAME].float()[:, None] * layer.vera_B[NAME][:outputs]
        return LinearChange(a, b)
    if isinstance(layer, LoHaLayer):
        return _loha(layer)
    if isinstance(layer, LoKrLayer):
        return _lokr(layer)
    if isinstance(layer, PacaLayer):  # PEFT's layer writes into the shared weight at each call
        picks = one_hot(layer.paca_indices[NAME].long(), linear_shape(layer.get_base_layer())[0])
        return LinearChange(picks.float(), layer.paca_delta[NAME].float() * layer.scaling[NAME])
    return None


def _lora(layer: Any) -> LinearChange | None:
    variant = type(layer.lora_variant[NAME]) if NAME in layer.lora_variant else None
    if variant not in (None, ALoraLinearVariant, DoraLinearVariant):
        return None
    if isinstance(layer, ParamWrapper) and layer.base_layer is not layer.get_base_layer():
        return None  # several parameters of one module are targeted
    down = layer.lora_A[NAME]
    up = layer.lora_B[NAME]
    scale = layer.scaling[NAME]
    a = down.weight.float()
    b = up.weight.float() * scale
    if variant is not DoraLinearVariant:
        return LinearChange(a, b, shift=None if up.bias is None else up.bias.float() * scale)
    return dora_change(a, b, layer.lora_magnitude_vector[NAME].weight, layer.get_base_layer())


def dora_change(a: Tensor, b: Tensor, magnitudes: Tensor, base: Any) -> LinearChange:
    """`b` has been scaled. `base` is the linear layer, with its real weight."""
    weight = weight_matrix(base)
    a = a.to(weight.device, torch.float32)
    b = b.to(weight.device, torch.float32)
    lengths = torch.addmm(weight.float(), b, a).norm(dim=1)
    if not lengths.all():
        raise LoadError("The DoRA would divide by 0, since a row of a merged weight is all zeros.")
    scale_out = magnitudes.to(lengths) / lengths
    # DoRA does not scale the bias, so the shift takes that back.
    shift = None if base.bias is None else (1 - scale_out) * base.bias
    return LinearChange(a, b, scale_out=scale_out, shift=shift)


def _loha(layer: Any) -> LinearChange | None:
    """The elementwise product of two terms is a term with a rank for each pair of their ranks."""
    if not _is_worth_a_term(layer, layer.r[NAME] ** 2):
        return None
    a = layer.hada_w1_b[NAME].float()[:, None] * layer.hada_w2_b[NAME]
    b = layer.hada_w1_a[NAME].float()[:, :, None] * layer.hada_w2_a[NAME][:, None]
    return LinearChange(a.flatten(0, 1), b.flatten(1) * layer.scaling[NAME])


def _lokr(layer: Any) -> LinearChange | None:
    """kron(w, u @ v) = kron(identity, u) @ kron(w, v), where the second factor has a low rank."""
    if NAME in layer.lokr_w2:
        return None
    if NAME in layer.lokr_w1:
        w = layer.lokr_w1[NAME].float()
    else:
        w = layer.lokr_w1_a[NAME].float() @ layer.lokr_w1_b[NAME].float()
    u = layer.lokr_w2_a[NAME].float() * layer.scaling[NAME]
    v = layer.lokr_w2_b[NAME].float()
    if not _is_worth_a_term(layer, min(w.shape) * len(v)):
        return None
    identity = torch.eye(min(w.shape), device=w.device)
    if len(w) == len(identity):
        return LinearChange(torch.kron(w, v), torch.kron(identity, u))
    return LinearChange(torch.kron(identity, v), torch.kron(w, u))


def _is_worth_a_term(layer: Any, rank: int) -> bool:
    """A term saves rebuilding a matrix in each step, but takes more memory than the factors."""
    inputs, outputs = linear_shape(layer.get_base_layer())
    most_values = max(_SMALL_TERM, inputs * outputs // 8)
    return rank < min(inputs, outputs) and rank * (inputs + outputs) <= most_values


@dataclass(frozen=True)
class ExpertFactors:
    """How PEFT folds the experts into a LoRA's A and B: outermost in A, and innermost in B."""

    experts: int
    a_faces_outputs: bool

    def change(self, a: Tensor, b: Tensor, scale: float) -> LinearChange:
        a = a.unflatten(0, (self.experts, -1))
        b = (b.float() * scale).unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return LinearChange(b.mT, a.mT) if self.a_faces_outputs else LinearChange(a, b)


def expert_factors(layer: ParamWrapper) -> ExpertFactors:
    """PEFT takes Llama 4's weights to have their inputs last, though they come first."""
    is_mistaken = has_swapped_features(layer) and stores_inputs_first(layer.get_base_layer())
    return ExpertFactors(layer.num_experts, a_faces_outputs=is_mistaken)


def with_bias(change: LinearChange, difference: Tensor) -> LinearChange:
    """`change`, for a base layer whose bias is larger by `difference`."""
    shift = difference if change.scale_out is None else difference * change.scale_out
    return replace(change, shift=shift if change.shift is None else change.shift + shift)


def with_weight(change: LinearChange, original: Tensor, loaded: Tensor) -> LinearChange | None:
    """`change`, for a base layer whose weight was rewritten from `original` to `loaded`.

    PiSSA and OLoRA subtract a term of the adapter's own rank, which is appended to the adapter's.
    Returns None if the rewrite is of any other kind.
    """
    if change.a is None or change.b is None:
        return None
    difference = loaded.float() - original.float()
    rank = len(change.a)
    # A randomized SVD. torch.svd_lowrank draws from the global generator, so replicas would differ.
    generator = torch.Generator("cpu").manual_seed(0)
    sketch = torch.randn(difference.shape[1], rank + 8, generator=generator, device="cpu")
    basis = torch.linalg.qr(difference @ sketch.to(difference.device)).Q
    basis = torch.linalg.qr(difference @ torch.linalg.qr(difference.T @ basis).Q).Q
    left, values, right = torch.linalg.svd(basis.T @ difference, full_matrices=False)
    a = right[:rank]
    b = basis @ left[:, :rank] * values[:rank]
    rounding = max(torch.finfo(loaded.dtype).eps, 1e-5) * original.float().norm()
    if not (difference - b @ a).norm() <= rounding:
        return None
    # The two terms are large and nearly cancel. That must happen now, and not in 16 bits.
    basis, mixing = torch.linalg.qr(torch.cat([change.b, b], dim=1))
    return replace(change, a=mixing @ torch.cat([change.a, a]), b=basis)
