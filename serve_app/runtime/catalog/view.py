"""The catalog as one API key sees it. A name that it may not use is like one that is not there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from serve_app.errors import Fault, RequestError, unknown_adapter
from serve_app.info import ModelInfo
from serve_app.messages import BASE_NAME, DEFAULT_NAME, Access, plain_adapter_name
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.catalog.names import sides
from serve_app.runtime.loaded import LoadedAdapter


class View:
    def __init__(self, catalog: Catalog, access: Access) -> None:
        self._catalog = catalog
        self._access = access
        self._changes_nothing = access.sees_all and not access.base

    def allows(self, name: str) -> bool:
        return self._access.sees_all or any(map(self._access.allows, self._catalog.spellings(name)))

    @contextmanager
    def asking_for(self, asked: str | None) -> Iterator[None]:
        """Refuses a name that is not allowed, and keeps other such names out of any error."""
        name = plain_adapter_name(asked)
        if not self.allows(name):
            raise self._unknown(name)
        try:
            yield
        except RequestError as error:
            if not all(map(self.allows, sides(self._catalog.names.aliases.get(name, {})))):
                message = f"The alias {self._access.public(name)!r} cannot be served now."
                raise RequestError(message, error.fault, "model") from None
            if error.fault is Fault.UNKNOWN_MODEL and not self._changes_nothing:
                raise self._unknown(name) from None
            raise

    def label(self, own_name: str, asked: str | None) -> str:
        """What replies and errors call an adapter. One behind an alias may be hidden."""
        name = own_name if self.allows(own_name) else plain_adapter_name(asked)
        if not self._access.base:
            return name
        spellings = self._catalog.spellings(name)
        usual = (each for each in (DEFAULT_NAME, BASE_NAME) if each in spellings)
        return self._access.public(next(usual, name))

    def labelled(self, loaded: LoadedAdapter, asked: str | None) -> LoadedAdapter:
        return (
            loaded
            if self._changes_nothing
            else replace(loaded, name=self.label(loaded.name, asked))
        )

    def info(self, info: ModelInfo) -> ModelInfo:
        if self._access.sees_all:
            return info
        allows = self.allows
        aliases = {
            name: {side: share for side, share in shares.items() if allows(side)}
            for name, shares in info.aliases.items()
            if allows(name)
        }
        return replace(
            info,
            model_id=info.model_id if allows(info.model_id) else "",
            base_model=info.base_model if allows(BASE_NAME) else "",
            adapter_names=list(filter(allows, info.adapter_names)),
            adapters=[each for each in info.adapters if allows(each.name)],
            broken_adapters={k: cause for k, cause in info.broken_adapters.items() if allows(k)},
            aliases=aliases,
            update_error=None,  # these two are the operator's, and may name any adapter
            findings=[],
        )

    def _unknown(self, name: str) -> RequestError:
        choices = filter(self.allows, self._catalog.choices(self._catalog.names))
        public = self._access.public
        return unknown_adapter(public(name), list(map(public, choices)))
