"""The recipes that have given PEFT's tensors, by the layout of the adapters that they convert."""

import threading
from collections.abc import Hashable
from contextlib import suppress

from cachetools import LRUCache
from pydantic import TypeAdapter, ValidationError

from serve_app.adapters.direct import Recipe
from serve_app.engine.proofs import Proofs

_REMEMBERED_LAYOUTS = 64
_JSON = TypeAdapter(Recipe)


class ProvenRecipes:
    """Any thread may use it. With `proofs`, later replicas on the same kernels have them too."""

    def __init__(self, proofs: Proofs | None, kernels_name: str | None) -> None:
        self._proofs = proofs
        self._kernels_name = kernels_name
        self._recent = LRUCache[Hashable, Recipe](_REMEMBERED_LAYOUTS)
        self._lock = threading.Lock()

    def get(self, layout: Hashable | None) -> Recipe | None:
        if layout is None:
            return None
        with self._lock:
            if layout not in self._recent and (kept := self._read(layout)):
                self._recent[layout] = kept
            return self._recent.get(layout)

    def add(self, layout: Hashable, recipe: Recipe) -> None:
        with self._lock:
            self._recent[layout] = recipe
        if self._proofs:
            self._proofs.write((self._kernels_name, layout), _JSON.dump_json(recipe).decode())

    def _read(self, layout: Hashable) -> Recipe | None:
        text = self._proofs.read((self._kernels_name, layout)) if self._proofs else None
        with suppress(ValidationError):  # another replica is still writing it
            return _JSON.validate_json(text) if text else None
        return None
