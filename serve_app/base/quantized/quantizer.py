"""Our part in transformers' loading: the room that packed weights need, and rounding."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from serve_app.base.experts import is_stacked, stores_inputs_first
from serve_app.base.linears import is_linear
from serve_app.base.quantized.choice import has_inputs_first, layouts_in, planned_bytes
from serve_app.base.quantized.format import Format, Layout
from serve_app.base.quantized.parameter import QuantizedParameter
from serve_app.base.quantized.rounding import Rounding, rounded
from serve_app.base.quantized.weight import transposed

_METHOD = "peft-serve"


class PackedConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As a `quantization_config`, it selects our quantizer."""

    def __init__(self, form: Format) -> None:
        self.quant_method = _METHOD
        self.form = form

    def to_dict(self) -> dict[str, str]:
        return {"quant_method": _METHOD, "format": self.form.name}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False

    def preprocess_model(self, model: PreTrainedModel, **_: Any) -> None:
        form = self.quantization_config.form
        self._sizes = planned_bytes(model, form)
        self._to_round = layouts_in(model, form) if isinstance(form, Rounding) else {}

    def param_element_size(self, model: PreTrainedModel, name: str, parameter: Tensor) -> float:
        return self._sizes.get(name, parameter.nbytes) / max(parameter.numel(), 1)

    def param_needs_quantization(self, model: PreTrainedModel, name: str, **_: Any) -> bool:
        return name in self._to_round

    def get_quantize_ops(self) -> ConversionOps:
        return _Round(self._to_round)

    def postprocess_model(self, model: PreTrainedModel, **_: Any) -> None:
        """From here on it is a plain model to transformers and PEFT."""
        self.remove_quantization_config(model)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                if not isinstance(parameter, QuantizedParameter):
                    continue
                if is_stacked(module):
                    group_by_inputs(parameter, stores_inputs_first(module))
                elif not is_linear(module):  # no kernel reads a packed embedding or router
                    parameter.data = parameter.unpack()

    def is_serializable(self) -> bool:
        return False


def group_by_inputs(experts: QuantizedParameter, has_inputs_first: bool) -> None:
    """Experts that were saved stacked were read as if their inputs came last."""
    by_outputs = (experts if has_inputs_first else experts.transposed()).packed()
    by_inputs = transposed(by_outputs) if by_outputs else None
    if by_inputs:
        turned = QuantizedParameter.of(by_inputs, experts.dtype)
        experts.data = turned.transposed() if has_inputs_first else turned


class _Round(ConversionOps):  # type: ignore[misc]
    def __init__(self, layouts: dict[str, Layout]) -> None:
        self._layouts = layouts

    def convert(self, tensors: dict[str, Any], model: PreTrainedModel, **_: Any) -> object:
        return {name: self._rounded(name, each, model) for name, each in tensors.items()}

    def _rounded(self, name: str, given: Tensor | list[Tensor], model: PreTrainedModel) -> Tensor:
        weight = given[0] if isinstance(given, list) else given
        if name not in self._layouts:
            return weight
        if weight.shape != model.get_parameter(name).shape or not weight.isfinite().all():
            raise ValueError(f"{name} does not fit the config, or holds NaN or infinity")
        layout = self._layouts[name]
        if has_inputs_first(model, name):
            return QuantizedParameter.of(rounded(weight.mT, layout), weight.dtype).transposed()
        return QuantizedParameter.of(rounded(weight, layout), weight.dtype)
