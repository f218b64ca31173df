"""Read an adapter's config and tensors, in whichever form training left them."""

import dataclasses
import hashlib
import io
import json
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig

from serve_app.adapters.heads.labels import LABEL_KEYS
from serve_app.adapters.heads.on_decoders import HEAD_MODULES, split_head
from serve_app.adapters.mlx import from_mlx
from serve_app.adapters.tensor_names import plain_name
from serve_app.errors import LoadError, listed, summary
from serve_app.files.damage import ZERO_3, check_weights
from serve_app.files.locate import Artifact
from serve_app.files.sources import parse_json, read_json
from serve_app.files.versions import combined_digest, side_digests_of, version_of
from serve_app.files.weight_files import CONFIG_FILE, MLX_WEIGHTS, weights_by_kind

_OF_DECODERS = (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION")
_OF_ENCODERS = (None, "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_TASK_OF_CLASS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "Model": "FEATURE_EXTRACTION",
}
# Keys that record something, or that switch nothing on when a model is served.
_NOTES = re.compile(r".*_version|_.*|unsloth_.*|merge_weights")
_NUMBER_OR_BOOLEAN = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|true|false")


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config: PeftConfig
    tensors: dict[str, torch.Tensor]
    """On the CPU, by name, less what torch.compile, DDP and FSDP add."""
    largest_value: float
    """The largest magnitude in `tensors`."""
    digest: str
    """Two adapters with the same digest compute the same thing."""
    version: str
    """Covers its tokenizer and its templates too."""
    side_digests: dict[str, str]
    """The hash of each file that is neither its weights nor its config."""
    peft_version: str | None
    task: str | None
    """PEFT's name for what it was trained to do."""
    head: dict[str, torch.Tensor]
    """The tensors of a decoder's classifier. `config` and `tensors` describe the rest."""
    experts: dict[str, tuple[PeftConfig, dict[str, torch.Tensor]]]
    """The LoRAs that X-LoRA saves in its subfolders, by their names."""

    @property
    def named_base(self) -> str:
        return str(self.config.base_model_name_or_path or "")

    @property
    def method(self) -> str:
        if getattr(self.config, "use_dora", False):
            return "DORA"
        return str(getattr(self.config.peft_type, "value", self.config.peft_type))


def read_adapter(
    artifact: Artifact, files: Mapping[str, Path], of_an_encoder: bool = False
) -> SavedAdapter:
    """The same bytes are checked, hashed and parsed. `files` are its deciding files."""
    config_file = artifact.folder / CONFIG_FILE["adapter"]
    [weight_file] = artifact.weight_files
    contents = {file.name: file.read_bytes() for file in (config_file, weight_file)}
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    side_digests = side_digests_of(artifact, files)
    expert_digests = {name: each for name, each in side_digests.items() if "/adapter_" in name}

    values = parse_json(contents[config_file.name], config_file)
    tensors, largest_value = _checked_tensors(contents[weight_file.name], weight_file)
    if weight_file.name == MLX_WEIGHTS:
        values, tensors = from_mlx(values, tensors, artifact.folder)
    task = _task(values, config_file, _OF_ENCODERS if of_an_encoder else _OF_DECODERS)
    values = {key: value for key, value in values.items() if key not in LABEL_KEYS}
    head: dict[str, torch.Tensor] = {}
    if not of_an_encoder:
        tensors, head = split_head(tensors)
        if head or task in ("SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION"):
            values = _as_a_causal_lm(values)
    peft_version = re.match(r"\d+\.\d+", str(values.get("peft_version")))
    config = _parse_config(values, config_file)
    experts = getattr(config, "adapters", None) or ()
    return SavedAdapter(
        folder=artifact.folder,
        config=config,
        tensors=tensors,
        largest_value=largest_value,
        digest=combined_digest(digests | expert_digests),
        version=version_of(digests | side_digests),
        side_digests=side_digests,
        peft_version=peft_version[0] if peft_version else None,
        task=task,
        head=head,
        experts={name: _read_expert(artifact.folder / name) for name in experts},
    )


def _read_expert(folder: Path) -> tuple[PeftConfig, dict[str, torch.Tensor]]:
    config_file = folder / CONFIG_FILE["adapter"]
    names = weights_by_kind([file.name for file in folder.glob("*")]).get("adapter")
    if not names or not config_file.is_file():
        raise LoadError(f"{folder} should hold one of X-LoRA's experts. Copy the whole folder.")
    config = _parse_config(read_json(config_file), config_file)
    weight_file = folder / names[0]
    tensors, _ = _checked_tensors(weight_file.read_bytes(), weight_file)
    return config, tensors


def _task(values: dict[str, Any], file: Path, served: tuple[str | None, ...]) -> str | None:
    named = values.get("task_type")
    task = str(named).upper() if named is not None else _task_of_its_class(values, file)
    if task not in served:
        raise LoadError(
            f"{file} has the task_type {task!r}. On this base, the ones that are served are "
            f"{listed(filter(None, served))}. If its base is another model, set `base_model`."
        )
    return task


def _task_of_its_class(values: dict[str, Any], file: Path) -> str | None:
    """With no task_type, PEFT records the class that was trained."""
    mapping = values.get("auto_mapping")
    name = str(mapping.get("base_model_class")) if isinstance(mapping, dict) else ""
    trained: Any = getattr(transformers, name, None)
    if not hasattr(trained, "can_generate") or trained.can_generate():
        return None
    for ending, task in _TASK_OF_CLASS.items():
        if name.endswith(ending):
            return task
    raise LoadError(
        f"{file} says that it was trained on a {name}, whose task is not served. If it should "
        'generate or embed all the same, set "task_type" there to CAUSAL_LM or FEATURE_EXTRACTION.'
    )


def _as_a_causal_lm(values: dict[str, Any]) -> dict[str, Any]:
    """A decoder runs the same way whichever head follows it."""
    saved = values.get("modules_to_save")
    if isinstance(saved, list):
        saved = [name for name in saved if name not in HEAD_MODULES] or None
    return values | {"task_type": "CAUSAL_LM", "modules_to_save": saved}


def _parse_config(values: dict[str, Any], file: Path) -> PeftConfig:
    names = ("peft_type", "task_type")
    values = values | {k: values[k].upper() for k in names if isinstance(values.get(k), str)}
    method = values.get("peft_type")
    if not isinstance(method, str) or method not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise LoadError(
            f"{file} has the peft_type {method!r}, which the installed PEFT does not know. "
            "Upgrade PEFT, or save the adapter with PEFT's `save_pretrained`."
        )
    config_class = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    known = {each.name: str(each.type) for each in dataclasses.fields(config_class) if each.init}
    switched_on = _unknown_switches(values, config_class)
    if switched_on:
        raise LoadError(
            f"{file} switches on {listed(switched_on)}, which the installed PEFT does not know; "
            "ignoring it could change the answers. Upgrade PEFT to the version that trained it."
        )
    kept = {k: _as_typed(v, known[k]) for k, v in values.items() if k in known and v is not None}
    try:
        config: PeftConfig = config_class(**{**kept, "inference_mode": True})
    except (TypeError, ValueError, ImportError) as error:
        raise LoadError(f"PEFT refuses {file}: {summary(error)}") from None
    return config


def _as_typed(value: Any, annotation: str) -> Any:
    """Hand edits and sweep tools write numbers as text, and whole numbers with a point."""
    if isinstance(value, float) and value.is_integer() and "int" in annotation:
        return int(value)
    if isinstance(value, dict) and "dict" in annotation.lower():
        return {key: _as_typed(each, "int") for key, each in value.items()}
    if isinstance(value, list) and "int" in annotation:
        return [_as_typed(each, annotation) for each in value]
    is_scalar = re.search(r"\b(int|float|bool)\b", annotation)
    if isinstance(value, str) and is_scalar and _NUMBER_OR_BOOLEAN.fullmatch(value.strip().lower()):
        return json.loads(value.lower())
    return value


def _unknown_switches(values: dict[str, Any], config_class: type[PeftConfig]) -> list[str]:
    known = {field.name for field in dataclasses.fields(config_class)}
    unknown = {k: v for k, v in values.items() if k not in known and not _NOTES.fullmatch(k)}
    # PEFT always writes a feature's parameters, as it does qalora_group_size beside use_qalora.
    unused = tuple(f"{k[4:]}_" for k, v in unknown.items() if k.startswith("use_") and not v)
    return [k for k, v in unknown.items() if v and v != "none" and not k.startswith(unused)]


def _checked_tensors(content: bytes, file: Path) -> tuple[dict[str, torch.Tensor], float]:
    """The tensors, and their largest magnitude."""
    # `locate` has reported its findings. This is for experts, and for damage done since.
    check_weights(io.BytesIO(content), file, "adapter")
    tensors = _parse_tensors(content, file)
    return tensors, _largest_value(tensors, file)


def _parse_tensors(content: bytes, file: Path) -> dict[str, torch.Tensor]:
    try:
        if file.suffix == ".safetensors":
            saved = safetensors.torch.load(content)
        else:
            saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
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
        which = f" for {listed(empty, 3)}" if empty else ""
        raise LoadError(f"{file} holds no values{which}. {ZERO_3}")
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in saved.items():
        # PEFT itself saves a resized embedding under two names.
        first = tensors.setdefault(plain_name(name), tensor)
        if first is not tensor and not first.equal(tensor):
            raise LoadError(f"{file} holds two different values for {name}. Save it again.")
    return tensors


def _largest_value(tensors: dict[str, torch.Tensor], file: Path) -> float:
    """Raises LoadError unless every value is finite."""
    floats = {n: t for n, t in tensors.items() if t.is_floating_point() and t.numel()}
    if not floats:
        return 0
    extremes = torch.stack([end for tensor in floats.values() for end in tensor.aminmax()])
    largest = extremes.abs().view(-1, 2).amax(1)
    if not largest.isfinite().all():
        broken = [name for name, value in zip(floats, largest, strict=True) if not value.isfinite()]
        raise LoadError(
            f"{file} has NaN or infinite values in {listed(broken, 3)}: training diverged. "
            "Serve an earlier checkpoint."
        )
    return float(largest.max())
