"""A row's adapter: one of the catalog's, or a blend of several that lasts while rows use it."""

import hashlib
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from serve_app.adapters.adapter import BlendedAdapter, as_lowered
from serve_app.adapters.peft.towers import AdaptedTowers
from serve_app.engine.blending import why_not_additive
from serve_app.errors import RequestError
from serve_app.messages import RowSpec
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.view import View
from serve_app.runtime.loaded import LoadedAdapter

_NAME = "blend"
_NO_TOWERS = AdaptedTowers({}, damage="Towers cannot be blended.")


def blend_version(versions: Sequence[tuple[str, float]]) -> str:
    return hashlib.sha256(repr(sorted(versions)).encode()).hexdigest()[:16]


class RowAdapters:
    """Every `acquire` that returns an adapter needs its `release`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._leases_of_blends: dict[LoadedAdapter, ExitStack] = {}
        self._users = Counter[str]()
        self._lock = threading.Lock()

    def acquire(self, spec: RowSpec, may_load: bool) -> LoadedAdapter | None:
        """None only if it would have to load, and may not."""
        take = self._catalog.acquire if may_load else self._catalog.acquire_if_loaded
        view = View(self._catalog, spec.caller.access)
        if not spec.blend:
            with view.asking_for(spec.adapter):
                return take(spec.adapter, spec.alias_key)
        with ExitStack() as leases:
            parts = []
            for name, weight in spec.blend:
                with view.asking_for(name):
                    part = take(name, spec.alias_key)
                if part is None:
                    return None
                leases.callback(self._catalog.cache.release, part)
                parts.append((view.labelled(part, name), weight))
            blend = _blended(parts)
            with self._lock:
                self._leases_of_blends[blend] = leases.pop_all()
                self._users[blend.version] += 1
        return blend

    def release(self, loaded: LoadedAdapter) -> None:
        leases = self._leases_of_blends.pop(loaded, None)
        if leases is None:
            self._catalog.cache.release(loaded)
            return
        with self._lock:
            self._users -= Counter([loaded.version])
            if loaded.version not in self._users:
                loaded.forget()
        leases.close()


def _blended(parts: Sequence[tuple[LoadedAdapter, float]]) -> LoadedAdapter:
    """The adapter with the most weight gives it its templates and its defaults."""
    for part, _ in parts:
        reason = why_not_additive(part.adapter)
        if part.head:
            reason = "it does not generate text"
        if reason:
            message = f"adapters: {part.name!r} cannot be added to others, because {reason}."
            raise RequestError(message, field="adapters")
    # In one order, so that the sums round alike however the request lists them.
    ordered = sorted(parts, key=lambda each: (-abs(each[1]), each[0].version))
    first = ordered[0][0]
    version = blend_version([(part.version, weight) for part, weight in parts])
    adapter = BlendedAdapter(
        digest=f"{_NAME} {version}",
        vocabulary_size=first.adapter.vocabulary_size,
        parts=[(as_lowered(part.adapter), weight) for part, weight in ordered],
    )
    return replace(
        first,
        name=_NAME,
        version=version,
        admission=replace(first.admission, variants=(adapter,)),
        towers=_NO_TOWERS if any(part.towers for part, _ in parts) else None,
    )
