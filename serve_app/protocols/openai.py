"""The `/v1` dialect of OpenAI and vLLM."""

import json
import re
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from serve_app import __version__
from serve_app.errors import Fault, RequestError
from serve_app.events import Result, Start, Token, Update
from serve_app.messages import Chat, Options, Prompt, Tools
from serve_app.protocols import openai_shapes as shapes
from serve_app.protocols.chats import check_template_arguments
from serve_app.protocols.dialect import Dialect, Exchange
from serve_app.protocols.limits import check_prompts
from serve_app.protocols.native import error_type
from serve_app.protocols.parameters import ProcessorArguments, answers_to_one_prompt
from serve_app.protocols.payload import without_nulls
from serve_app.settings import Settings

_FALLBACK = Options(do_sample=True, temperature=1, top_k=0)
TO_THE_END = replace(_FALLBACK, max_new_tokens=2**31)  # which is cut to the context
_SIXTEEN_TOKENS = replace(_FALLBACK, max_new_tokens=16)
MAX_TOOLS_LENGTH = 500_000
_FRAGMENT = "\ufffd"  # stands for a part of a character


class _OpenAiExchange(Exchange):
    def __init__(
        self,
        body: shapes.OpenAiRequest,
        prompts: list[Prompt],
        options: Options,
        fallback: Options,
        settings: Settings,
    ) -> None:
        self._copies = body.n or 1
        field = "n" if body.n else "prompt"
        check_prompts(prompts, field, settings, settings.limits.rows_at_once, self._copies)
        limit = settings.limits.text_bytes
        if self._copies > 1 and len(str(prompts)) * self._copies > limit:
            raise RequestError(f"n: the prompts, times n, may hold {limit} characters.", field="n")
        options = replace(options, keep_stop_text=bool(body.include_stop_str_in_output))
        self._scores_the_prompt = body.prompt_logprobs is not None
        if self._scores_the_prompt:
            options = replace(options, score_from=1)
        copies = answers_to_one_prompt(options, self._copies, is_sampled=True)
        if body.stream and len(copies) < self._copies:
            raise RequestError("n: several beams cannot be streamed.", field="n")
        self.requests = [
            body.row(one, each, fallback=fallback) for one in prompts for each in copies
        ]
        self.rows_per_prompt = len(copies)
        self._answers = len(prompts) * self._copies
        self.stream = bool(body.stream)
        self._stream_options = body.stream_options or shapes.StreamOptions()
        self._wants_ids = bool(body.return_token_ids)
        self._names_tokens_by_id = bool(body.return_tokens_as_token_ids)
        self._wants_logprobs = options.top_logprobs is not None
        self._id = uuid.uuid4().hex
        self._created = int(time.time())
        self._start = Start("", 0, None)
        self._prompt_tokens = self._cached_tokens = 0
        self._completion_tokens = self._reasoning_tokens = 0

    def reply(self, results: Sequence[Result]) -> shapes.Completion:
        choices = [self._account(index, result.updates) for index, result in enumerate(results)]
        return self._envelope(choices, with_usage=True)

    def events(self, index: int, update: Update) -> Iterator[shapes.Completion]:
        choice = self._account(index, [update])
        yield self._envelope([choice], bool(self._stream_options.continuous_usage_stats))

    def closing_events(self) -> Iterator[object]:
        if self._stream_options.include_usage:
            yield self._envelope([], with_usage=True)
        yield "[DONE]"

    @abstractmethod
    def _fill(self, choice: shapes.ReplyChoice, updates: list[Update], start: Start | None) -> None:
        """Add the text and the log probabilities. `start` is set at the row's beginning."""

    @abstractmethod
    def _kind(self) -> tuple[str, Any]:
        """The id's prefix, and `object`."""

    def _account(self, index: int, updates: list[Update]) -> shapes.ReplyChoice:
        start = updates[0].start
        if start:
            self._start = start
        if start and index % self._copies == 0:
            self._prompt_tokens += start.prompt_tokens
            self._cached_tokens += start.cached_tokens
        self._reasoning_tokens += sum(update.is_reasoning for update in updates)
        self._completion_tokens += len(updates)
        choice = shapes.ReplyChoice(index=index, logprobs=None, finish_reason=None)
        finish = updates[-1].finish
        if finish:
            choice["finish_reason"] = "length" if finish == "length" else "stop"
        if self._wants_ids:
            choice["token_ids"] = [update.token.id for update in updates]
            if start:
                choice["prompt_token_ids"] = list(start.prompt_ids)
        if self._scores_the_prompt and start:
            choice["prompt_logprobs"] = shapes.prompt_logprobs(start.prompt_details)
        self._fill(choice, updates, start)
        return choice

    def _named(self, token: Token) -> Token:
        if not self._names_tokens_by_id:
            return token
        alternatives = list(map(self._named, token.alternatives))
        return replace(token, text=f"token_id:{token.id}", alternatives=alternatives)

    def _envelope(self, choices: list[shapes.ReplyChoice], with_usage: bool) -> shapes.Completion:
        prefix, kind = self._kind()
        reply = shapes.Completion(
            id=f"{prefix}-{self._id}",
            object=kind,
            created=self._created,
            model=self._start.model,
            system_fingerprint=f"peft-serve-{__version__}-{self._start.version}",
            choices=choices,
        )
        if choices and "prompt_token_ids" in choices[0] and prefix == "chatcmpl":
            reply["prompt_token_ids"] = choices[0]["prompt_token_ids"]
        if choices and "prompt_logprobs" in choices[0] and prefix == "chatcmpl":
            reply["prompt_logprobs"] = choices[0].pop("prompt_logprobs")
        if with_usage:
            reply["usage"] = shapes.Usage(
                prompt_tokens=self._prompt_tokens,
                completion_tokens=self._completion_tokens,
                total_tokens=self._prompt_tokens + self._completion_tokens,
                prompt_tokens_details={"cached_tokens": self._cached_tokens},
                completion_tokens_details={"reasoning_tokens": self._reasoning_tokens},
            )
        return reply


class CompletionExchange(_OpenAiExchange):
    def __init__(
        self, payload: Mapping[str, Any], settings: Settings, fallback: Options = _SIXTEEN_TOKENS
    ) -> None:
        body = shapes.CompletionRequest.parse(payload, settings)
        self._echoes = bool(body.echo)
        self._is_echo_only = body.max_new_tokens == 0
        if self._is_echo_only and not body.echo:
            raise RequestError("max_tokens: 0 is allowed only with echo.", field="max_tokens")
        options = body.options(top_logprobs=body.logprobs, return_full_text=bool(body.echo))
        if body.echo and body.logprobs is not None:
            options = replace(options, score_from=1)
        if self._is_echo_only:  # a row's first token carries its prompt's scores
            options = replace(options, max_new_tokens=1)
            self.has_answers = False
        super().__init__(body, shapes.as_prompts(body.prompt), options, fallback, settings)
        self._offsets = [0] * self._answers

    def _kind(self) -> tuple[str, Any]:
        return "cmpl", "text_completion"

    def _fill(self, choice: shapes.ReplyChoice, updates: list[Update], start: Start | None) -> None:
        if self._is_echo_only:
            self._completion_tokens = 0
            choice["finish_reason"] = "length"
            choice.get("token_ids", []).clear()
            updates = []
        choice["text"] = (start.echo if start else "") + "".join(u.text for u in updates)
        if not self._wants_logprobs:
            return
        index = choice["index"]
        tokens: list[Token] = []
        offsets: list[int] = []
        if start and self._echoes:
            tokens += start.prompt_details
            offsets += _offsets_in(start.echo, start.prompt_details)
            self._offsets[index] = len(start.echo)
        for update in updates:
            token = update.token
            tokens.append(token)
            offsets.append(self._offsets[index])
            is_spelled_otherwise = token.special or _FRAGMENT in token.text
            self._offsets[index] += len(update.text if is_spelled_otherwise else token.text)
        tokens = list(map(self._named, tokens))
        choice["logprobs"] = shapes.CompletionLogprobs(
            tokens=[token.text for token in tokens],
            token_logprobs=[token.logprob for token in tokens],
            top_logprobs=[None if t.logprob is None else _by_text(t) for t in tokens],
            text_offset=offsets,
        )


class ChatExchange(_OpenAiExchange):
    def __init__(self, payload: Mapping[str, Any], settings: Settings) -> None:
        body = shapes.ChatRequest.parse(payload, settings)
        chat = Chat(
            [message.plain() for message in body.messages],
            body.add_generation_prompt is not False,
            bool(body.continue_final_message),
            _template_arguments(body),
            _tools(body, payload),
            is_parsed=not body.continue_final_message,
            processor_arguments=(body.mm_processor_kwargs or ProcessorArguments()).plain(),
        )
        top = body.top_logprobs or (0 if body.logprobs else None)
        options = body.options(top_logprobs=top, return_full_text=False)
        super().__init__(body, [chat], options, TO_THE_END, settings)
        self._call_counts = [0] * self._answers

    def _kind(self) -> tuple[str, Any]:
        return "chatcmpl", "chat.completion.chunk" if self.stream else "chat.completion"

    def _fill(self, choice: shapes.ReplyChoice, updates: list[Update], start: Start | None) -> None:
        turn = shapes.Turn(content="".join(update.text for update in updates))
        if start:
            turn["role"] = "assistant"
        reasoning = "".join(update.reasoning for update in updates)
        if reasoning:
            turn["reasoning"] = turn["reasoning_content"] = reasoning  # clients differ
        for call in (call for update in updates for call in update.tool_calls):
            function = shapes.CalledFunction(name=call.name, arguments=call.arguments)
            entry = shapes.ToolCallEntry(id=call.id, type="function", function=function)
            if self.stream:
                entry["index"] = self._call_counts[choice["index"]]
            turn.setdefault("tool_calls", []).append(entry)
            turn["content"] = turn["content"] or None
            self._call_counts[choice["index"]] += 1
        if choice["finish_reason"] == "stop" and self._call_counts[choice["index"]]:
            choice["finish_reason"] = "tool_calls"
        if self.stream:
            choice["delta"] = turn
        else:
            choice["message"] = turn
        if self._wants_logprobs:
            chosen = [_chosen(self._named(update.token)) for update in updates]
            choice["logprobs"] = shapes.ChatLogprobs(content=chosen)


def _tools(body: shapes.ChatRequest, payload: Mapping[str, Any]) -> Tools | None:
    """With `tool_choice: none`, the model is not told of the tools."""
    choice = body.tool_choice or "auto"
    names = [tool.function.name for tool in body.tools or ()]
    required = names if choice in ("required", "any") else []
    allowed = []
    if isinstance(choice, shapes.NamedTool):
        required = [choice.function.name]
    elif isinstance(choice, shapes.AllowedTools):
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        required = allowed if choice.allowed_tools.mode == "required" else []
    named = {*required, *allowed}
    if choice not in ("auto", "none") and not (named and named <= set(names)):
        raise RequestError(
            "tool_choice: it asks for a tool that is not in tools.", field="tool_choice"
        )
    if choice == "none" or not names:
        return None
    if len(json.dumps(payload["tools"])) > MAX_TOOLS_LENGTH:
        raise RequestError(f"tools: they may have {MAX_TOOLS_LENGTH} characters.", field="tools")
    # From the payload, because templates print the keys in the order in which they were sent.
    definitions = [
        {"type": "function", "function": without_nulls(tool["function"])}
        for tool in payload["tools"]
    ]
    is_parallel = body.parallel_tool_calls is not False and not isinstance(choice, shapes.NamedTool)
    return Tools(definitions, required, is_parallel, allowed)


def _offsets_in(text: str, tokens: Sequence[Token]) -> Iterator[int]:
    """Where each token stands. One that `text` does not show, such as a BOS, takes no room."""
    end = 0
    fragments = 0  # each may have taken up to one character
    for token in tokens:
        piece = token.text
        if not text.startswith(piece, end) and not fragments:
            piece = piece.removeprefix(" ")  # SentencePiece adds one before the first word
        found = text.find(piece, end, end + fragments + len(piece))
        if found < 0:
            yield end
            fragments += 0 if token.special else len(token.text)
        else:
            yield found
            end = found + len(piece)
            fragments = 0


def _template_arguments(body: shapes.ChatRequest) -> dict[str, Any]:
    given = body.chat_template_kwargs or {}
    check_template_arguments(given)
    arguments: dict[str, Any] = {}
    if body.reasoning_effort:
        arguments["reasoning_effort"] = body.reasoning_effort
        arguments["enable_thinking"] = body.reasoning_effort != "none"
    if body.verbosity:
        arguments["verbosity"] = body.verbosity
    return arguments | given


def _by_text(token: Token) -> dict[str, float | None]:
    """Of tokens with the same text, such as parts of characters, the likeliest stays."""
    found: dict[str, float | None] = {}
    for each in (*token.alternatives, token):
        found.setdefault(each.text, each.logprob)
    return found


def _chat_token(token: Token) -> shapes.ChatToken:
    encoded = list(token.fragment or token.text.encode())
    return shapes.ChatToken(token=token.text, logprob=token.logprob, bytes=encoded)


def _chosen(token: Token) -> shapes.ChosenChatToken:
    return {**_chat_token(token), "top_logprobs": [_chat_token(t) for t in token.alternatives]}


STATUSES = {Fault.INVALID: 400, Fault.UNKNOWN_MODEL: 404}
_CODES = {Fault.UNKNOWN_MODEL: "model_not_found", Fault.UNAUTHORIZED: "invalid_api_key"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def kind_of_error(status: int, of_the_server: str) -> str:
    usual = of_the_server if status >= 424 else "invalid_request_error"
    return _ERROR_TYPES.get(status, usual)


def _describe(error: RequestError, status: int) -> shapes.OpenAiError:
    detail = shapes.ErrorDetail(
        # The model's side knows a prompt by its native name.
        message=re.sub(r"^inputs(?=[:.])", "prompt", error.message),
        type=kind_of_error(status, "server_error"),
        param="prompt" if error.field == "inputs" else error.field,
        code=error.code or _CODES.get(error.fault),
    )
    return shapes.OpenAiError(error=detail, error_type=error_type(error))


OPENAI = Dialect(_describe, shapes.OpenAiError, STATUSES)
