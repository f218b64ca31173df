"""Decide once which weights the settings mean, for every replica and every command."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from serve_app.errors import LoadError, listed
from serve_app.files.hub import HubError
from serve_app.files.locate import (
    CHECKPOINT,
    Pin,
    WrongKindError,
    choose,
    fetch,
    fetch_side_files,
    has_tokenizer,
    pinned_location,
)
from serve_app.files.preflight import check_files
from serve_app.files.sources import Source, local_path, open_source, read_json
from serve_app.files.weight_files import CONFIG_FILE, WEIGHT_SUFFIXES
from serve_app.findings import Code, Finding
from serve_app.settings import Settings
from serve_app.settings.values import is_bucket

_SET_BASE = "Set `base_model` to the hub id or folder of the model that it was trained on."


@dataclass(frozen=True)
class Resolved:
    model: Pin
    base: Pin
    """The same as `model`, if that is a full model."""
    adapters: Mapping[str, Pin] = field(default_factory=dict)
    tokenizer: Pin | None = None
    original: Pin | None = None


def resolve(settings: Settings) -> Resolved:
    """Pin every folder, commit and checkpoint. Folders are checked; no weights are downloaded."""
    check_files(settings)
    source = open_source(settings.model, settings.revision)
    if settings.handler:  # which may load anything from its folder
        return Resolved(_whole(source, settings.model), _whole(source, settings.model))
    model = _checked(choose(source, settings.model, settings.checkpoint, settings.weights))
    adapters = {name: pin_adapter(spec) for name, spec in settings.adapters.items()}
    if model.kind == "adapter":
        base = _pin_base(settings.base_model or _base_named_in(source, model.subfolder))
    else:
        unserved = _unserved_inner_adapters(source, model, settings)
        model = base = replace(model, findings=(*model.findings, *unserved))
    tokenizer = _pin_tokenizer(settings.tokenizer) if settings.tokenizer else None
    original = _pin_base(settings.original_base) if settings.original_base else None
    return Resolved(model, base, adapters, tokenizer, original)


def pin_adapter(spec: str) -> Pin:
    return _checked(choose(open_source(spec), spec, None, "adapter"))


def base_config_folder(settings: Settings) -> Path:
    """The folder with the full model's config.json. Its weights need not be there."""
    source = open_source(settings.model, settings.revision)
    subfolder = ""
    if any(file.endswith(WEIGHT_SUFFIXES) for file in source.files):
        model = choose(source, settings.model, settings.checkpoint, settings.weights)
        subfolder = model.subfolder
        if model.kind == "adapter":
            spec = settings.base_model or _base_named_in(source, subfolder)
            as_the_model = {"model": spec, "revision": None, "checkpoint": None, "weights": "full"}
            return base_config_folder(settings.model_copy(update=as_the_model))
    config = str(PurePosixPath(subfolder, CONFIG_FILE["full"]))
    if config not in source.files:
        raise LoadError(f"{source.name} has no {config}. If it is an adapter, set `base_model`.")
    return fetch_side_files(source, subfolder) / subfolder


def _checked(pin: Pin) -> Pin:
    """A damaged folder is found at once, before torch's slow import or a replica's start."""
    if pin.commit is None and not is_bucket(pin.location):
        fetch(pin)
    return pin


def _whole(source: Source, spec: str) -> Pin:
    return Pin(pinned_location(source, spec), source.commit, "", "full")


def _pin_tokenizer(spec: str) -> Pin:
    source = open_source(spec)
    if not has_tokenizer(source.names_in("")):
        raise source.hub_error or LoadError(f"{spec} holds no tokenizer files.")
    return _whole(source, spec)


def _pin_base(spec: str) -> Pin:
    try:
        return _checked(choose(open_source(spec), spec, None, "full"))
    except WrongKindError:
        raise LoadError(
            f"The adapter's base, {spec}, is itself an adapter. If one was trained on top of the "
            "other, merge the first into its own base with `merge_and_unload`, save that, and "
            "set `base_model` to it."
        ) from None
    except LoadError as error:
        kind = type(error) if isinstance(error, HubError) else LoadError
        raise kind(f"The adapter's base cannot be loaded. {error} {_SET_BASE}") from None


def _base_named_in(source: Source, subfolder: str) -> str:
    file = PurePosixPath(subfolder, CONFIG_FILE["adapter"])
    root = source.fetch([str(file)])
    config = read_json(root / file)
    adapter = f"The adapter in {root / subfolder}"
    named = config.get("base_model_name_or_path") or config.get("model")  # the second is MLX's
    if not named or not isinstance(named, str):
        raise LoadError(f"{adapter} does not name its base. {_SET_BASE}")
    path = local_path(named)
    if path and not path.is_dir():
        raise LoadError(
            f"{adapter} names the base {named}, a path that does not exist here; it was "
            f"probably on the training machine. {_SET_BASE}"
        )
    revision = config.get("revision")
    # Unsloth once signed its adapters in this field.
    if path or not revision or revision == "unsloth":
        return named
    return f"{named}@{revision}"


def _unserved_inner_adapters(source: Source, model: Pin, settings: Settings) -> Iterator[Finding]:
    """Some trainers leave the untrained weights at the top, and the adapter in a subfolder."""
    served = {Path(spec).expanduser().resolve() for spec in settings.adapters.values()}
    adapter_dir = settings.adapter_dir and Path(settings.adapter_dir).expanduser().resolve()
    inner = []
    for file in map(PurePosixPath, source.files):
        folder = file.parent
        if file.name != CONFIG_FILE["adapter"] or folder.parts[:-1] != Path(model.subfolder).parts:
            continue
        here = source.folder and (source.folder / folder).resolve()
        is_served = here and (here in served or here.parent == adapter_dir)
        if folder.name and not CHECKPOINT.fullmatch(folder.name) and not is_served:
            inner.append(folder.name)
    if inner and settings.weights != "full":
        yield Finding(
            Code.INNER_ADAPTER,
            f"{source.name} has an adapter in its subfolder {listed(inner)}, which is not applied. "
            "Give that subfolder as `model`, with this folder as `base_model`. If it was merged "
            "into these weights, set `weights: full`.",
        )
