"""Which format a base is served in, and what its weights then take."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.base.experts import expert_weights, stacked_experts, stores_inputs_first
from serve_app.base.linears import inner_linears
from serve_app.base.quantized import bitsandbytes, rounding
from serve_app.base.quantized.awq import Awq
from serve_app.base.quantized.bitsandbytes import BitsAndBytes
from serve_app.base.quantized.compressed_tensors import CompressedTensors
from serve_app.base.quantized.format import Format, FormatError, Layout, unsupported
from serve_app.base.quantized.fp8 import Fp8
from serve_app.base.quantized.gptq import Gptq
from serve_app.base.quantized.rounding import Rounding
from serve_app.base.quantized.weight import Coding
from serve_app.base.towers import backbone_of, is_wrapper
from serve_app.errors import summary

_LEAST_GROUP = 8
_KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second


class Mxfp4(Format):
    """gpt-oss's experts. transformers computes them on a GPU, and unpacks them on a CPU."""

    name = "mxfp4"
    marks = ("_blocks",)

    def layout(self, layer: str) -> Layout | None:
        return Layout(Coding.TABLE4, group=32, scale_bytes=1) if ".experts." in layer else None


_SAVED: dict[str, Callable[[Mapping[str, Any]], Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": lambda config: BitsAndBytes("4bit" if config.get("load_in_4bit") else "8bit"),
    "mxfp4": lambda _: Mxfp4(),
}


def quantization_config_in(*configs: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of the first config which has one. It is empty for an unquantized model."""
    return next(filter(None, (config.get(key) for config in configs for key in _KEYS)), {})


def saved_format(config: PreTrainedConfig) -> Format | None:
    """Raises FormatError for a scheme that is not supported."""
    saved = quantization_config_in(vars(config), vars(config.get_text_config()))
    if not saved:
        return None
    method = str(saved.get("quant_method") or saved.get("quant_algo") or "no quant_method").lower()
    if saved.get("load_in_4bit") or saved.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _SAVED:
        raise unsupported(repr(method))
    try:
        return _SAVED[method](saved)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"has a damaged quantization_config ({summary(error)})") from error


def forget_saved_format(config: PreTrainedConfig) -> None:
    for holder in (config, config.get_text_config()):
        for key in _KEYS:
            vars(holder).pop(key, None)


def wanted_format(setting: str | None) -> Format | None:
    if setting in rounding.LAYOUTS:
        return Rounding(setting)
    return BitsAndBytes(setting) if setting in bitsandbytes.LAYOUTS else None


def layouts_in(model: PreTrainedModel, form: Format) -> dict[str, Layout]:
    """Those of the quantized weights, by their names. `model` may be on the meta device."""
    inside = set((backbone_of(model) if is_wrapper(model.config) else model).modules())
    linears = [name for name, module in inner_linears(model).items() if module in inside]
    layouts = {f"{name}.weight": form.layout(name) for name in linears}
    if not isinstance(form, BitsAndBytes):
        for name, module in stacked_experts(model).items():
            for key, weight in expert_weights(module).items():
                # A checkpoint's config names each expert's own layers.
                layers = (
                    f"{name}.{index}.{key.removeprefix('gate_')}" for index in range(len(weight))
                )
                found = set(map(form.layout, layers))
                layouts[f"{name}.{key}"] = found.pop() if len(found) == 1 else None
    return {
        name: layout
        for name, layout in layouts.items()
        if layout and with_inputs_last(model, name).shape[-1] % _LEAST_GROUP == 0
    }


def has_inputs_first(model: nn.Module, name: str) -> bool:
    """Whether the parameter of this name is [..., inputs, outputs]."""
    module = model.get_submodule(name.rpartition(".")[0])
    return isinstance(module, Conv1D) or stores_inputs_first(module)


def with_inputs_last(model: nn.Module, name: str) -> Any:
    weight = model.get_parameter(name)
    return weight.mT if has_inputs_first(model, name) else weight


def planned_bytes(model: PreTrainedModel, form: Format | None) -> dict[str, int]:
    """What each parameter will take, by its name. `model` may be on the meta device."""
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    if form:
        for name, layout in layouts_in(model, form).items():
            sizes[name] = layout.nbytes(with_inputs_last(model, name).shape)
    return sizes
