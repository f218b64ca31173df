"""Tell adapters, full models and Trainer folders apart, and fetch the one that is meant."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from huggingface_hub import constants

from serve_app.errors import LoadError, listed, without_paths
from serve_app.files.damage import EmptyWeightsError, check_weights
from serve_app.files.sources import Source, open_repository, open_source, read_json
from serve_app.files.weight_files import (
    CONFIG_FILE,
    INDEX_FILES,
    Kind,
    indexed_shards,
    is_trainer_state,
    unused_file_findings,
    weights_by_kind,
)
from serve_app.findings import Code, Finding

Wanted = Literal["auto", "adapter", "full"]

RECIPE_FILE = "recipe.yaml"
"""llm-compressor's. Nothing else shows that it has rescaled a model."""
SIDE_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm", RECIPE_FILE)
NAMED_TEMPLATES = "additional_chat_templates"
STAGE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
"""Those of sentence-transformers' stages, such as `1_Pooling`."""
CHECKPOINT = re.compile(r"checkpoint-(\d+)")


@dataclass(frozen=True)
class Pin:
    """Weights, named so exactly that every replica finds the same ones."""

    location: str
    """A folder, a bucket's URL, or a hub repository."""
    commit: str | None
    subfolder: str
    kind: Kind
    findings: tuple[Finding, ...] = ()
    """What was found while choosing them."""

    def open(self) -> Source:
        if self.commit:
            return open_repository(self.location, self.commit)
        return open_source(self.location)


@dataclass(frozen=True)
class Artifact:
    """Weights that are on this machine's disk, and look whole."""

    kind: Kind
    name: str
    folder: Path
    weight_files: tuple[Path, ...]
    tokenizer_folder: Path | None
    checkpoint: str | None
    findings: tuple[Finding, ...]

    @property
    def config_folders(self) -> list[Path]:
        """Its folder, and then the run's if it is a checkpoint: some files are saved only once."""
        if self.checkpoint or CHECKPOINT.fullmatch(self.folder.name):
            return [self.folder, self.folder.parent]
        return [self.folder]


class WrongKindError(LoadError):
    """An adapter where a full model is wanted, or the reverse."""


class _AmbiguousError(LoadError):
    """Only the user can say which weights are meant."""


def locate(spec: str, wanted: Wanted = "auto", source: Source | None = None) -> Artifact:
    """Choose and fetch in one go, for weights that no other process must agree on."""
    source = source or open_source(spec)
    return fetch(choose(source, spec, None, wanted), source)


def choose(source: Source, spec: str, checkpoint: str | None, wanted: Wanted) -> Pin:
    """Which weights of `source` are meant. None are downloaded."""
    try:
        pin = _choose_subfolder(source, spec, checkpoint, wanted)
    except WrongKindError:
        raise
    except LoadError as error:
        raise source.hub_error or error from None  # the cache may hold only a part
    is_branch = source.commit is not None and source.commit not in spec
    if source.hub_error and is_branch and not constants.HF_HUB_OFFLINE:
        message = f"The cached commit {source.commit} is used, and may be old. {source.hub_error}"
        return replace(pin, findings=(*pin.findings, Finding(Code.CACHED_REVISION, message)))
    return pin


def fetch(pin: Pin, source: Source | None = None) -> Artifact:
    """Download the weights if need be, and check that they are whole."""
    source = source or pin.open()
    names = source.names_in(pin.subfolder)
    weights = weights_by_kind(names)
    if pin.kind not in weights:
        raise source.hub_error or LoadError(_explain_no_weights(source, pin.location, names))
    root = fetch_side_files(source, pin.subfolder)
    folder = root / pin.subfolder
    config = read_json(folder / CONFIG_FILE[pin.kind])
    used = weights.pop(pin.kind)
    if pin.kind == "full":
        _refuse_mlx_quantization(config, folder)
        used = indexed_shards(folder, used)
        _refuse_a_stale_index(folder, names, used)
    source.fetch(str(PurePosixPath(pin.subfolder, name)) for name in used)

    findings = list(pin.findings)
    for name in used:
        with (folder / name).open("rb") as stream:
            findings += check_weights(stream, folder / name, pin.kind)
    for other_kind, declined in weights.items():
        if CONFIG_FILE[other_kind] in names:  # a whole model or adapter, that was not chosen
            names = [name for name in names if name not in declined]
    findings += unused_file_findings(folder, source.name, names, used)
    return Artifact(
        kind=pin.kind,
        name=source.name,
        folder=folder,
        weight_files=tuple(folder / name for name in used),
        tokenizer_folder=_tokenizer_folder(folder, root),
        checkpoint=pin.subfolder or None,
        findings=tuple(findings),
    )


def fetch_side_files(source: Source, subfolder: str = "") -> Path:
    """The local root of `source`, with the configs and tokenizer of `subfolder` and of the root."""
    templates = str(PurePosixPath(subfolder, NAMED_TEMPLATES))
    folders = {"", subfolder, NAMED_TEMPLATES, templates}
    side_files = (file for file in source.files if file.endswith(SIDE_FILES))
    wanted = [file for file in side_files if file.rpartition("/")[0] in folders]
    for file in source.files:
        if STAGE_FILE.fullmatch(file.removeprefix(f"{subfolder}/")):
            wanted.append(file)
    return source.fetch(wanted)


def checkpoint_names(source: Source) -> list[str]:
    """The newest first."""
    top_level = {file.partition("/")[0] for file in source.files}
    names = filter(CHECKPOINT.fullmatch, top_level)
    return sorted(names, key=lambda name: -int(name.removeprefix("checkpoint-")))


def has_tokenizer(names: list[str]) -> bool:
    vocabularies = ("tokenizer.json", "vocab.json", "vocab.txt")
    return any(name in vocabularies or name.endswith((".model", ".tiktoken")) for name in names)


def broken_checkpoint(name: str, error: LoadError, remedy: str) -> Finding:
    cause = without_paths(str(error))
    return Finding(Code.BROKEN_CHECKPOINT, f"{name} cannot be used. {cause} {remedy}")


def _choose_subfolder(source: Source, spec: str, checkpoint: str | None, wanted: Wanted) -> Pin:
    if checkpoint:
        subfolder = f"checkpoint-{checkpoint}" if checkpoint.isdigit() else checkpoint.strip("/")
        if not source.names_in(subfolder):
            raise LoadError(f"{spec} has no subfolder {subfolder}.{_holdings(source)}")
        return _pin(source, spec, subfolder, wanted)
    candidates = checkpoint_names(source)
    if not candidates:
        return _pin(source, spec, "", wanted)
    if weights_by_kind(source.names_in("")):
        candidates.insert(0, "")
    return _newest_usable(source, spec, candidates, wanted)


def _newest_usable(source: Source, spec: str, candidates: list[str], wanted: Wanted) -> Pin:
    """Passing over newer weights is a finding, since older ones give other answers."""
    broken: dict[str, LoadError] = {}
    for subfolder in candidates:
        try:
            pin = _pin(source, spec, subfolder, wanted)
            if source.folder:
                fetch(pin, source)
        except LoadError as error:
            is_final_save = not subfolder and not isinstance(error, EmptyWeightsError)
            if is_final_save or isinstance(error, _AmbiguousError):
                raise
            broken[subfolder or "The final save"] = error
            continue
        remedy = f"To serve the newest usable one, set `checkpoint: {subfolder}`."
        findings = (broken_checkpoint(name, error, remedy) for name, error in broken.items())
        return replace(pin, findings=tuple(findings))
    raise LoadError(f"No checkpoint in {spec} is usable. The newest: {next(iter(broken.values()))}")


def _pin(source: Source, spec: str, subfolder: str, wanted: Wanted) -> Pin:
    where = f"{spec}/{subfolder}" if subfolder else spec
    names = source.names_in(subfolder)
    weights = weights_by_kind(names)
    if not weights:
        raise LoadError(_explain_no_weights(source, where, names))
    if len(weights) > 1 and wanted == "auto":
        if _is_a_full_model(source, subfolder, weights["full"][0]):
            raise _AmbiguousError(
                f"{where} holds both a full model and an adapter. If the adapter was merged into "
                "that model, applying it again would be wrong. Set `weights: full` to serve the "
                "model as it is, or `weights: adapter` to apply the adapter to its base."
            )
        wanted = "adapter"
    kind = next(iter(weights)) if wanted == "auto" else wanted
    if kind not in weights:
        needed = "an adapter" if kind == "adapter" else "a full model"
        [others] = weights.values()
        raise WrongKindError(f"{where} should hold {needed}, but has {listed(others)}.")
    if CONFIG_FILE[kind] not in names:
        raise LoadError(
            f"{where} has weights but no {CONFIG_FILE[kind]}. Copy it from the training output."
        )
    return Pin(pinned_location(source, spec), source.commit, subfolder, kind)


def pinned_location(source: Source, spec: str) -> str:
    """A link is followed now, since it may point elsewhere by the time a later replica starts."""
    if source.folder is None:
        return source.bucket.url if source.bucket else source.name
    # A relative path, or the demo's, may start from another place on each node.
    path = Path(spec).expanduser()
    is_fixed = Path(spec).is_absolute() or path.is_symlink()
    return str(source.folder) if is_fixed else spec


def _is_a_full_model(source: Source, subfolder: str, weight_file: str) -> bool:
    if CONFIG_FILE["full"] not in source.names_in(subfolder):
        return False
    return not (source.folder and is_trainer_state(source.folder / subfolder / weight_file))


def _refuse_a_stale_index(folder: Path, names: list[str], used: list[str]) -> None:
    """transformers would follow the index, and look for shards that are gone."""
    index = INDEX_FILES[0]
    if index in names and used[0].endswith(".bin"):
        raise LoadError(
            f"{folder} has a {index} whose shards are gone. If {used[0]} is the model, remove "
            "that index. Otherwise copy the shards again."
        )


def _refuse_mlx_quantization(config: dict[str, object], folder: Path) -> None:
    quantization = config.get("quantization")
    if isinstance(quantization, dict) and "group_size" in quantization:
        raise LoadError(
            f"{folder} is quantized in MLX's format, which transformers cannot read. Use the "
            "unquantized model, or save one with `mlx_lm.fuse --dequantize`."
        )


def _tokenizer_folder(folder: Path, root: Path) -> Path | None:
    """A Trainer often saves the tokenizer once, beside its checkpoints."""
    run = folder.parent if CHECKPOINT.fullmatch(folder.name) else root
    for place in (folder, run):
        if has_tokenizer([file.name for file in place.iterdir()]):
            return place
    return None


def _holdings(source: Source) -> str:
    folders = {file.rpartition("/")[0] for file in source.files}
    usable = [name for name in folders if name and weights_by_kind(source.names_in(name))]
    return f" Weights are in: {listed(usable)}. Choose one with `checkpoint`." if usable else ""


def _explain_no_weights(source: Source, where: str, names: list[str]) -> str:
    message = f"{where} holds no weights (adapter_model.safetensors, model.safetensors or .bin)."
    for index in INDEX_FILES:
        if index in names:
            return f"{message} The shards that its {index} names are gone. Copy it again."
    if "zero_to_fp32.py" in names:
        return f"{message} It is a DeepSpeed checkpoint: run its zero_to_fp32.py first."
    if any(name.endswith(".gguf") for name in names):
        return f"{message} GGUF files are for llama.cpp: give the folder that training saved."
    return message + (_holdings(source) or " Give the folder that `save_pretrained` wrote.")
