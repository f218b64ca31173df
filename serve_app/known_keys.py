"""Know it, or refuse it: every key is applied, is known to change nothing, or is refused by name.

Requests, tables and saved configs all list the keys that they know. No list of bad keys decides.
"""

from collections.abc import Collection, Container, Mapping
from typing import Any


class _AnyValue:
    def __contains__(self, value: object) -> bool:
        return True


Harmless = Mapping[str, Container[object]]
"""Keys that are not applied, each with the values at which it changes nothing."""

OFF: tuple[object, ...] = (0, "", [], {})  # 0 also equals false


def always(keys: str) -> dict[str, Container[object]]:
    """For keys, separated by spaces, that change nothing at any value."""
    return dict.fromkeys(keys.split(), _AnyValue())


def when(values: Container[object], keys: str) -> dict[str, Container[object]]:
    """For keys, separated by spaces, that change nothing only at one of `values`."""
    return dict.fromkeys(keys.split(), values)


def unapplied(given: Mapping[str, Any], applied: Collection[str], harmless: Harmless) -> list[str]:
    """The keys that would be dropped, and could have changed an answer. A null is no value."""
    return [
        key
        for key, value in given.items()
        if value is not None and key not in applied and value not in harmless.get(key, ())
    ]
