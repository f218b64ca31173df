"""The `args` of a Serve config. docs/settings.md is generated from its groups' descriptions."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from pydantic import (
    BaseModel,
    ValidationError,
    model_validator,
)

from serve_app import constraints as c
from serve_app.errors import SettingsError, did_you_mean, listed
from serve_app.settings.engine import EngineSettings
from serve_app.settings.model import CatalogSettings, ModelSettings
from serve_app.settings.server import KeySettings, ServerSettings
from serve_app.settings.text import TextSettings
from serve_app.settings.values import Section

_Model = TypeVar("_Model", bound=BaseModel)


class Settings(ServerSettings, TextSettings, EngineSettings, CatalogSettings, ModelSettings):
    """All keys. A layer that needs only one group of them takes that group's type."""

    @model_validator(mode="after")
    def _nothing_that_a_handler_ignores(self) -> Self:
        if not self.handler:
            return self
        ignored = [
            name
            for name in _NOT_FOR_A_HANDLER
            if getattr(self, name) != Settings.model_fields[name].default
        ]
        if ignored:
            raise ValueError(
                f"`handler` loads and runs the model itself, so {listed(ignored)} would do "
                "nothing. Remove them, or remove `handler`"
            )
        return self

    @property
    def takes_changes(self) -> bool:
        """Whether requests may load adapters, move aliases and pause."""
        return bool(self.load_roots) or any(key.admin for key in self.keys.values())

    def for_one_user(self) -> Self:
        """Where all requests come from the same person, they may share all prefixes."""
        if "prefix_cache" in self.model_fields_set:
            return self
        return self.model_copy(update={"prefix_cache": True})


_NOT_FOR_A_HANDLER = (
    {*ModelSettings.model_fields, *CatalogSettings.model_fields, *TextSettings.model_fields}
    | {"max_total_tokens", "reply_format", "tensor_parallel_size", "usage_log"}
) - {"model", "revision", "handler", "allow"}


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate those of one base, naming every wrong key."""
    if isinstance(values, Mapping) and values.get("models"):
        raise SettingsError("This takes one base, and `models` has several. Give the name of one.")
    return validated(Settings, values)


def validated(kind: type[_Model], values: object) -> _Model:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        lines = dict.fromkeys(_describe(problem) for problem in error.errors())
        raise SettingsError("The settings are wrong. " + " ".join(lines)) from None


def with_user_config(settings: Settings, user_config: object) -> Settings:
    """`settings`, with the `adapters` and `aliases` of Ray's `user_config` laid over by name."""
    named: dict[str, Any] = {"adapters": settings.adapters, "aliases": settings.aliases}
    given = {} if user_config is None else user_config
    if not isinstance(given, Mapping):
        raise SettingsError("`user_config` should be an object with `adapters` or `aliases`.")
    for key, entries in given.items():
        if key not in named:
            raise SettingsError(
                f"`user_config` takes only `adapters` and `aliases`, and has {key!r}."
                f"{did_you_mean(str(key), named)} Other settings go under `args`."
            )
        if entries is not None:
            named[key] = named[key] | dict(entries) if isinstance(entries, Mapping) else entries
    checked = parse_settings({"model": settings.model, **named})
    return settings.model_copy(update={key: getattr(checked, key) for key in named})


def sections() -> dict[str, type[BaseModel]]:
    """Each group of keys, by the prefix that its keys have."""
    nested = {
        f"{name}.": type(field.default)
        for name, field in Settings.model_fields.items()
        if isinstance(field.default, Section)
    }
    return {"": Settings, **nested, "keys.NAME.": KeySettings}


def _describe(problem: Mapping[str, Any]) -> str:
    key = c.location(problem)
    if key.startswith(("num_gpus", "num_cpus")) and problem["type"] != "value_error":
        return f"`{problem['loc'][0]}`: Input should be `auto` or a number from 0 up."
    if key.startswith("prefix_cache"):
        return "`prefix_cache`: Input should be `scoped`, `true` or `false`."
    if not key:
        return f"{c.cause(problem)}."
    if problem["type"] != "extra_forbidden":
        return f"`{key}`: {c.cause(problem)}."
    known = [prefix + name for prefix, model in sections().items() for name in model.model_fields]
    misplaced = [name for name in known if name.split(".")[-1] == problem["loc"][-1]]
    hint = f" Did you mean {misplaced[0]!r}?" if misplaced else did_you_mean(key, known)
    return f"`{key}` is not a setting.{hint}"
