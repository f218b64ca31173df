"""The entries of `/v1/models`."""

from typing import Literal

from typing_extensions import TypedDict

from serve_app.errors import Fault, RequestError
from serve_app.info import ModelInfo
from serve_app.messages import BASE_NAME, DEFAULT_NAME, Access


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    base: str | None
    """The name of its entry under `models`, where there are several."""
    parent: str | None
    max_model_len: int | None
    """Null while that entry has no replica."""
    version: str | None
    """A hash of its content. Null for an alias with several sides, and in the list for a folder
    that is not loaded."""
    alias_of: dict[str, float] | None
    """For an alias, each adapter's share of its requests."""


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


def cards(info: ModelInfo, access: Access, created: int) -> list[ModelCard]:
    """The default comes first, since tools that are given no model take the first."""
    versions = dict.fromkeys((BASE_NAME, info.base_model), info.base_version)
    versions |= {adapter.name: adapter.version for adapter in info.adapters}
    versions[DEFAULT_NAME] = versions.get(info.model_id, "")
    usual = {info.base_model: BASE_NAME, info.model_id: DEFAULT_NAME} if access.base else {}

    def public(name: str) -> str:
        return access.public(usual.get(name, name))

    def card(name: str) -> ModelCard:
        shares = info.aliases.get(name)
        sides = [name] if shares is None else [side for side in shares if shares[side] == 1]
        found = _card(public(name), access, created)
        found["max_model_len"] = info.max_total_tokens
        found["version"] = (versions.get(sides[0]) or None) if sides else None
        if info.base_model and name != info.base_model:
            found["parent"] = public(info.base_model)
        if shares is not None:
            found["alias_of"] = {public(side): share for side, share in shares.items()}
        return found

    names = filter(None, [info.model_id, info.base_model, *info.adapter_names, *info.aliases])
    return list({each["id"]: each for each in map(card, names)}.values())


def bare_cards(names: list[str], access: Access, created: int) -> list[ModelCard]:
    """For a base that has no replica."""
    return [_card(access.public(name), access, created) for name in names]


def card_named(all_cards: list[ModelCard], name: str, access: Access) -> ModelCard:
    """`name` is without its base's."""
    found = [card for card in all_cards if card["id"] == access.public(name)]
    if not found and name == BASE_NAME and access.allows(name):
        found = [card for card in all_cards if not card["parent"]]
    if not found:
        message = f"There is no model named {access.public(name)[:100]!r}. /v1/models lists them."
        raise RequestError(message, Fault.UNKNOWN_MODEL, field="model")
    return found[0]


def _card(name: str, access: Access, created: int) -> ModelCard:
    return ModelCard(
        id=name,
        object="model",
        created=created,
        owned_by="peft-serve",
        base=access.base or None,
        parent=None,
        max_model_len=None,
        version=None,
        alias_of=None,
    )
