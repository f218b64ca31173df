"""The settings of a whole server: those of each base, and the API keys for all of them."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from serve_app.errors import SettingsError, listed
from serve_app.messages import BASE_NAME, DEFAULT_NAMES
from serve_app.settings import Settings, parse_settings, sections, validated
from serve_app.settings.server import KeySettings, Name
from serve_app.settings.values import Section

_SHARED = ("api_key_sha256", "auth", "keys", "allowed_origins", "ingress_replicas", "usage_log")
_SHARED_LIMITS = ("max_body_bytes", "max_text_bytes")  # a body is read before its base is known


class _Models(Section):
    models: dict[Name, dict[str, Any]] = {}


class _Keys(Section):
    keys: dict[Name, KeySettings | None] = {}


def args_of_bases(args: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """By each base's name. A config with one `model` has one, whose name is empty."""
    entries = validated(_Models, {"models": args.get("models")}).models
    defaults = {key: value for key, value in args.items() if key != "models"}
    return {name: laid_over(entry, defaults) for name, entry in entries.items()} or {"": defaults}


def laid_over(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Sections such as `limits` are merged key by key."""
    merged = {**defaults, **given}
    for key in given.keys() & defaults.keys():
        are_maps = isinstance(given[key], Mapping) and isinstance(defaults[key], Mapping)
        if are_maps and f"{key}." in sections():
            merged[key] = {**defaults[key], **given[key]}
    return merged


def parse_bases(args: Mapping[str, Any]) -> dict[str, Settings]:
    """The first is the default. What holds for the whole server is the same in each."""
    bases = {}
    for name, values in args_of_bases(args).items():
        try:
            bases[name] = parse_settings(values)
        except SettingsError as error:
            raise SettingsError(f"`models.{name}`: {error}" if name else str(error)) from None
    for name, entry in (args.get("models") or {}).items():
        _check_entry(str(name), entry, bases[str(name)])
    first = next(iter(bases.values()))
    _check_keys(first.keys, bases)
    return bases


def keys_with_user_config(
    bases: Mapping[str, Settings], user_config: object
) -> dict[str, KeySettings]:
    """Those of the Ingress's `user_config` are laid over by name, and null revokes one."""
    given = {} if user_config is None else user_config
    if not isinstance(given, Mapping) or given.keys() - {"keys"}:
        raise SettingsError(
            "The Ingress's `user_config` takes only `keys`. Put adapters and aliases under the "
            "deployment `Model`."
        )
    changed = next(iter(bases.values())).keys | validated(_Keys, given).keys
    keys = {name: key for name, key in changed.items() if key}
    _check_keys(keys, bases)
    return keys


def reaches(pattern: str, base: str) -> bool:
    """Whether the pattern can match any name of that base."""
    return not base or fnmatchcase(base, pattern.partition(":")[0])


def _check_entry(name: str, entry: Mapping[str, Any], settings: Settings) -> None:
    if name in {BASE_NAME, *DEFAULT_NAMES}:
        raise SettingsError(f"`models`: the name {name!r} is reserved; give this base another.")
    if settings.handler:
        raise SettingsError("A `handler` answers every request itself, so remove `models`.")
    misplaced = [key for key in _SHARED if key in entry]
    misplaced += [f"limits.{key}" for key in _SHARED_LIMITS if key in (entry.get("limits") or {})]
    if misplaced:
        raise SettingsError(
            f"`models.{name}`: {listed(misplaced)} must be the same for all. Put that at the top."
        )


def _check_keys(keys: Mapping[str, KeySettings], bases: Mapping[str, Settings]) -> None:
    first = next(iter(bases.values()))
    owners = {first.api_key_sha256: "api_key_sha256"}
    for name, key in keys.items():
        for digest in key.sha256:
            if owners.setdefault(digest, f"keys.{name}") != f"keys.{name}":
                raise SettingsError(f"`keys.{name}` has the same hash as `{owners[digest]}`.")
        if key.admin and "*" not in key.models:
            raise SettingsError(
                f"`keys.{name}`: an admin could load any weights, so remove `models`."
            )
        if first.handler and (key.models != ["*"] or key.tokens_per_minute):
            raise SettingsError(f"`keys.{name}`: a `handler` has no names or tokens to limit.")
        _check_patterns(name, key.models, bases.keys())


def _check_patterns(key: str, patterns: list[str], bases: Collection[str]) -> None:
    for pattern in patterns:
        if not any(reaches(pattern, base) for base in bases):
            raise SettingsError(
                f"`keys.{key}.models`: {pattern!r} matches no base. Write BASE or BASE:ADAPTER, "
                f"with one of {listed(bases)}."
            )
