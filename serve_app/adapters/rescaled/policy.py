"""Decide whether an adapter is served as it is, corrected, or refused."""

import logging
import re
import threading
from collections.abc import Mapping
from pathlib import Path

from cachetools import LRUCache
from huggingface_hub import try_to_load_from_cache

from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.rescaled.correction import corrected, is_affected
from serve_app.adapters.rescaled.original import Original
from serve_app.base.identity import is_this_very_copy, last_part, may_be_rescaled
from serve_app.base.load import Base
from serve_app.base.quantized.choice import quantization_config_in
from serve_app.errors import LoadError, UnsupportedError, without_paths
from serve_app.files.locate import RECIPE_FILE, Artifact, locate
from serve_app.files.sources import local_path, optional_json
from serve_app.findings import Code, Finding
from serve_app.settings.values import is_bucket

logger = logging.getLogger(__name__)

# A recipe may hold Python tags, so it is searched and never loaded.
_RESCALING_STEP = re.compile(rb"(AWQ|SmoothQuant|LogarithmicEqualization)Modifier")
_RESCALED_NAME = re.compile(r"(?<![a-z])(awq|smoothquant)(?![a-z])")
_REMEMBERED_ORIGINALS = 4


class Rescaling:
    def __init__(self, base: Base, location: str, original: Artifact | None) -> None:
        """`location` is where the base comes from. `original` has the files of `original_base`."""
        self._base = base
        self._location = location
        self._is_marked = _says_it_is_rescaled(base.artifact.folder)
        self._is_suspect = self._is_marked or _is_quantized(base.artifact.folder) or bool(original)
        self._originals = LRUCache[Artifact, Original](_REMEMBERED_ORIGINALS)
        self._lock = threading.Lock()
        self._configured = Original(original, base.model) if original else None
        if original and self._configured and not _can_stand_for(original, self._configured):
            raise LoadError(
                f"`original_base`: {original.name} is not the unquantized model that "
                f"{base.artifact.name} was made from."
            )

    def for_this_base(self, name: str, saved: SavedAdapter) -> tuple[SavedAdapter, list[Finding]]:
        named = saved.named_base
        of_a_rescaled_copy = _names_a_rescaled_copy(named)
        if not (self._is_suspect or of_a_rescaled_copy) or not is_affected(saved, self._base.model):
            return saved, []
        artifact = self._base.artifact
        if named == self._location or is_this_very_copy(named, artifact.name, artifact.folder):
            return saved, []
        # Names such as W8A8 do not tell whether that copy is rescaled, as this one is.
        if of_a_rescaled_copy or (self._is_marked and may_be_rescaled(named)):
            message = (
                f"The adapter {name!r} was trained on {without_paths(named)!r}, a copy that AWQ or "
                f"SmoothQuant may have rescaled, and the base is {artifact.name!r}. Serve it on "
                "that very copy."
            )
            return saved, [Finding(Code.RESCALED_BASE, message)]
        try:
            with self._lock:
                return self._corrected_if_need_be(name, saved), []
        except UnsupportedError as error:
            trained_on = repr(without_paths(named)) if named else "a base that it does not name"
            message = (
                f"The adapter {name!r} was trained on {trained_on}, and the base is a copy that "
                f"AWQ or SmoothQuant has rescaled. It cannot be corrected, because {error}. A copy "
                "that is only rounded, as by GPTQ or `quantization: int4`, needs no correction. "
                "Nor does an adapter that was trained on this very copy."
            )
            return saved, [Finding(Code.RESCALED_BASE, message)]

    def _corrected_if_need_be(self, name: str, saved: SavedAdapter) -> SavedAdapter:
        original = self._configured or self._on_this_machine(saved.named_base)
        if original is None and self._is_marked:
            raise UnsupportedError("the original is not at hand: set `original_base` to it")
        if original is None:
            return saved
        if not (original.changed_norms or (self._is_marked and original.has_changed_linears)):
            return saved
        saved = corrected(saved, self._base.model, original)
        logger.info("Adapter %r is corrected for the scales of the base.", name)
        return saved

    def _on_this_machine(self, named: str) -> Original | None:
        """Nothing is downloaded, since it is several times as large as the base."""
        folder = _folder_of(named)
        if folder is None:
            return None
        try:
            artifact = locate(str(folder), "full")
        except LoadError:
            return None
        if artifact not in self._originals:
            self._originals[artifact] = Original(artifact, self._base.model)
        original = self._originals[artifact]
        return original if _can_stand_for(artifact, original) else None


def _can_stand_for(artifact: Artifact, original: Original) -> bool:
    return not _is_quantized(artifact.folder) and original.is_the_same_model


def _saved_quantization(folder: Path) -> Mapping[str, object]:
    config = optional_json(folder / "config.json")
    return quantization_config_in(config, config.get("text_config") or {})


def _is_quantized(folder: Path) -> bool:
    return bool(_saved_quantization(folder))


def _says_it_is_rescaled(folder: Path) -> bool:
    if _saved_quantization(folder).get("quant_method") == "awq":
        return True
    recipe = folder / RECIPE_FILE
    return recipe.is_file() and bool(_RESCALING_STEP.search(recipe.read_bytes()))


def _names_a_rescaled_copy(named: str) -> bool:
    """Its files tell, if they are on this machine."""
    folder = _folder_of(named)
    if folder and folder.is_dir():
        return _says_it_is_rescaled(folder)
    return bool(_RESCALED_NAME.search(last_part(named)))


def _folder_of(named: str) -> Path | None:
    if not named or is_bucket(named):
        return None
    folder = local_path(named)
    if folder:
        return folder
    config = try_to_load_from_cache(named, "config.json")
    return Path(config).parent if isinstance(config, str) else None
