"""Resolve each hub branch to one commit, so that every replica loads the same weights."""

import logging
from pathlib import Path

from serve_app.errors import LoadError
from serve_app.files.locate import base_named_by
from serve_app.files.sources import local_path, open_source
from serve_app.files.weight_files import CONFIG_FILE

logger = logging.getLogger(__name__)


def pinned(spec: str, revision: str | None = None) -> str:
    """`spec` as `org/name@commit`. A folder stays as it is, and so does what cannot be reached."""
    if local_path(spec):
        return spec
    try:
        return f"{spec.partition('@')[0]}@{_snapshot(spec, revision).name}"
    except LoadError as error:
        logger.warning("Each replica will look %s up for itself. %s", spec, error)
        return f"{spec.partition('@')[0]}@{revision}" if revision else spec


def base_of(spec: str, checkpoint: str | None) -> str | None:
    """The base that the adapter in `spec` names, or None if it is not plainly an adapter."""
    try:
        root, name = local_path(spec) or _snapshot(spec, None), CONFIG_FILE["adapter"]
        files = list(root.glob(name))
        if checkpoint or not (files or (root / CONFIG_FILE["full"]).exists()):
            files = list(root.glob(f"*/{name}"))  # a Trainer's checkpoints share their base
        bases = {base_named_by(file.parent) for file in files}
    except LoadError:
        return None
    return bases.pop() if len(bases) == 1 else None


def base_config_folder(
    model: str, revision: str | None, checkpoint: str | None, base_model: str | None
) -> Path:
    """The folder with the full model's config.json. No weights are fetched."""
    model = pinned(model, revision)
    base = base_model or base_of(model, checkpoint)
    root, name = local_path(base or model) or _snapshot(base or model, None), CONFIG_FILE["full"]
    if not (files := [*root.glob(name), *root.glob(f"*/{name}")]):
        raise LoadError(f"{base or model} has no {name}. If it is an adapter, set `base_model`.")
    return files[0].parent


def _snapshot(spec: str, revision: str | None) -> Path:
    """The hub's cache names each snapshot by its commit. Only the configs are fetched."""
    source = open_source(spec, revision)
    return source.fetch([file for file in source.files if file.endswith("config.json")])
