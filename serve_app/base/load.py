"""Load a full model onto its device, in its dtype, with every weight accounted for."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    BitsAndBytesConfig,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
)

from serve_app.base.leftovers import check_loading_report, saved_tensor_names
from serve_app.base.linears import settle_quantized_layers
from serve_app.base.towers import auto_class, remove_towers
from serve_app.errors import LoadError, listed, summary
from serve_app.files.locate import Artifact
from serve_app.files.sources import read_json
from serve_app.files.weight_files import WEIGHT_SUFFIXES

logger = logging.getLogger(__name__)

_WRAPPER_PREFIXES = {r"^(module\.|_orig_mod\.)+": ""}


def load_base(
    artifact: Artifact,
    gpus: int,
    dtype: str = "auto",
    quantization: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """With `gpus` above 1, accelerate spreads the layers over the visible cards."""
    with _without_other_weights(artifact) as folder, explaining_errors(artifact.folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        torch_dtype = choose_dtype(dtype, config.dtype, on_gpu=gpus > 0)
        _drop_a_stale_quantization_mark(config, artifact)
        unpacks = _unpacks_experts(config, gpus)
        model, report = auto_class(config).from_pretrained(
            folder,
            config=config,
            dtype=torch_dtype,
            device_map="auto" if gpus > 1 else {"": "cuda:0" if gpus else "cpu"},
            trust_remote_code=trust_remote_code,
            weights_only=True,
            key_mapping=_WRAPPER_PREFIXES,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **_quantization_arguments(quantization, config, torch_dtype, gpus),
        )
        _refuse_misfits(report, artifact.folder)
        if gpus > 1:
            _refuse_offloading(model)
        settle_quantized_layers(model)
        remove_towers(model.eval())
    check_loading_report(report, model, artifact)
    if quantization:
        _warn_of_unquantized_experts(model)
    if unpacks:
        model.to(torch_dtype)  # MXFP4 is unpacked to bfloat16, whichever dtype was asked for
    model.config.get_text_config().use_cache = model.generation_config.use_cache = True
    loaded: PreTrainedModel = model.requires_grad_(False)
    return loaded


def choose_dtype(wanted: str, saved: torch.dtype | None, on_gpu: bool) -> torch.dtype:
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if not on_gpu:  # float16 is many times slower than either on a CPU
        return torch.bfloat16 if saved == torch.bfloat16 else torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if saved != torch.float16 and native else torch.float16


def _saved_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    saved = getattr(config, "quantization_config", None)
    return saved if isinstance(saved, dict) else {}


def _unpacks_experts(config: PreTrainedConfig, gpus: int) -> bool:
    """On a CPU, packed MXFP4 experts would need a kernel from the hub, and take no adapter."""
    return not gpus and _saved_quantization(config).get("quant_method") == "mxfp4"


def _drop_a_stale_quantization_mark(config: PreTrainedConfig, artifact: Artifact) -> None:
    saved = _saved_quantization(config)
    if "group_size" in (getattr(config, "quantization", None) or ()):
        raise LoadError(
            f"{artifact.folder} is quantized in MLX's format, which transformers cannot read. Use "
            "the unquantized model, or save one with `mlx_lm.fuse --dequantize`."
        )
    if not (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
        return
    if not any(name.endswith(("absmax", "SCB")) for name in saved_tensor_names(artifact)):
        logger.warning(
            "%s has a quantization_config, but its weights are whole. It is served as they are.",
            artifact.folder,
        )
        del config.quantization_config


def _quantization_arguments(
    quantization: str | None, config: PreTrainedConfig, dtype: torch.dtype, gpus: int
) -> dict[str, Any]:
    if _unpacks_experts(config, gpus):
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if quantization is None or getattr(config, "quantization_config", None):
        return {}  # weights that were saved quantized say how themselves
    if quantization == "8bit":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": four_bit}


def _refuse_offloading(model: PreTrainedModel) -> None:
    """PEFT leaves an adapter's tensors empty on an offloaded layer, which gives NaN."""
    places = getattr(model, "hf_device_map", None) or {}
    if offloaded := [name or "all" for name, place in places.items() if place in ("cpu", "disk")]:
        raise LoadError(
            f"The model does not fit its GPUs: {listed(offloaded, 3)} would be offloaded. Set "
            "`quantization: 4bit`, or raise `num_gpus`."
        )


def _warn_of_unquantized_experts(model: PreTrainedModel) -> None:
    experts = sum(
        p.nbytes for name, p in model.named_parameters() if p.ndim == 3 and "experts" in name
    )
    if experts:
        logger.warning(
            "bitsandbytes does not quantize stacked experts, so %.0f%% of this model's bytes stay "
            "as they are.",
            100 * experts / model.get_memory_footprint(),
        )


def _refuse_misfits(report: dict[str, Any], folder: Path) -> None:
    if misfits := report["mismatched_keys"]:
        shapes = [f"{name} is {list(saved)}, not {list(built)}" for name, saved, built in misfits]
        raise LoadError(
            f"The weights in {folder} do not fit its config.json: {listed(shapes, 2)}. Empty "
            "tensors come from DeepSpeed ZeRO-3: rebuild the weights with zero_to_fp32.py. "
            "Otherwise use the config.json that was saved with them."
        )


@contextmanager
def _without_other_weights(artifact: Artifact) -> Iterator[Path]:
    """transformers would apply an adapter beside the model, and prefer a stale single file."""
    used = {file.name for file in artifact.weight_files}
    files = list(artifact.folder.iterdir())
    hidden = [
        file
        for file in files
        if file.name.startswith("adapter_")
        or (file.name.endswith(WEIGHT_SUFFIXES) and file.name not in used)
    ]
    if not any(file.name.startswith(("adapter_", "model.safetensors")) for file in hidden):
        yield artifact.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in set(files) - set(hidden):
            Path(links, file.name).symlink_to(file.resolve())
        yield Path(links)


@contextmanager
def explaining_errors(folder: Path) -> Iterator[None]:
    """Turn what transformers raises while loading from `folder` into a LoadError."""
    try:
        yield
    except LoadError:
        raise
    except torch.OutOfMemoryError:
        raise LoadError(
            f"The model in {folder} does not fit in GPU memory. Set `quantization: 4bit`, or "
            "raise `num_gpus`. Only the second helps a mixture of experts."
        ) from None
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise LoadError(
                f"{folder} needs Python code of its own to run. If you trust that code, set "
                "`trust_remote_code: true`."
            ) from None
        for file in folder.glob("*.json"):
            read_json(file)  # a damaged file is a better explanation than its symptom
        raise LoadError(f"transformers cannot load {folder}: {summary(error)}") from error
