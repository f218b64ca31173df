"""The generation parameters that both dialects take, and those that both refuse."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.messages import BASE_NAME, Blend, Caller, Grammar, Options, Prompt, RowSpec
from serve_app.protocols.payload import Payload
from serve_app.protocols.unknown_keys import refuse_unknown_keys

MAX_GRAMMAR_LENGTH = 100_000
MAX_BLENDED = 8
_USER_CHARACTERS = 1000

TopCount = Annotated[int, Field(ge=0, le=20), c.NUMBER]
_Bias = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False), c.NUMBER]
_Weight = _Bias
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$", coerce_numbers_to_str=True)]


def aliases(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Format(Payload):
    """A JSON schema or a regex, in the spelling of TGI, LoRAX or OpenAI."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: Any = aliases("value", "schema", "json_schema", "regex")

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "text":
            return None
        source = self.value
        if self.type == "regex":
            if not isinstance(source, str):
                raise RequestError(f"{field}: `value` should be a regex, as text.", field=field)
        elif not isinstance(source, str):
            source = json.dumps(self._schema(field))
        if len(source) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"{field}: it has {len(source)} characters, and may have {MAX_GRAMMAR_LENGTH}.",
                field=field,
            )
        return Grammar("regex" if self.type == "regex" else "json", source, field)

    def _schema(self, field: str) -> object:
        if self.value is None and self.type != "json_schema":
            return {"type": "object"}
        if not isinstance(self.value, dict):
            raise RequestError(f"{field}: the JSON schema should be an object.", field=field)
        return self.value.get("schema", self.value)  # OpenAI wraps it, beside a name


class Addressed(Payload):
    """What generating and classifying share: who is to answer, and on how much of the prompt."""

    outer_keys: ClassVar[tuple[str, ...]] = ()
    """Those of the payload around it, whose near misses end up here."""

    adapter_id: str | None = aliases("adapter_id", "adapter")
    """The name of an adapter or an alias, or `base`. It wins over `model`."""
    model: str | None = None
    """The same as `adapter_id`."""
    adapters: Annotated[dict[str, _Weight], Field(min_length=1, max_length=MAX_BLENDED)] | None = (
        None
    )
    """A blend: adapters that are added up, each times its weight. It wins over `model`."""
    user: Any = None
    """Requests with the same one get the same side of a weighted alias, and share prefixes."""
    safety_identifier: Any = None
    """The same as `user`."""
    prompt_cache_key: Any = None
    """Requests with the same one share prefixes. It wins over `user`."""
    cache_salt: Any = None
    """The same, and it wins over both."""
    add_special_tokens: bool | None = None
    """False encodes a text without the tokenizer's BOS and the like."""
    truncate: c.Positive | None = aliases("truncate", "truncate_prompt_tokens")
    """Keep only this many tokens of the prompt, from its end."""
    task_id: c.Count | None = None
    """The task of a Poly or multitask prompt adapter."""

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        if self.adapters and self.adapter_id:
            raise RequestError("Give adapters or adapter_id, not both.", field="adapters")
        if self.model_extra:
            refuse_unknown_keys(self.model_extra, _known_keys(type(self)), self.model_fields_set)
        return self

    @property
    def adapter_name(self) -> str | None:
        if self.adapters:
            return max(self.adapters, key=self.adapters.__getitem__) if self.blend else BASE_NAME
        return self.adapter_id or self.model

    @property
    def blend(self) -> Blend:
        """Without the weights that float32 takes for 0."""
        return tuple(item for item in (self.adapters or {}).items() if abs(item[1]) > 1e-30)

    def row(self, prompt: Prompt, options: Options, **more: Any) -> RowSpec:
        return RowSpec(
            prompt, options, self.adapter_name, caller=self.caller, blend=self.blend, **more
        )

    @property
    def caller(self) -> Caller:
        user = self.safety_identifier if self.user is None else self.user
        return Caller(_short(self.cache_salt), _short(self.prompt_cache_key), _short(user))

    def options(self, **added: Any) -> Options:
        """`added` holds what the dialect adds."""
        return replace(Options.pick(vars(self)), **added)


@cache
def _known_keys(payload: type[Addressed]) -> frozenset[str]:
    keys = {*payload.model_fields, *payload.outer_keys}
    for field in payload.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            keys.update(map(str, field.validation_alias.choices))
    return frozenset(keys)


def _short(name: object) -> str | None:
    """Every row carries it. A long one is hashed, since two that begin alike must stay apart."""
    if name is None:
        return None
    text = str(name)
    return text if len(text) <= _USER_CHARACTERS else hashlib.sha256(text.encode()).hexdigest()


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower_case)


class Pooling(Addressed):
    """The parameters of the models that do not generate."""

    truncation: bool | str | None = None
    """Cut a text that is too long. `truncate: true` does the same. Unset, the model decides."""
    max_length: c.Positive | None = None
    """With `truncation`, the length to cut to."""
    truncation_direction: Annotated[Literal["left", "right"], ANY_CASE] | None = None
    """The end that is cut off."""
    prompt_name: str | None = None
    """One of the prompts that sentence-transformers saved with the model."""
    normalize: bool | None = None
    dimensions: c.Positive | None = None
    """Keep only the first so many of a vector."""
    aggregation_strategy: (
        Annotated[Literal["none", "simple", "first", "average", "max"], ANY_CASE] | None
    ) = None
    """How a classifier of tokens joins them into entities. Unset, it is `simple`."""
    ignore_labels: Annotated[list[str], Field(max_length=1000)] | None = None
    """Its labels to leave out. Unset, it is `O`."""

    @model_validator(mode="before")
    @classmethod
    def _truncate_may_be_a_switch(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        if isinstance(values.get("truncate"), bool):
            values["truncation"] = values.pop("truncate")
        if values.get("truncate_prompt_tokens") == -1:  # vLLM's way
            values["truncation"] = bool(values.pop("truncate_prompt_tokens"))
        return values

    def options(self, **added: Any) -> Options:
        cuts = (
            None if self.truncation is None else self.truncation not in (False, "do_not_truncate")
        )
        side = self.truncation_direction
        return super().options(fit_prompt=cuts, keep_end=side and side == "left", **added)


class Sampling(Addressed):
    max_new_tokens: c.Positive | None = aliases("max_new_tokens", "max_tokens")
    max_length: c.Positive | None = None
    min_new_tokens: c.Count | None = aliases("min_new_tokens", "min_tokens")
    do_sample: bool | None = None
    temperature: c.Temperature | None = None
    top_k: c.TopK | None = None
    top_p: c.Mass | None = None
    typical_p: c.Mass | None = None
    min_p: c.Probability | None = None
    repetition_penalty: c.RepetitionPenalty | None = None
    frequency_penalty: c.Penalty | None = None
    presence_penalty: c.Penalty | None = None
    no_repeat_ngram_size: c.Count | None = None
    logit_bias: Annotated[dict[_TokenKey, _Bias], Field(max_length=4096)] | None = None
    """Added to the logits, by token id."""
    seed: c.Seed | None = None
    stop: c.Stops | None = aliases("stop", "stop_sequences", "stop_strings", "stop_sequence")
    stop_token_ids: Annotated[list[c.Count], Field(max_length=256)] | None = None
    ignore_eos: bool | None = aliases("ignore_eos", "ignore_eos_token")
    skip_special_tokens: bool | None = None
    """Unset, only control tokens are hidden. True hides all special tokens, false only the EOS."""
    grammar: Format | None = None
    response_format: Format | None = None

    def options(self, **added: Any) -> Options:
        formats = {"grammar": self.grammar, "response_format": self.response_format}
        given = (spec.grammar(field) for field, spec in formats.items() if spec)
        grammars = list(filter(None, given))
        if len(grammars) > 1:
            raise RequestError("Give grammar or response_format, not both.", field="grammar")
        return super().options(
            grammar=next(iter(grammars), None),
            logit_bias={int(key): bias for key, bias in (self.logit_bias or {}).items()} or None,
            **added,
        )
