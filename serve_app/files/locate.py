"""Tell adapters, full models and Trainer folders apart by their weight files. Needs no torch."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from serve_app.errors import LoadError, listed
from serve_app.files.sources import Source, local_path, open_source, read_json
from serve_app.files.weight_files import (
    CONFIG_FILE,
    EmptyWeightsError,
    Kind,
    check_weight_file,
    holds_only_a_value_head,
    indexed_shards,
    unused_weight_files,
    weights_by_kind,
)

logger = logging.getLogger(__name__)

Wanted = Literal["auto", "adapter", "full"]

SIDE_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm")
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
    unused_files: tuple[str, ...] = ()
    """Weight files beside `weight_files` that may hold something else."""
    inner_adapters: tuple[str, ...] = ()
    """A full model's subfolders that hold an adapter."""

    @property
    def config_folders(self) -> list[Path]:
        """Its folder, and then the run's if it is a checkpoint: some files are saved only once."""
        is_checkpoint = self.checkpoint or _CHECKPOINT.fullmatch(self.folder.name)
        return [self.folder, self.folder.parent] if is_checkpoint else [self.folder]


def locate(
    spec: str, revision: str | None = None, checkpoint: str | None = None, wanted: Wanted = "auto"
) -> Artifact:
    """Find, and download if need be, the weights that `spec` stands for."""
    return locate_in(open_source(spec, revision), spec, checkpoint, wanted)


def locate_in(source: Source, spec: str, checkpoint: str | None, wanted: Wanted) -> Artifact:
    if checkpoint:
        subfolder = f"checkpoint-{checkpoint}" if checkpoint.isdigit() else checkpoint.strip("/")
        if not _names_in(source, subfolder):
            raise LoadError(f"{spec} has no subfolder {subfolder}.{_holdings(source)}")
        return _artifact(source, spec, subfolder, wanted)
    checkpoints = checkpoint_names(source)
    if not checkpoints or weights_by_kind(_names_in(source, "")):
        try:
            return _artifact(source, spec, "", wanted)
        except EmptyWeightsError as error:
            if not checkpoints:
                raise
            logger.warning("Serving the newest checkpoint instead. %s", error)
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


def checkpoint_names(source: Source) -> list[str]:
    """The newest first."""
    names = {name for file in source.files if _CHECKPOINT.fullmatch(name := file.split("/")[0])}
    return sorted(names, key=lambda name: -int(name.removeprefix("checkpoint-")))


def base_spec(adapter: Artifact, override: str | None) -> str:
    """The folder or hub id of the full model that `adapter` sits on."""
    return override or base_named_by(adapter.folder)


def base_named_by(folder: Path) -> str:
    config = read_json(folder / CONFIG_FILE["adapter"])
    named = config.get("base_model_name_or_path") or config.get("model")  # the second is MLX's
    if not named or not isinstance(named, str):
        raise LoadError(f"The adapter in {folder} does not name its base. {_SET_BASE}")
    path = local_path(named)
    if path and not path.is_dir():
        raise LoadError(
            f"The adapter in {folder} names the base {named}, a path that does not exist "
            f"here; it was probably on the training machine. {_SET_BASE}"
        )
    revision = config.get("revision")
    # Unsloth once signed its adapters in this field.
    return f"{named}@{revision}" if revision and revision != "unsloth" and not path else named


def locate_base(adapter: Artifact, override: str | None) -> Artifact:
    spec = base_spec(adapter, override)
    try:
        return locate(spec, wanted="full")
    except _WrongKindError:
        raise LoadError(
            f"The adapter's base, {spec}, is itself an adapter. If one was trained on top of the "
            "other, merge the first into its own base with `merge_and_unload`, save that, and "
            "set `base_model` to it."
        ) from None
    except LoadError as error:
        raise LoadError(f"The adapter's base cannot be loaded. {error} {_SET_BASE}") from None


def locate_tokenizer(spec: str) -> Path:
    source = open_source(spec)
    names = _names_in(source, "")
    if not _has_tokenizer(names):
        raise LoadError(f"{spec} holds no tokenizer files.")
    return source.fetch([name for name in names if name.endswith(SIDE_FILES)])


class _AmbiguousError(LoadError):
    """Only the user can say which weights are meant."""


class _WrongKindError(LoadError):
    """An adapter where a full model is wanted, or the reverse."""


def _artifact(source: Source, spec: str, subfolder: str, wanted: Wanted) -> Artifact:
    where = f"{spec}/{subfolder}" if subfolder else spec
    names = _names_in(source, subfolder)
    weights = weights_by_kind(names)
    if not weights:
        raise LoadError(_explain_no_weights(source, where, names))
    shown = {name: name for name in names}
    beside = source.folder and len(weights) > 1 and source.folder / subfolder / weights["full"][0]
    if beside and holds_only_a_value_head(beside):
        shown[weights.pop("full")[0]] = f"{beside.name}, a value_head"
    if wanted == "auto" and len(weights) > 1 and CONFIG_FILE["full"] not in names:
        del weights["full"]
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
        raise _WrongKindError(f"{where} should hold {needed}, but has {listed(others)}.")
    if CONFIG_FILE[kind] not in names:
        raise LoadError(
            f"{where} has weights but no {CONFIG_FILE[kind]}. Copy it from the training output."
        )

    side_files = [
        file
        for file in source.files
        if file.endswith(SIDE_FILES) and _parent(file) in ("", subfolder)
    ]
    root = source.fetch(side_files)
    folder = root / subfolder
    read_json(folder / CONFIG_FILE[kind])
    used = indexed_shards(folder, weights[kind]) if kind == "full" else weights[kind]
    source.fetch([str(PurePosixPath(subfolder, name)) for name in used])
    for name in used:
        check_weight_file(folder / name, kind)
    declined = [name for other in weights.keys() - {kind} for name in weights[other]]

    # A Trainer often saves the tokenizer once, beside its checkpoints.
    places = [folder, folder.parent] if _CHECKPOINT.fullmatch(folder.name) else [folder, root]
    tokenizers = [p for p in places if _has_tokenizer([file.name for file in p.iterdir()])]
    return Artifact(
        kind,
        source.name,
        folder,
        tuple(folder / name for name in used),
        next(iter(tokenizers), None),
        subfolder or None,
        tuple(shown[name] for name in unused_weight_files(names, used + declined)),
        _inner_adapters(source, subfolder) if kind == "full" else (),
    )


def _inner_adapters(source: Source, subfolder: str) -> tuple[str, ...]:
    configs = (file for file in source.files if file.endswith(f"/{CONFIG_FILE['adapter']}"))
    inner = (PurePosixPath(file).parent for file in configs if _parent(_parent(file)) == subfolder)
    return tuple(sorted(each.name for each in inner if not _CHECKPOINT.fullmatch(each.name)))


def _parent(file: str) -> str:
    return file.rpartition("/")[0]


def _names_in(source: Source, subfolder: str) -> list[str]:
    return sorted(PurePosixPath(file).name for file in source.files if _parent(file) == subfolder)


def _has_tokenizer(names: list[str]) -> bool:
    vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt")
    return any(name in vocabularies or name.endswith((".model", ".tiktoken")) for name in names)


def _holdings(source: Source) -> str:
    folders = {_parent(file) for file in source.files}
    usable = [name for name in folders if name and weights_by_kind(_names_in(source, name))]
    return f" Weights are in: {listed(usable)}. Choose one with `checkpoint`." if usable else ""


def _explain_no_weights(source: Source, where: str, names: list[str]) -> str:
    message = f"{where} holds no weights (adapter_model.safetensors, model.safetensors or .bin)."
    if "zero_to_fp32.py" in names:
        return f"{message} It is a DeepSpeed checkpoint: run its zero_to_fp32.py first."
    if any(name.endswith(".gguf") for name in names):
        return f"{message} GGUF files are for llama.cpp: give the folder that training saved."
    return message + (_holdings(source) or " Give the folder that `save_pretrained` wrote.")
