"""The parameters that all dialects take, and the keys that change nothing in any of them."""

import hashlib
import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.known_keys import OFF, Harmless, always, when
from serve_app.messages import (
    BASE_NAME,
    Blend,
    Caller,
    Grammar,
    Options,
    Prompt,
    RowSpec,
    Truncation,
)
from serve_app.protocols.payload import Payload, aliases, without_nulls

MAX_GRAMMAR_LENGTH = 100_000
MAX_BLENDED = 8
_USER_CHARACTERS = 1000

TopCount = Annotated[int, Field(ge=0, le=20), c.NUMBER]
_Bias = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False), c.NUMBER]
_Weight = _Bias
_TokenIds = Annotated[list[c.Count], Field(max_length=4096)]
_ONE_OR_MORE = BeforeValidator(
    lambda value: [value] if isinstance(value, int) else value,
    json_schema_input_type=c.Count | _TokenIds,
)
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$", coerce_numbers_to_str=True)]


class Format(Payload):
    """A JSON schema or a regex, in the spelling of TGI, LoRAX or OpenAI."""

    harmless = always("name description strict")  # a schema is always held to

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


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _as_strategy(value: object) -> object:
    if isinstance(value, bool):
        return "longest_first" if value else "do_not_truncate"
    return value


ANY_CASE = BeforeValidator(_lower_case)
_STRATEGY = BeforeValidator(_as_strategy, json_schema_input_type=bool | Truncation)


class Addressed(Payload):
    """What generating and classifying share: who is to answer, and on how much of the prompt."""

    harmless: ClassVar[Harmless] = {
        **always("metadata request_id"),
        **when(["auto", "default", "standard_only"], "service_tier"),
    }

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
    priority: c.Priority | None = None
    """Lower goes first, as in vLLM. It is never ahead of its key's."""
    add_special_tokens: bool | None = None
    """False encodes a text without the tokenizer's BOS and the like."""
    truncate: c.Positive | None = aliases("truncate", "truncate_prompt_tokens")
    """Keep only this many tokens: a decoder's prompt keeps its end, and any other its start."""
    truncation: Annotated[Truncation, _STRATEGY] | None = None
    """Cut a text that is too long. `truncate: true` does the same. Unset, the model decides."""
    truncation_direction: Annotated[Literal["left", "right"], ANY_CASE] | None = aliases(
        "truncation_direction", "truncation_side"
    )
    """The end that is cut off."""
    task_id: c.Count | None = None
    """The task of a Poly or multitask prompt adapter."""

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

    @model_validator(mode="after")
    def _names_one_adapter_or_a_blend(self) -> Self:
        if self.adapters and self.adapter_id:
            raise RequestError("Give adapters or adapter_id, not both.", field="adapters")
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
        user = self.safety_identifier if self.user is None else self.user
        scopes = (self.cache_salt, self.prompt_cache_key, user)
        salt, cache_key, user = map(_short, scopes)
        caller = Caller(salt, cache_key, user, self.priority)
        return RowSpec(prompt, options, self.adapter_name, caller=caller, blend=self.blend, **more)

    def options(self, **added: Any) -> Options:
        """`added` holds what the dialect adds."""
        side = self.truncation_direction
        return replace(Options.pick(vars(self)), keep_end=side and side == "left", **added)


def _short(name: object) -> str | None:
    """Every row carries it. A long one is hashed, since two that begin alike must stay apart."""
    if name is None:
        return None
    text = str(name)
    return text if len(text) <= _USER_CHARACTERS else hashlib.sha256(text.encode()).hexdigest()


class Pooling(Addressed):
    """The parameters of the models that do not generate."""

    harmless: ClassVar[Harmless] = {
        **always("batch_size"),
        **when(OFF, "late_chunking"),
        **when(["float", ["float"]], "embedding_type embedding_types output_dtype"),
    }

    max_length: c.Positive | None = None
    """With `truncation`, the length to cut to."""
    prompt_name: str | None = None
    """One of the prompts that sentence-transformers saved with the model."""
    input_type: str | None = aliases("input_type", "task")
    """Whether the texts are queries or documents. It chooses among those prompts."""
    instruction: str | None = aliases("prompt")
    """A prompt of your own, in place of those."""
    normalize: bool | None = aliases("normalize", "normalized", "normalize_embeddings")
    dimensions: c.Positive | None = aliases("dimensions", "output_dimension")
    """Keep only the first so many of a vector."""
    aggregation_strategy: (
        Annotated[Literal["none", "simple", "first", "average", "max"], ANY_CASE] | None
    ) = None
    """How a classifier of tokens joins them into entities. Unset, it is `simple`."""
    ignore_labels: Annotated[list[str], Field(max_length=1000)] | None = None
    """Its labels to leave out. Unset, it is `O`."""
    stride: c.Count | None = aliases("stride", "doc_stride")
    """How many tokens the windows of a long text share."""


class Sampling(Addressed):
    harmless: ClassVar[Harmless] = {
        **always("use_cache pad_token_id remove_invalid_values"),
        # Features that are not served, at the values that turn them off.
        **when(
            [1],
            """num_beam_groups best_of n num_return_sequences
            guidance_scale encoder_repetition_penalty repeat_penalty tfs tfs_z""",
        ),
        **when(
            OFF,
            """use_beam_search watermark penalty_alpha epsilon_cutoff eta_cutoff diversity_penalty
            encoder_no_repeat_ngram_size top_a bad_words
            allowed_token_ids tools functions documents suffix echo mirostat
            spaces_between_special_tokens merged_adapters return_k_alternatives""",
        ),
        **when(["none", "auto"], "tool_choice function_call"),
    }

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
    num_beams: c.Beams | None = None
    length_penalty: c.LengthPenalty | None = None
    early_stopping: c.EarlyStopping | None = None
    renormalize_logits: bool | None = None
    min_length: c.Count | None = None
    bad_words_ids: (
        Annotated[list[Annotated[_TokenIds, Field(min_length=1)]], Field(max_length=1024)] | None
    ) = None
    suppress_tokens: _TokenIds | None = None
    eos_token_id: Annotated[_TokenIds, _ONE_OR_MORE] | None = None
    """In place of the model's own."""
    forced_bos_token_id: c.Count | None = None
    forced_eos_token_id: c.Count | None = None
    logit_bias: Annotated[dict[_TokenKey, _Bias], Field(max_length=4096)] | None = None
    """Added to the logits, by token id."""
    seed: c.Seed | None = None
    stop: c.Stops | None = aliases("stop", "stop_sequences", "stop_strings", "stop_sequence")
    stop_token_ids: Annotated[list[c.Count], Field(max_length=256)] | None = None
    ignore_eos: bool | None = aliases("ignore_eos", "ignore_eos_token")
    skip_special_tokens: bool | None = None
    """Unset, only control tokens are hidden. True hides all special tokens, false only the EOS."""
    clean_up_tokenization_spaces: bool | None = None
    """Remove spaces before punctuation. Unset, the tokenizer decides."""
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


def answers_to_one_prompt(options: Options, count: int, is_sampled: bool) -> list[Options]:
    """A row for each sample, or one row that gives its best beams."""
    if count > 1 and ((options.num_beams or 1) > 1 or not is_sampled):
        return [replace(options, num_return_sequences=count)]
    seeds = [None if options.seed is None else options.seed + i for i in range(count)]
    options = replace(options, num_return_sequences=None, is_one_of_several=count > 1 or None)
    return [replace(options, seed=seed) for seed in seeds]


class _PixelRange(Payload):
    shortest_edge: c.Positive | None = None
    longest_edge: c.Positive | None = None


class ProcessorArguments(Payload):
    """Those that set how large an image is read. A processor refuses the ones that it lacks."""

    harmless = always("return_tensors")

    min_pixels: c.Positive | None = None
    max_pixels: c.Positive | None = None
    size: _PixelRange | None = None
    max_soft_tokens: c.Positive | None = None
    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None

    def plain(self) -> dict[str, Any]:
        size = self.size or _PixelRange()
        arguments = {name: getattr(self, name) for name in type(self).model_fields}
        arguments["size"] = None  # it is another spelling of the two limits
        arguments["min_pixels"] = self.min_pixels or size.shortest_edge
        arguments["max_pixels"] = self.max_pixels or size.longest_edge
        return without_nulls(arguments)
