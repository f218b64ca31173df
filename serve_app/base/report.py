"""Account for every tensor of a full model: it is loaded, known to be harmless, or named."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from serve_app.base.towers import removed_towers
from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.files.weight_files import IS_A_REWARD_MODEL
from serve_app.findings import Code, Finding

# Buffers that older releases saved and that are now computed, and the critic of TRL's PPO.
_HARMLESS = re.compile(
    r"\.(inv_freq|position_ids|masked_bias|causal_mask|(cos|sin)_cached)$|^v_head\."
)


def saved_tensor_names(artifact: Artifact) -> dict[str, Path]:
    return {name: file for file in artifact.weight_files for name in _open(file).keys()}  # noqa: SIM118


def saved_tensors(artifact: Artifact, names: Iterable[str]) -> dict[str, torch.Tensor]:
    files = saved_tensor_names(artifact)
    return {name: read_tensor(files[name], name).clone() for name in names if name in files}


def tower_damage(report: dict[str, Any], model: PreTrainedModel) -> str | None:
    """Text is served all the same."""
    missing = set(report["missing_keys"]).difference(_outside_towers(report["missing_keys"], model))
    return f"the base lacks the weights {listed(missing, 3)}" if missing else None


def refuse_misfits(report: dict[str, Any], folder: Path) -> None:
    misfits = report["mismatched_keys"]
    if misfits:
        shapes = [f"{name} is {list(saved)}, not {list(built)}" for name, saved, built in misfits]
        raise LoadError(
            f"The weights in {folder} do not fit its config.json: {listed(shapes, 2)}. Empty "
            "tensors come from DeepSpeed ZeRO-3: rebuild the weights with zero_to_fp32.py. "
            "Otherwise use the config.json that was saved with them."
        )


def check_loading_report(
    report: dict[str, Any], model: PreTrainedModel, artifact: Artifact
) -> Iterator[Finding]:
    """Raises unless every weight that text needs was loaded, and none was dropped."""
    missing = _outside_towers(report["missing_keys"], model)
    unused = _outside_towers(report["unexpected_keys"], model)
    if any("lora_" in name or ".base_layer." in name for name in unused):
        raise LoadError(
            f"{artifact.folder} holds a whole PEFT model saved as if it were a plain one, so its "
            "adapter would be dropped. Save the PeftModel with `save_pretrained`, or merge it "
            "first with `merge_and_unload`."
        )
    if missing:
        raise LoadError(
            f"{artifact.folder} lacks {len(missing)} weights, which would be random: "
            f"{listed(missing, 3)}. It is incomplete, or its config.json names another class."
        )
    heads = [name for name in unused if "value_head" in name]
    if heads:
        message = f"{artifact.name} has {listed(heads, 2)}. {IS_A_REWARD_MODEL}"
        yield Finding(Code.VALUE_HEAD, message)
    unused = [name for name in unused if name not in heads and not _HARMLESS.search(name)]
    _refuse_dropped_weights(unused, model, artifact)
    unknown = [name for name in unused if not name.endswith(".bias")]
    if unknown:
        yield Finding(
            Code.UNKNOWN_TENSORS,
            f"{artifact.name} has tensors that the model does not use: {listed(unknown, 3)}. If "
            "it was trained with code of its own, serve it with that code.",
        )


def _outside_towers(names: Iterable[str], model: PreTrainedModel) -> list[str]:
    towers = removed_towers(model)
    return [name for name in names if not any(f".{tower}." in f".{name}" for tower in towers)]


def _refuse_dropped_weights(unused: list[str], model: PreTrainedModel, artifact: Artifact) -> None:
    layers = {name for name, module in model.named_modules() if hasattr(module, "weight")}
    dropped = [n for n in unused if n.endswith(".weight") or n.rpartition(".")[0] in layers]
    files = saved_tensor_names(artifact) if dropped else {}
    dropped = [name for name in dropped if not _is_zero_bias(name, files.get(name))]
    if not dropped:
        return
    remedy = "Use the config.json that was saved with them."
    if any("scale" in name for name in dropped):
        remedy = "It is quantized in a way that is not supported. Serve it unquantized."
    raise LoadError(
        f"{artifact.folder} has {len(dropped)} weights that its config.json has no place for: "
        f"{listed(dropped, 3)}. {remedy}"
    )


def _is_zero_bias(name: str, file: Path | None) -> bool:
    if not name.endswith(".bias") or file is None:
        return False
    return not read_tensor(file, name).any()


def read_tensor(file: Path, name: str) -> torch.Tensor:
    opened = _open(file)
    tensor: torch.Tensor = opened[name] if isinstance(opened, dict) else opened.get_tensor(name)
    return tensor


def _open(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safe_open(file, "pt")
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
