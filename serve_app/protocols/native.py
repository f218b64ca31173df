"""The `{inputs, parameters}` dialect of Hugging Face endpoints, TGI and LoRAX."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator
from typing_extensions import TypedDict

from serve_app import constraints as c
from serve_app.errors import Fault, RequestError
from serve_app.events import (
    Classification,
    Embedded,
    Extracted,
    FinishReason,
    Result,
    Tagged,
    Token,
    Update,
)
from serve_app.known_keys import always
from serve_app.messages import Activation, Chat, Prompt
from serve_app.protocols.chats import Message, Messages
from serve_app.protocols.classify import entities_of, ranked_labels
from serve_app.protocols.dialect import Dialect, Exchange
from serve_app.protocols.limits import check_prompts
from serve_app.protocols.parameters import (
    ANY_CASE,
    Pooling,
    ProcessorArguments,
    Sampling,
    TopCount,
    answers_to_one_prompt,
)
from serve_app.protocols.payload import Payload, Some, Text, flattened
from serve_app.settings import Settings

Route = Literal["/", "/generate", "/generate_stream"]


def _shape(value: object) -> str:
    if not isinstance(value, list):
        return "<fields>" if isinstance(value, Mapping) else "<text>"
    is_chat = value and isinstance(value[0], Mapping) and "role" in value[0]
    return "<chat>" if is_chat else "<list>"


def _not_all_empty(fields: dict[str, str]) -> dict[str, str]:
    if not any(fields.values()):
        raise ValueError("Input should have some text in it")
    return fields


_Fields = Annotated[
    dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]], AfterValidator(_not_all_empty)
]
_Text = Annotated[Text, Tag("<text>")]
_Named = Annotated[_Fields, Tag("<fields>")]
_Chat = Annotated[Messages, Tag("<chat>")]
Item = Annotated[
    _Text | _Named | _Chat, Discriminator(lambda value: _shape(value).replace("list", "chat"))
]
_List = Annotated[Some[Item], Tag("<list>")]


_NOT_FOR_GENERATING = {
    *Pooling.model_fields,
    "top_k",
    "function_to_apply",
    "mm_processor_kwargs",
    *"max_seq_len max_answer_len max_question_len handle_impossible_answer align_to_words".split(),
} - {"max_length"}


class Parameters(Pooling, Sampling):
    # `options` is for the hub's own servers, and the last two are for LoRAX's downloads.
    harmless = always("options adapter_source api_token")

    return_full_text: bool | None = None
    """Put the prompt in front of the answer."""
    details: bool | None = None
    """Add the finish reason, token counts, and each token with its log probability."""
    decoder_input_details: bool | None = None
    """Add `details`, with the prompt's tokens and their log probabilities."""
    top_n_tokens: TopCount | None = None
    num_return_sequences: c.Beams | None = None
    """So many replies for each input: the best beams first, or as many samples."""
    function_to_apply: Annotated[Activation, ANY_CASE] | None = None
    """What turns a classifier's logits into scores."""
    src_lang: str | None = None
    tgt_lang: str | None = None
    """The two languages of a translation, as the model's tokenizer writes them."""
    mm_processor_kwargs: ProcessorArguments | None = None
    max_seq_len: c.Positive | None = None
    max_answer_len: c.Positive | None = None
    max_question_len: c.Positive | None = None
    handle_impossible_answer: bool | None = None
    align_to_words: bool | None = None
    """These five are for extractive question answering, as Hugging Face's client names them."""

    def asks_for_generation(self) -> bool:
        # With the pipelines' `truncation`, `max_length` is the prompt's.
        neutral = _NOT_FOR_GENERATING | {"max_length"} if self.truncation else _NOT_FOR_GENERATING
        return bool(self.model_fields_set & type(self).model_fields.keys() - neutral)


class GenerateRequest(Payload):
    inputs: Annotated[_Text | _Named | _Chat | _List, Discriminator(_shape)]
    """Text, the prompt template's fields, a chat, or on `POST /` a list of these."""
    parameters: Parameters | None = None
    stream: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_parameters(cls, values: Any) -> Any:
        """Parameters are also put beside `inputs`, and nested as the pipeline takes them."""
        if not isinstance(values, Mapping):
            return values
        given = flattened(values)
        own = {key: given.pop(key) for key in cls.model_fields if key in given}
        return {"parameters": given} | own


class NativeToken(TypedDict):
    id: int
    text: str
    logprob: float | None
    special: bool


class Details(TypedDict):
    finish_reason: FinishReason | None
    generated_tokens: int
    prompt_tokens: int
    input_length: int
    seed: int | None
    score: NotRequired[float]
    """Of a beam: transformers' `sequences_scores`."""
    prefill: NotRequired[list[NativeToken]]
    tokens: NotRequired[list[NativeToken]]
    top_tokens: NotRequired[list[list[NativeToken]]]


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]
    summary_text: NotRequired[str]
    translation_text: NotRequired[str]
    """From an encoder-decoder on `POST /`, these two repeat the text for Hugging Face's client."""


class StreamEvent(TypedDict):
    index: int
    token: NativeToken
    top_tokens: NotRequired[list[NativeToken]]
    generated_text: str | None
    details: Details | None


class NativeError(TypedDict):
    error: str
    error_type: str


class NativeExchange(Exchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings, route: Route = "/") -> None:
        body = GenerateRequest.parse(payload, settings)
        self._parameters = parameters = body.parameters or Parameters()
        self._route = route
        self._bare = settings.reply_format == "strings"
        self._details = bool(parameters.details or parameters.decoder_input_details)
        self._streamed: list[Update] = []
        self.stream = route == "/generate_stream" or (route == "/" and bool(body.stream))

        items: Any = body.inputs
        self._is_list = isinstance(items, list) and not isinstance(items[0], Message)
        if not self._is_list:
            items = [items]
        if len(items) > 1 and (self.stream or route != "/"):
            raise RequestError("inputs: send a list to POST /, without stream.", field="inputs")
        prompts = [as_prompt(item, parameters.mm_processor_kwargs) for item in items]
        options = parameters.options(
            keep_stop_text=True,
            top_logprobs=parameters.top_n_tokens or (0 if self._details else None),
            prompt_details=parameters.decoder_input_details,
            score_from=1 if parameters.decoder_input_details else None,
        )
        # Only a client that wants text sends `stream`, whether true or false.
        generates = route != "/" or "stream" in payload or parameters.asks_for_generation()
        limits = settings.limits
        if generates:
            task = "generate"
            check_prompts(prompts, "inputs", settings, limits.rows_at_once)
        else:
            task = "either" if len(prompts) <= limits.rows_at_once else "pool"
            check_prompts(prompts, "inputs", settings, limits.texts)
        copies = [options]
        count = parameters.num_return_sequences or 1
        if count > 1:
            if self.stream or route != "/":
                message = "num_return_sequences: send it to POST /, without stream."
                raise RequestError(message, field="num_return_sequences")
            copies = answers_to_one_prompt(options, count, is_sampled=options.asks_to_sample)
            check_prompts(prompts, "num_return_sequences", settings, limits.rows_at_once, count)
        self.rows_per_prompt = len(copies)
        self.requests = [parameters.row(one, each, task=task) for one in prompts for each in copies]

    def reply(self, results: Sequence[Result]) -> object:
        if results[0].pooled:
            answers = [self.pooled(result)[1] for result in results]
            is_flat = isinstance(results[0].pooled, Tagged | Extracted) and not self._is_list
            return answers[0] if is_flat else answers
        generated = [self.generated(result) for result in results]
        if self._route != "/":
            return generated[0]
        if self._bare and not self._details:
            return [each["generated_text"] for each in generated]
        if results[0].start.is_encoder_decoder:
            # Nothing in a request tells a summary from a translation, or from other text.
            for each in generated:
                each["summary_text"] = each["translation_text"] = each["generated_text"]
        return generated

    def events(self, index: int, update: Update) -> Iterator[StreamEvent]:
        self._streamed.append(update)
        event = StreamEvent(
            index=len(self._streamed), token=_piece(update), generated_text=None, details=None
        )
        if self._parameters.top_n_tokens:
            event["top_tokens"] = [_token(token) for token in update.token.alternatives]
        if update.finish:
            result = Result.of(self._streamed)
            event["generated_text"] = result.start.echo + result.text
            event["details"] = _details(result) if self._details else None
        yield event

    def pooled(self, result: Result) -> tuple[str, object]:
        """What the answer of a row that does not generate is called, and that answer."""
        found = result.pooled
        if isinstance(found, Classification):
            return "labels", ranked_labels(found, self._parameters.top_k)
        if isinstance(found, Embedded):
            return "embedding", found.values
        if isinstance(found, Extracted):
            is_one = (self._parameters.top_k or 1) == 1
            return "answers", found.answers[0] if is_one else list(found.answers)
        return "entities", entities_of(result)

    def generated(self, result: Result) -> Generated:
        generated = Generated(generated_text=result.start.echo + result.text)
        if self._details:
            details = generated["details"] = _details(result)
            details["prefill"] = [_token(token) for token in result.start.prompt_details]
            details["tokens"] = [_piece(update) for update in result.updates]
            if self._parameters.top_n_tokens:
                steps = (update.token.alternatives for update in result.updates)
                details["top_tokens"] = [[_token(token) for token in step] for step in steps]
        return generated


def as_prompt(
    item: str | dict[str, str] | list[Message], images: ProcessorArguments | None = None
) -> Prompt:
    if not isinstance(item, list):
        return item
    messages = [message.plain() for message in item]
    return Chat(
        messages,
        continue_final_message=messages[-1]["role"] == "assistant",
        processor_arguments=images.plain() if images else {},
    )


def _details(result: Result) -> Details:
    details = Details(
        finish_reason=result.finish,
        generated_tokens=len(result.updates),
        prompt_tokens=result.start.prompt_tokens,
        input_length=result.start.prompt_tokens,
        seed=result.start.seed,
    )
    score = result.updates[-1].score
    if score is not None:
        details["score"] = score
    return details


def _token(token: Token) -> NativeToken:
    return NativeToken(id=token.id, text=token.text, logprob=token.logprob, special=token.special)


def _piece(update: Update) -> NativeToken:
    """Clients skip special tokens, so one that releases held text is not marked as such."""
    token = update.token
    special = token.special and not update.text
    return NativeToken(id=token.id, text=update.text, logprob=token.logprob, special=special)


_ERROR_TYPES = {
    Fault.UNAUTHORIZED: "unauthorized",
    Fault.FORBIDDEN: "forbidden",
    Fault.OVERLOADED: "overloaded",
    Fault.RATE_LIMITED: "overloaded",
    Fault.GENERATION: "generation",
    Fault.UNAVAILABLE: "incomplete_generation",
    Fault.DEADLINE: "incomplete_generation",
}


def error_type(error: RequestError) -> str:
    return _ERROR_TYPES.get(error.fault, "validation")


def _describe(error: RequestError, status: int) -> NativeError:
    return NativeError(error=error.message, error_type=error_type(error))


NATIVE = Dialect(_describe, NativeError, {})
