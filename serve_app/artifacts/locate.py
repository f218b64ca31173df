"""Tell adapters, full models and Trainer folders apart by their weight files. Needs no torch."""

import logging
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from safetensors import SafetensorError, safe_open

from serve_app.artifacts.sources import (
    Source,
    local_path,
    open_source,
    read_json,
    refuse_placeholder,
)
from serve_app.errors import LoadError, listed

logger = logging.getLogger(__name__)

Kind = Literal["adapter", "full"]
Wanted = Literal["auto", "adapter", "full"]

CONFIG_FILE: dict[Kind, str] = {"adapter": "adapter_config.json", "full": "config.json"}
_SHARD = r"(-\d+-of-\d+)?"
_WEIGHT_FILES: dict[Kind, tuple[str, str]] = {  # safetensors first
    "adapter": (r"adapter_model\.safetensors", r"adapter_model\.bin"),
    "full": (rf"model(\.safetensors)?{_SHARD}\.safetensors", rf"pytorch_model{_SHARD}\.bin"),
}
_SIDE_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm")
_SET_BASE = "Set `base_model` to the hub id or folder of the model that it was trained on."
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Artifact:
    kind: Kind
    name: str
    folder: Path
    weight_files: tuple[Path, ...]
    tokenizer_folder: Path | None
    checkpoint: str | None = None


def locate(
    spec: str, revision: str | None = None, checkpoint: str | None = None, wanted: Wanted = "auto"
) -> Artifact:
    """Find, and download if need be, the weights that `spec` stands for."""
    source = open_source(spec, revision)
    if checkpoint:
        subfolder = f"checkpoint-{checkpoint}" if checkpoint.isdigit() else checkpoint.strip("/")
        if not _names_in(source, subfolder):
            raise LoadError(f"{spec} has no subfolder {subfolder}.{_holdings(source)}")
        return _artifact(source, spec, subfolder, wanted)
    checkpoints = sorted(
        {name for file in source.files if _CHECKPOINT.fullmatch(name := file.split("/")[0])},
        key=lambda name: -int(name.removeprefix("checkpoint-")),
    )
    if not checkpoints or _weights_by_kind(_names_in(source, "")):
        return _artifact(source, spec, "", wanted)
    problems = []
    for subfolder in checkpoints:
        try:
            return _artifact(source, spec, subfolder, wanted)
        except _AmbiguousError:
            raise
        except LoadError as error:
            logger.warning("Passing over %s: %s", subfolder, error)
            problems.append(error)
    raise LoadError(f"No checkpoint in {spec} is usable. The newest: {problems[0]}")


def base_spec(adapter: Artifact, override: str | None) -> str:
    """The folder or hub id of the full model that `adapter` sits on."""
    if override:
        return override
    config = read_json(adapter.folder / CONFIG_FILE["adapter"])
    named, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not named or not isinstance(named, str):
        raise LoadError(f"The adapter in {adapter.folder} does not name its base. {_SET_BASE}")
    path = local_path(named)
    if path and not path.is_dir():
        raise LoadError(
            f"The adapter in {adapter.folder} names the base {named}, a path that does not exist "
            f"here; it was probably on the training machine. {_SET_BASE}"
        )
    return f"{named}@{revision}" if revision and not path else named


def locate_base(adapter: Artifact, override: str | None) -> Artifact:
    spec = base_spec(adapter, override)
    try:
        return locate(spec, wanted="full")
    except LoadError as error:
        raise LoadError(f"The adapter's base cannot be loaded. {error} {_SET_BASE}") from None


def locate_tokenizer(spec: str) -> Path:
    source = open_source(spec)
    names = _names_in(source, "")
    if not _has_tokenizer(names):
        raise LoadError(f"{spec} holds no tokenizer files.")
    return source.fetch([name for name in names if name.endswith(_SIDE_FILES)])


class _AmbiguousError(LoadError):
    """Only the user can say which weights are meant."""


def _artifact(source: Source, spec: str, subfolder: str, wanted: Wanted) -> Artifact:
    where = f"{spec}/{subfolder}" if subfolder else spec
    names = _names_in(source, subfolder)
    weights = _weights_by_kind(names)
    if not weights:
        raise LoadError(_explain_no_weights(source, where, names))
    if wanted == "auto" and len(weights) > 1:
        raise _AmbiguousError(
            f"{where} holds both a full model and an adapter. If the adapter was merged into "
            "that model, applying it again would be wrong. Set `weights: full` to serve the "
            "model as it is, or `weights: adapter` to apply the adapter to its base."
        )
    kind = next(iter(weights)) if wanted == "auto" else wanted
    if kind not in weights:
        needed = "an adapter" if kind == "adapter" else "a full model"
        [others] = weights.values()
        raise LoadError(f"{where} should hold {needed}, but has {listed(others)}.")
    if CONFIG_FILE[kind] not in names:
        raise LoadError(
            f"{where} has weights but no {CONFIG_FILE[kind]}. Copy it from the training output."
        )

    side_files = [
        file
        for file in source.files
        if file.endswith(_SIDE_FILES) and _parent(file) in ("", subfolder)
    ]
    root = source.fetch(side_files + [str(PurePosixPath(subfolder, n)) for n in weights[kind]])
    folder = root / subfolder
    read_json(folder / CONFIG_FILE[kind])
    weight_files = tuple(folder / name for name in weights[kind])
    _check_shards(folder, weights[kind])
    for file in weight_files:
        _check_weight_file(file)

    # A Trainer often saves the tokenizer once, beside its checkpoints.
    places = [folder, folder.parent] if _CHECKPOINT.fullmatch(folder.name) else [folder, root]
    tokenizers = [p for p in places if _has_tokenizer([file.name for file in p.iterdir()])]
    return Artifact(
        kind, source.name, folder, weight_files, next(iter(tokenizers), None), subfolder or None
    )


def _parent(file: str) -> str:
    return file.rpartition("/")[0]


def _names_in(source: Source, subfolder: str) -> list[str]:
    return sorted(PurePosixPath(file).name for file in source.files if _parent(file) == subfolder)


def _weights_by_kind(names: list[str]) -> dict[Kind, list[str]]:
    found: dict[Kind, list[str]] = {}
    for kind, patterns in _WEIGHT_FILES.items():
        for pattern in patterns:
            if matches := [name for name in names if re.fullmatch(pattern, name)]:
                found.setdefault(kind, matches)
    return found


def _has_tokenizer(names: list[str]) -> bool:
    vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt")
    return any(name in vocabularies or name.endswith((".model", ".tiktoken")) for name in names)


def _holdings(source: Source) -> str:
    folders = {_parent(file) for file in source.files}
    usable = [name for name in folders if name and _weights_by_kind(_names_in(source, name))]
    return f" Weights are in: {listed(usable)}. Choose one with `checkpoint`." if usable else ""


def _explain_no_weights(source: Source, where: str, names: list[str]) -> str:
    message = f"{where} holds no weights (adapter_model.safetensors, model.safetensors or .bin)."
    if "zero_to_fp32.py" in names:
        return f"{message} It is a DeepSpeed checkpoint: run its zero_to_fp32.py first."
    if any(name.endswith(".gguf") for name in names):
        return f"{message} GGUF files are for llama.cpp: give the folder that training saved."
    return message + (_holdings(source) or " Give the folder that `save_pretrained` wrote.")


def _check_shards(folder: Path, names: list[str]) -> None:
    shard = re.fullmatch(r"(\w+).*-\d+-of-\d+(\..+)", names[0])
    if not shard:
        return
    index = folder / f"{shard[1]}{shard[2]}.index.json"
    if not index.is_file():
        raise LoadError(f"{folder} has weight shards but no {index.name}. Copy it again.")
    if missing := set(read_json(index).get("weight_map", {}).values()) - set(names):
        raise LoadError(f"{folder} lacks the shards {listed(missing)}. Copy it again.")


def _check_weight_file(file: Path) -> None:
    """Catch cut-off files from their headers, without reading the tensors."""
    refuse_placeholder(file)
    damaged = LoadError(f"{file} is damaged or only partly copied. Copy or save it again.")
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "numpy"):
                return
        except SafetensorError:
            raise damaged from None
    with file.open("rb") as stream:
        if stream.read(2) == b"PK" and not zipfile.is_zipfile(file):
            raise damaged
