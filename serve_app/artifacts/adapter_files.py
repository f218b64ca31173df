"""Read an adapter's config and tensors, in whichever form training left them."""

import dataclasses
import hashlib
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig
from transformers import PreTrainedModel

from serve_app.artifacts.locate import CONFIG_FILE, Artifact
from serve_app.artifacts.sources import read_json
from serve_app.errors import LoadError, listed, summary

_WRAPPERS = re.compile(
    r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_ADAPTER_NAME = re.compile(r"\.(modules_to_save(\.default)?|default)(?=\.|$)")
_GENERATIVE_TASKS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
_NOTES = re.compile(r".*_version|_.*|unsloth_.*")  # keys that record, and switch nothing on


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config: PeftConfig
    tensors: dict[str, torch.Tensor]
    """On the CPU, by name, less what torch.compile, DDP and FSDP add."""
    digest: str
    """Identifies the content: two adapters with the same digest compute the same thing."""

    @property
    def method(self) -> str:
        if getattr(self.config, "use_dora", False):
            return "DORA"
        return str(getattr(self.config.peft_type, "value", self.config.peft_type))


def read_adapter(artifact: Artifact) -> SavedAdapter:
    config_file, weight_file = artifact.folder / CONFIG_FILE["adapter"], artifact.weight_files[0]
    values = read_json(config_file)
    # Read, not mapped: the file may be overwritten while requests still run on these weights.
    content = weight_file.read_bytes()
    digest = hashlib.sha256(content)
    digest.update(repr(values).encode())
    config = _parse_config(values, config_file)
    tensors = _parse_tensors(content, weight_file)
    return SavedAdapter(artifact.folder, config, tensors, digest.hexdigest())


def _parse_config(values: dict[str, Any], file: Path) -> PeftConfig:
    method = values.get("peft_type")
    if not isinstance(method, str) or method not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise LoadError(
            f"{file} has the peft_type {method!r}, which the installed PEFT does not know. "
            "Upgrade PEFT, or save the adapter with PEFT's `save_pretrained`."
        )
    if values.get("task_type") not in _GENERATIVE_TASKS:
        raise LoadError(
            f"{file} has the task_type {values['task_type']!r}. Only adapters that generate text "
            "(CAUSAL_LM or SEQ_2_SEQ_LM) can be served."
        )
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    known = {field.name for field in dataclasses.fields(config_class) if field.init}
    if switched_on := _unknown_switches(values, config_class):
        raise LoadError(
            f"{file} switches on {listed(switched_on)}, which the installed PEFT does not know; "
            "ignoring it could change the answers. Upgrade PEFT to the version that trained it."
        )
    kept = {key: value for key, value in values.items() if key in known and value is not None}
    try:
        config: PeftConfig = config_class(**{**kept, "inference_mode": True})
    except (TypeError, ValueError, ImportError) as error:
        raise LoadError(f"PEFT refuses {file}: {summary(error)}") from None
    return config


def _unknown_switches(values: dict[str, Any], config_class: type[PeftConfig]) -> list[str]:
    known = {field.name for field in dataclasses.fields(config_class)}
    unknown = {k: v for k, v in values.items() if k not in known and not _NOTES.fullmatch(k)}
    # PEFT always writes a feature's parameters, as it does qalora_group_size beside use_qalora.
    unused = tuple(f"{k[4:]}_" for k, v in unknown.items() if k.startswith("use_") and not v)
    return [k for k, v in unknown.items() if v and v != "none" and not k.startswith(unused)]


def _parse_tensors(content: bytes, file: Path) -> dict[str, torch.Tensor]:
    try:
        if file.suffix == ".safetensors":
            saved = safetensors.torch.load(content)
        else:
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise LoadError(
            f"{file} is damaged, or holds Python objects besides tensors, which are never "
            "loaded. Save the adapter again with `save_pretrained`."
        ) from None
    except Exception as error:
        raise LoadError(f"{file} is damaged ({summary(error)}). Copy or save it again.") from None
    if not isinstance(saved, dict) or not all(map(torch.is_tensor, saved.values())):
        raise LoadError(f"{file} is not a set of named tensors. Save it with `save_pretrained`.")

    # AdaLoRA may prune a module to rank 0, but never leaves a tensor of one dimension empty.
    empty = [name for name, tensor in saved.items() if tensor.shape == (0,)]
    if empty or not saved:
        raise LoadError(
            f"{file} holds no values{f' for {listed(empty, 3)}' if empty else ''}. DeepSpeed "
            "ZeRO-3 and FSDP save such files unless the weights are gathered first: set "
            "stage3_gather_16bit_weights_on_model_save, or rebuild them with zero_to_fp32.py."
        )
    if broken := [
        name for name, tensor in saved.items() if not tensor.sum(dtype=torch.float32).isfinite()
    ]:
        raise LoadError(
            f"{file} has NaN or infinite values in {listed(broken, 3)}: training diverged. "
            "Serve an earlier checkpoint."
        )
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in saved.items():
        # PEFT itself saves a resized embedding under two names.
        if not tensors.setdefault(plain_name(name), tensor).equal(tensor):
            raise LoadError(f"{file} holds two different values for {name}. Save it again.")
    return tensors


def plain_name(name: str) -> str:
    return _ADAPTER_NAME.sub("", _WRAPPERS.sub("", name))


def names_in_model(
    tensors: dict[str, torch.Tensor], model: PreTrainedModel
) -> dict[str, torch.Tensor]:
    """The tensors, named from the root of `model` whichever wrappers they were saved under."""
    roots = {name for name, _ in model.named_children()}
    backbone_roots = {name for name, _ in model.base_model.named_children()}

    def relative(name: str) -> str:
        parts = re.sub(r"^(base_model\.model\.)+", "", name).split(".")
        while parts[0] == "model" and len(parts) > 1 and parts[1] in roots - backbone_roots:
            parts = parts[1:]
        if parts[0] not in roots and parts[0] in backbone_roots:
            parts = [model.base_model_prefix, *parts]
        return ".".join(parts)

    return {relative(name): tensor for name, tensor in tensors.items()}
