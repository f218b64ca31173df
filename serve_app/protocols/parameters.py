"""The generation parameters that both dialects take, and those that both refuse."""

import json
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from serve_app import constraints as c
from serve_app.errors import RequestError
from serve_app.messages import Grammar, Options
from serve_app.protocols.payload import Payload

MAX_GRAMMAR_LENGTH = 100_000
_USER_CHARACTERS = 1000

TopCount = Annotated[int, Field(ge=0, le=20), c.NUMBER]
_Bias = Annotated[float, Field(ge=-100, le=100, allow_inf_nan=False), c.NUMBER]
_TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$", coerce_numbers_to_str=True)]

NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        """num_beams num_beam_groups best_of n num_return_sequences length_penalty guidance_scale
        encoder_repetition_penalty""".split(),
        (1,),
    ),
    **dict.fromkeys(
        """use_beam_search watermark watermarking_config penalty_alpha epsilon_cutoff eta_cutoff
        diversity_penalty encoder_no_repeat_ngram_size top_h top_a dola_layers max_time min_length
        exponential_decay_length_penalty sequence_bias bad_words bad_words_ids force_words_ids
        suppress_tokens begin_suppress_tokens allowed_token_ids tools functions documents suffix
        prefix audio web_search_options merged_adapters return_k_alternatives chat_template
        truncation_side structured_outputs guided_json guided_regex guided_choice guided_grammar
        """.split(),
        (0, "", [], {}),
    ),
    **dict.fromkeys(  # here 0 means something
        ("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", "prompt_logprobs"), ([],)
    ),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
"""Parameters of other servers that would change the output, with the values that would not."""

_INSTEAD = {
    "tools": "/v1/chat/completions",
    "functions": "tools",
    "eos_token_id": "stop_token_ids",
    "min_length": "min_new_tokens",
    "return_k_alternatives": "top_n_tokens",
    "structured_outputs": "response_format",
    "guided_json": "response_format",
    "guided_regex": "response_format",
}
_NAMES_AN_ADAPTER = re.compile(r"adapter(?!_source)|lora|peft", re.IGNORECASE)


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

    adapter_id: str | None = aliases("adapter_id", "adapter")
    """The name of an adapter or an alias, or `base`. It wins over `model`."""
    model: str | None = None
    """The same as `adapter_id`."""
    user: Any = None
    """Requests with the same one get the same side of a weighted alias."""
    truncate: c.Positive | None = aliases("truncate", "truncate_prompt_tokens")
    """Keep only this many tokens of the prompt, from its end."""
    task_id: c.Count | None = None
    """The task of a Poly or multitask prompt adapter."""

    @model_validator(mode="after")
    def _asks_for_nothing_else(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in NOT_IMPLEMENTED and value not in NOT_IMPLEMENTED[name]:
                hint = f" Use {_INSTEAD[name]}." if name in _INSTEAD else ""
                raise RequestError(f"{name} is not supported.{hint}", field=name)
            # Ignoring one of these would answer from the wrong weights.
            if value and name not in ("adapter", "adapter_id") and _NAMES_AN_ADAPTER.search(name):
                name = name[:80]
                raise RequestError(f"{name} is not a parameter. Use adapter_id.", field=name)
        return self

    @property
    def adapter_name(self) -> str | None:
        return self.adapter_id or self.model

    @property
    def user_name(self) -> str | None:
        return None if self.user is None else str(self.user)[:_USER_CHARACTERS]

    def options(self, **own: Any) -> Options:
        """`own` holds what the dialect adds."""
        return replace(Options.pick(vars(self)), **own)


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
    """False keeps special tokens in the text, except the EOS that ends it."""
    grammar: Format | None = None
    response_format: Format | None = None

    def options(self, **own: Any) -> Options:
        formats = {"grammar": self.grammar, "response_format": self.response_format}
        grammars = [g for field, spec in formats.items() if spec and (g := spec.grammar(field))]
        if len(grammars) > 1:
            raise RequestError("Give grammar or response_format, not both.", field="grammar")
        return super().options(
            grammar=next(iter(grammars), None),
            logit_bias={int(key): bias for key, bias in (self.logit_bias or {}).items()} or None,
            **own,
        )
