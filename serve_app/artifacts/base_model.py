"""Load a full model onto its device, in its dtype, with every weight accounted for."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from serve_app.artifacts.locate import CONFIG_FILE, Artifact
from serve_app.artifacts.sources import read_json
from serve_app.errors import LoadError, listed, summary

_WRAPPER_PREFIXES = {r"^(module\.|_orig_mod\.)+": ""}


def load_base(
    artifact: Artifact,
    gpus: int,
    dtype: str = "auto",
    quantization: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """With `gpus` above 1, accelerate spreads the layers over the visible cards."""
    with _without_adapter_files(artifact.folder) as folder, explaining_errors(artifact.folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        torch_dtype = choose_dtype(dtype, config.dtype, on_gpu=gpus > 0)
        auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        model, report = auto_class.from_pretrained(
            folder,
            dtype=torch_dtype,
            device_map="auto" if gpus > 1 else {"": "cuda:0" if gpus else "cpu"},
            trust_remote_code=trust_remote_code,
            weights_only=True,
            key_mapping=_WRAPPER_PREFIXES,
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
            **_quantization_arguments(quantization, config, torch_dtype),
        )
    _check_report(report, artifact.folder)
    settle_quantized_layers(model)
    model.config.use_cache = model.generation_config.use_cache = True
    loaded: PreTrainedModel = model.eval().requires_grad_(False)
    return loaded


def choose_dtype(wanted: str, saved: torch.dtype | None, on_gpu: bool) -> torch.dtype:
    if wanted != "auto":
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype
    if not on_gpu:  # float16 is many times slower than either on a CPU
        return torch.bfloat16 if saved == torch.bfloat16 else torch.float32
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if saved != torch.float16 and native else torch.float16


def _quantization_arguments(
    quantization: str | None, config: PreTrainedConfig, dtype: torch.dtype
) -> dict[str, Any]:
    if quantization is None or getattr(config, "quantization_config", None):
        return {}  # weights that were saved quantized say how themselves
    if quantization == "8bit":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": four_bit}


def settle_quantized_layers(model: PreTrainedModel) -> None:
    """Keep bitsandbytes from rearranging a layer at run time, since every adapter shares it."""
    for module in model.modules():
        # With AVX512-BF16 it would repack 4-bit weights at the first forward pass. That raises on
        # some widths, and PEFT's DoRA then dequantizes the repacked bytes as if they were not.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        # On a CPU, DoRA swaps in an 8-bit weight that has no scales. Moving that weight's scales
        # into the layer's state a second time would erase them.
        if hasattr(module, "init_8bit_state") and module.weight.CB is not None:
            module.init_8bit_state()
            module.init_8bit_state = lambda: None


def _check_report(report: dict[str, Any], folder: Path) -> None:
    if misfits := report["mismatched_keys"]:
        shapes = [f"{name} is {list(saved)}, not {list(built)}" for name, saved, built in misfits]
        raise LoadError(
            f"The weights in {folder} do not fit its config.json: {listed(shapes, 2)}. Empty "
            "tensors come from DeepSpeed ZeRO-3: rebuild the weights with zero_to_fp32.py. "
            "Otherwise use the config.json that was saved with them."
        )
    unused, missing = report["unexpected_keys"], report["missing_keys"]
    if any("lora_" in name or ".base_layer." in name for name in unused):
        raise LoadError(
            f"{folder} holds a whole PEFT model saved as if it were a plain one, so its adapter "
            "would be dropped. Save the PeftModel with `save_pretrained`, or merge it first with "
            "`merge_and_unload`."
        )
    if missing:
        raise LoadError(
            f"{folder} lacks {len(missing)} weights, which would be random: {listed(missing, 3)}. "
            "It is incomplete, or not a model that generates text."
        )
    if unused := [name for name in unused if name.endswith(".weight") and "v_head" not in name]:
        raise LoadError(
            f"{folder} has {len(unused)} weights that its config.json has no place for: "
            f"{listed(unused, 3)}. Use the config.json that was saved with them."
        )


@contextmanager
def _without_adapter_files(folder: Path) -> Iterator[Path]:
    """transformers applies any adapter that it finds beside a model, so hide it behind links."""
    if not (folder / CONFIG_FILE["adapter"]).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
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
            "raise `num_gpus`."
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
