"""Have transformers load a model in its format. Packed weights come one at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, Mxfp4Config, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from serve_app.base.experts import weights_its_inputs
from serve_app.base.lazy import held_bytes, is_packed, weight_bytes
from serve_app.base.quantized import bitsandbytes
from serve_app.base.quantized.bitsandbytes import BitsAndBytes
from serve_app.base.quantized.checkpoint import OF_ACTIVATIONS, stack_llama4s_experts, state_dict_of
from serve_app.base.quantized.choice import Mxfp4, forget_saved_format, saved_format, wanted_format
from serve_app.base.quantized.format import Format, FormatError, SavedFormat
from serve_app.base.quantized.quantizer import PackedConfig
from serve_app.base.quantized.rounding import Rounding
from serve_app.base.report import saved_tensor_names
from serve_app.base.towers import auto_class
from serve_app.files.locate import Artifact
from serve_app.findings import Code, Finding
from serve_app.private.bitsandbytes import settle_quantized_layers

_SURE_MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")

Loaded = tuple[PreTrainedModel, dict[str, Any]]
"""With transformers' report of the weights that were missing or unused."""


def choose_format(
    config: PreTrainedConfig, artifact: Artifact, setting: str | None
) -> tuple[Format | None, list[Finding]]:
    """Weights that were saved quantized say how themselves, whatever the `setting` is."""
    saved = saved_format(config)
    names = saved_tensor_names(artifact)
    if saved is None:
        marked = [name for name in names if name.endswith(_SURE_MARKS)]
        if marked:
            raise FormatError(
                f"has {marked[0]}, so it is quantized, but its config.json has no "
                "quantization_config. If a quantize_config.json lies beside it, copy that in, "
                "with its quant_method"
            )
        return wanted_format(setting), []
    marks = (*saved.marks, *_SURE_MARKS)
    if any(name.endswith(marks) or OF_ACTIVATIONS.search(name) for name in names):
        return saved, []
    # Merging an adapter makes the weights whole again, and may leave the config as it was.
    forget_saved_format(config)
    message = (
        f"{artifact.name} has a quantization_config, but its weights are whole. They are "
        "served as they are."
    )
    return wanted_format(setting), [Finding(Code.STALE_FILE, message)]


def load_model(
    folder: Path, artifact: Artifact, config: PreTrainedConfig, form: Format | None, **options: Any
) -> Loaded:
    """`folder` shows only the files of `artifact`. `options` are those of `from_pretrained`."""
    device = "cpu" if options["device_map"] == {"": "cpu"} else "cuda:0"
    if isinstance(form, SavedFormat):
        return _load_packed(artifact, config, form, device, **options)
    # On a CPU, packed MXFP4 experts would need a kernel from the hub, and take no adapter.
    unpacks = isinstance(form, Mxfp4) and device == "cpu"
    if unpacks:
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif isinstance(form, Rounding):
        options["quantization_config"] = PackedConfig(form)
    elif isinstance(form, BitsAndBytes) and not saved_format(config):
        options["quantization_config"] = form.config(options["dtype"])
    model, report = auto_class(config).from_pretrained(folder, config=config, **options)
    settle_quantized_layers(model)
    bitsandbytes.set_compute_dtype(model, options["dtype"])
    if unpacks:
        model.to(options["dtype"])  # it is unpacked to bfloat16, whichever dtype was asked for
    return model, report


def unquantized_experts(model: PreTrainedModel, form: Format | None) -> Iterator[Finding]:
    stacked = [p for name, p in model.named_parameters() if p.ndim == 3 and "experts" in name]
    plain = [each for each in stacked if not is_packed(each)]
    if not plain or form is None or isinstance(form, Mxfp4):
        return
    cause = "Experts stay packed only if all of a layer's are quantized alike"
    if isinstance(form, BitsAndBytes):
        cause = "Unlike `quantization: int4`, bitsandbytes does not quantize stacked experts"
    share = sum(map(held_bytes, plain)) / weight_bytes(model)
    message = f"{cause}, so {share:.0%} of this model's bytes are unquantized experts."
    yield Finding(Code.UNQUANTIZED_EXPERTS, message)


def _load_packed(
    artifact: Artifact, config: PreTrainedConfig, form: SavedFormat, device: str, **options: Any
) -> Loaded:
    forget_saved_format(config)  # or transformers would ask for that format's library
    with torch.device("meta"):
        trust = options["trust_remote_code"]
        empty = auto_class(config).from_config(config, trust_remote_code=trust)
    names = [name for name, module in empty.named_modules() if isinstance(module, Conv1D)]
    transposed = {*names, *(name.removeprefix(f"{empty.base_model_prefix}.") for name in names)}
    with ExitStack() as cleanup:
        weights = state_dict_of(artifact.weight_files, form, transposed, device, cleanup)
        if any(map(weights_its_inputs, empty.modules())):
            stack_llama4s_experts(weights)
        model, report = type(empty).from_pretrained(
            None,
            config=empty.config,
            state_dict=weights,
            quantization_config=PackedConfig(form),
            **options,
        )
    with suppress(OSError):  # without that file it follows from the config
        model.generation_config = GenerationConfig.from_pretrained(artifact.folder)
    return model, report
