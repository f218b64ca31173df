"""Which base a request means. One that its key may not see is like one that is not there."""

import asyncio
from collections.abc import Mapping, Sequence

from serve_app.errors import Fault, RequestError, listed, unknown_adapter
from serve_app.messages import DEFAULT_NAME, DEFAULT_NAMES
from serve_app.protocols.payload import flattened
from serve_app.serving.base import Base
from serve_app.serving.keys import Key
from serve_app.settings.endpoint import reaches


class Bases:
    def __init__(self, bases: Sequence[Base]) -> None:
        self.all = bases

    def seen_by(self, key: Key) -> list[Base]:
        """The first is the key's default."""
        return [base for base in self.all if any(reaches(each, base.name) for each in key.patterns)]

    async def for_payload(self, key: Key, payload: object) -> Base:
        """It is asked before the payload is parsed, since parsing follows the base's settings."""
        if not self.all[0].name:
            return self.all[0]
        names = [name for name in _names_in(payload) if name not in DEFAULT_NAMES]
        base = await self.named(key, *names)
        if not names and not key.access(base.name).allows(DEFAULT_NAME):
            message = "model: this key has no default, so name one. /v1/models lists them."
            raise RequestError(message, Fault.UNKNOWN_MODEL, field="model")
        return base

    async def named(self, key: Key, *given: str | None, may_be_new: bool = False) -> Base:
        """A name is BASE, BASE:ADAPTER, or an adapter's that only one base has."""
        if not self.all[0].name:
            return self.all[0]
        names = [name for name in given if name and name not in DEFAULT_NAMES]
        seen = self.seen_by(key)
        prefixes = {name.partition(":")[0] for name in names}
        found = [base for base in seen if base.name in prefixes]
        if len(found) > 1:
            message = f"model: a request takes one base, and this names {_listed(found)}."
            raise RequestError(message, field="model")
        if not found and names:
            found = await asyncio.to_thread(_with_adapter, seen, key, names[0], may_be_new)
        if not (found or seen):
            raise unknown_adapter("default", [])
        return (found or seen)[0]


def _with_adapter(bases: list[Base], key: Key, name: str, may_be_new: bool) -> list[Base]:
    found = [base for base in bases if base.has(key, name)]
    if len(found) > 1:
        message = f"model: {_listed(found)} each have {name[:100]!r}. Write BASE:ADAPTER."
        raise RequestError(message, field="model")
    if not found and (":" in name or not may_be_new):
        choices = [key.access(base.name).public(each) for base in bases for each in base.names(key)]
        raise unknown_adapter(name, choices)
    return found


def _names_in(payload: object) -> list[str]:
    """The one that wins comes first. Whatever is wrong with them is left to the parser."""
    given = flattened(payload) if isinstance(payload, Mapping) else {}
    blend = given["adapters"] if isinstance(given.get("adapters"), Mapping) else ()
    names = (given.get("adapter_id"), given.get("adapter"), *blend, given.get("model"))
    return [name for name in names if isinstance(name, str)]


def _listed(bases: list[Base]) -> str:
    return listed(base.name for base in bases)
