"""Which weights are meant, and which adapters requests can name."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
)

from serve_app import constraints as c
from serve_app.findings import Code
from serve_app.messages import BASE_NAME, DEFAULT_NAME, DEFAULT_NAMES
from serve_app.settings.values import Section, Source, Weights


def check_alias(name: str, weights: Mapping[str, float]) -> None:
    if name == BASE_NAME or name in DEFAULT_NAMES - {DEFAULT_NAME}:
        raise ValueError(f"the name {name!r} is reserved; give this alias another")
    if not any(weights.values()):
        raise ValueError(f"{name!r} needs an adapter whose weight is above 0")


class ModelSettings(Section):
    """Which weights are meant, and how they are loaded."""

    model: Source
    """An adapter, a full model or a Trainer output: a folder, a bucket such as `s3://bucket/run`,
    or a hub id such as `org/name` or `org/name@revision`. It answers the requests that name no
    adapter."""
    revision: str | None = None
    """The hub branch, tag or commit of `model`."""
    checkpoint: str | None = None
    """The subfolder of `model` to serve, such as `checkpoint-500`."""
    weights: Literal["auto", "adapter", "full"] = "auto"
    """Which to serve when `model` holds both an adapter and a full model."""
    base_model: Source | None = None
    """Overrides the base that the adapter in `model` names. Adapters that name it are accepted."""
    original_base: Source | None = None
    """The model that an AWQ or SmoothQuant base was made from. Adapters that were trained on it
    are corrected. Unset, it is the base that each adapter names, if that is on this machine."""
    tokenizer: Source | None = None
    """Overrides the tokenizer. Unset, it is the adapter's own, else the base's."""
    allow: Annotated[list[Code], BeforeValidator(c.as_list)] = []
    """The codes of the findings to accept. Each refusal names its own."""
    handler: Source | None = None
    """A `handler.py` to run in place of the engines. Its `EndpointHandler` is given `model`."""
    hooks: Source | None = None
    """A Python file with `before(text)`, for each text that is sent, or `after(text)`, for each
    answer, or both."""
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    """On a CPU, `auto` is bfloat16 for weights saved in it, else float32. On a GPU it is
    bfloat16, unless the weights are saved in float16 or the card lacks bfloat16. An encoder
    that is not saved in bfloat16 gets float16 there, or float32 if that overflows."""
    quantization: Literal["int4", "int8", "4bit", "8bit"] | None = None
    """Quantizes the base while loading. `int4` and `int8` round in groups, and are the fastest.
    `4bit` (NF4) and `8bit` are bitsandbytes', which QLoRA trains on. A base that was saved
    quantized keeps its own format."""
    trust_remote_code: bool = False
    """Allows Python code that comes with the model to run."""


class CatalogSettings(Section):
    """The adapters that requests can name."""

    adapters: dict[str, Source] = {}
    """More adapters of the same base, by the name that requests use."""
    adapter_dir: Source | None = None
    """A folder or bucket whose subfolders are adapters, each loaded on first use."""
    hub_adapters: Annotated[list[str], BeforeValidator(c.as_list)] = []
    """Patterns, such as `my-org/*`, of the hub ids that requests may name. Each is loaded on first
    use. A request may give a revision only if the pattern has one, as `my-org/*@v*` does."""
    aliases: dict[str, Weights] = {}
    """More names for adapters: `{prod: support-v2}`, or `{prod: {support-v2: 9, support-v3: 1}}`
    to split the requests. The alias `default` takes the requests that name no adapter."""
    load_roots: Annotated[list[Source], BeforeValidator(c.as_list)] = []
    """Folders or buckets from under which `/v1/load_lora_adapter` may load. Without any, it is
    refused. So are `/v1/aliases` and `/pause`, unless a key has `admin`."""
    state_dir: Source | None = None
    """A folder on Ray's head node, or a bucket, that keeps what those routes have set. Unset, it
    is `peft-serve` under `$XDG_STATE_HOME`. Each application and base has a subfolder there."""
    max_loaded_bytes: Annotated[int, Field(ge=1), c.NUMBER] = 4_000_000_000
    """The files of all adapters that were loaded by request, which `state_dir` holds."""
    max_cached_adapters: c.Positive = 64
    """Most idle adapters that a replica keeps in memory, besides those under `adapters`."""

    @field_validator("adapters")
    @classmethod
    def _usable_names(cls, adapters: dict[str, str]) -> dict[str, str]:
        for name in adapters:
            if name == BASE_NAME or name in DEFAULT_NAMES:
                raise ValueError(f"the name {name!r} is reserved; give this adapter another")
        return adapters

    @field_validator("hub_adapters")
    @classmethod
    def _name_an_owner(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if "/" not in pattern.partition("@")[0]:
                raise ValueError(f"{pattern!r} should have the form OWNER/NAME, such as my-org/*")
        return patterns

    @field_validator("aliases")
    @classmethod
    def _usable_aliases(cls, aliases: dict[str, Weights], info: ValidationInfo) -> object:
        for name, weights in aliases.items():
            check_alias(name, weights)
            if name in info.data.get("adapters", ()):
                raise ValueError(f"{name!r} is also an adapter's name; give this alias another")
            chained = weights.keys() & aliases.keys() - {DEFAULT_NAME}
            if chained:
                raise ValueError(f"{name!r} names the alias {min(chained)!r}; name an adapter")
        return aliases
