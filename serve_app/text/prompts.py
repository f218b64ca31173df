"""Turn a request's prompt into token ids: templates, chats, one BOS, and cutting to length."""

import re
import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from serve_app.errors import RequestError, listed
from serve_app.messages import Chat, Prompt
from serve_app.settings import TEMPLATE_FIELD, Settings
from serve_app.text.config import TextConfig

Span = tuple[int, int]

_MARKERS = re.compile("[\U000f0000\U000f0001]")  # what `mark_control_tokens` puts around a token
_MARKED_TOKEN = re.compile("\U000f0000[^\U000f0001]*\U000f0001")
_RECENT_PROMPTS = 8
_ENDING_CHARACTERS = 200


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    text: str
    is_chat: bool = False


class PromptEncoder:
    def __init__(self, settings: Settings, expects_answer: bool = True) -> None:
        self._settings, self._expects_answer = settings, expects_answer
        # Literal text and field names alternate. A user's text is never parsed.
        self._parts = re.split(TEMPLATE_FIELD, settings.prompt_template or "{inputs}")
        self.fields = list(dict.fromkeys(self._parts[1::2]))
        self._recent: OrderedDict[object, Future[EncodedPrompt]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(
        self,
        prompt: Prompt,
        config: TextConfig,
        truncate: int | None = None,
        add_special_tokens: bool = True,
        longest: int | None = None,
    ) -> EncodedPrompt:
        """A request's `n` rows share their prompt, so the last few results are kept.

        `longest` lowers `max_input_tokens`.
        """
        how = (config, truncate, add_special_tokens, longest)
        key, own = (repr(prompt), how), Future[EncodedPrompt]()
        with self._lock:
            result = self._recent.setdefault(key, own)
            if len(self._recent) > _RECENT_PROMPTS:
                self._recent.popitem(last=False)
        if result is own:
            try:
                own.set_result(self._encode(prompt, *how))
            except Exception as error:
                own.set_exception(error)
        return result.result()

    def _encode(
        self,
        prompt: Prompt,
        config: TextConfig,
        truncate: int | None,
        add_special_tokens: bool,
        longest: int | None,
    ) -> EncodedPrompt:
        """A request's own `truncate` keeps the end of the text, as in TGI."""
        limit = min(
            filter(None, (truncate, longest, self._settings.max_input_tokens)), default=None
        )
        if isinstance(prompt, list):
            ids = prompt[-limit:] if limit else prompt
            return EncodedPrompt(ids, config.vocabulary.decode(prompt))
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, config, limit)
        if self._settings.text_as_chat:
            message = {"role": "user", "content": self._render(prompt)[0]}
            return self._encode_chat(Chat([message], self._expects_answer), config, limit)
        is_raw = self._settings.prompt_template is None
        text, spans = self._render(prompt if is_raw else self._as_text(prompt, config))
        ids = encode_text(text, config, add_special_tokens, has_markers=not is_raw)
        if limit and len(ids) > limit:
            from_left = limit == truncate or self._settings.truncation_side == "left"
            own = [_token_span(text, span, ids, config, add_special_tokens) for span in spans]
            ids = _cut(ids, own, limit, from_left)
        return EncodedPrompt(ids, text if is_raw else _MARKERS.sub("", text))

    def expects_chat(self, config: TextConfig) -> bool:
        """Whether a question is best put as a chat: the model takes one, and no setting says no."""
        settings = self._settings
        is_refused = "text_as_chat" in settings.model_fields_set and not settings.text_as_chat
        return bool(config.chat_template) and not (settings.prompt_template or is_refused)

    def _as_text(self, value: Any, config: TextConfig) -> Any:
        """Mark the control tokens that a user's text spells, so that they are encoded as text."""
        if self._settings.allow_control_tokens or not config.control_ids:
            return value
        longest_first = sorted(config.control_ids, key=len, reverse=True)
        return _marked(value, re.compile("|".join(map(re.escape, longest_first))))

    def _render(self, prompt: str | dict[str, str]) -> tuple[str, list[Span]]:
        values = {self.fields[0]: prompt} if isinstance(prompt, str) else prompt
        if values.keys() != set(self.fields):
            given = "text" if isinstance(prompt, str) else listed((k[:40] for k in values), 10)
            raise RequestError(
                f"inputs: the prompt template takes an object with the fields "
                f"{listed(self.fields, 20)}, but got {given}.",
                field="inputs",
            )
        text, spans = self._parts[0], []
        for name, literal in zip(self._parts[1::2], self._parts[2::2], strict=True):
            spans.append((len(text), len(text) + len(values[name])))
            text += values[name] + literal
        return text, spans

    def _encode_chat(self, chat: Chat, config: TextConfig, limit: int | None) -> EncodedPrompt:
        if not config.chat_template:
            raise RequestError(
                "messages: this model has no chat template. Send a text prompt, or set "
                "`chat_template` in the server's settings.",
                field="messages",
            )
        messages = [self._message(message, config) for message in chat.messages]
        if self._settings.system_prompt and all(m["role"] != "system" for m in messages):
            messages.insert(0, {"role": "system", "content": self._settings.system_prompt})
        tools = chat.tools
        if tools:
            tools = replace(tools, definitions=self._as_text(list(tools.definitions), config))
        arguments = self._as_text(dict(chat.template_arguments), config)
        text = config.chat_template.render(
            replace(chat, messages=messages, tools=tools, template_arguments=arguments)
        )
        ids = encode_text(text, config, add_special_tokens=False, has_markers=True)
        if limit and len(ids) > limit:
            bos = ids[0] == config.vocabulary.tokenizer.bos_token_id and limit > 1
            ids = _cut(ids, [(int(bos), len(ids))], limit, from_left=True)
        return EncodedPrompt(ids, _MARKERS.sub("", text), is_chat=not chat.continue_final_message)

    def _message(self, message: Mapping[str, Any], config: TextConfig) -> dict[str, Any]:
        """The model's own earlier turns keep the marks of its reasoning and its calls."""
        if message["role"] == "assistant":
            turns = config.turns
            own = (*(turns.reasoning_tags() or ()), *(turns.tools.marks if turns.tools else ()))
            others = {text: i for text, i in config.control_ids.items() if text not in own}
            config = replace(config, control_ids=others)
        marked: dict[str, Any] = self._as_text(dict(message), config)
        if isinstance(parts := message["content"], list):
            whole = self._as_text("".join(parts), config)
            if whole != "".join(marked["content"]):  # a template may join what the parts divide
                marked["content"] = whole
        return marked


def _marked(value: Any, control_tokens: re.Pattern[str]) -> Any:
    """Templates print the keys of tools and of their arguments, so those are marked too."""
    if isinstance(value, dict):
        return {_marked(k, control_tokens): _marked(v, control_tokens) for k, v in value.items()}
    if isinstance(value, list):
        return [_marked(each, control_tokens) for each in value]
    return mark_control_tokens(value, control_tokens)


def encode_text(
    text: str, config: TextConfig, add_special_tokens: bool = True, has_markers: bool = False
) -> list[int]:
    tokenizer = config.vocabulary.tokenizer
    ids: list[int]
    if has_markers and _MARKERS.search(text):
        before, after = _added_around(config) if add_special_tokens else ([], [])
        try:
            ids = before + encode_marked_chat(tokenizer, text) + after
        except ValueError:  # T5 finds such a token even in plain text, but not letter by letter
            spelled = _MARKED_TOKEN.sub(lambda found: found[0][0].join(found[0]), text)
            ids = before + encode_marked_chat(tokenizer, spelled) + after
    else:
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    if add_special_tokens and config.appends_eos:
        ids = ids[:-1]
    repeats = 0
    while ids[repeats : repeats + 2] == [tokenizer.bos_token_id] * 2:
        repeats += 1
    return ids[repeats:]


def _added_around(config: TextConfig) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    tokenizer = config.vocabulary.tokenizer
    plain, wrapped = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = wrapped.index(plain[0])
    return wrapped[:start], wrapped[start + len(plain) :]


def _token_span(
    text: str, span: Span, ids: list[int], config: TextConfig, has_special_tokens: bool
) -> Span:
    """The tokens that come from `text[span]` alone. Not every tokenizer reports offsets.

    Its end is counted back from the end of the text, so that a long span is not encoded again.
    """
    start = shared_length(
        encode_text(text[: span[0]], config, has_special_tokens, has_markers=True), ids
    )
    ending = max(span[0], span[1] - _ENDING_CHARACTERS)
    own, rest = (encode_text(text[ending:at], config, False, True) for at in (span[1], None))
    appended = len(_added_around(config)[1]) - config.appends_eos if has_special_tokens else 0
    return start, max(start, len(ids) - appended - (len(rest) - shared_length(own, rest)))


def shared_length(first: list[int], second: list[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _cut(ids: list[int], spans: list[Span], limit: int, from_left: bool) -> list[int]:
    """Drop tokens from the longest spans until `limit` are left. The rest is the template."""
    lengths = [end - start for start, end in spans]
    room = limit - (len(ids) - sum(lengths))
    if room < 1:
        raise RequestError(
            f"truncate: {limit} tokens leave no room for the input; the prompt template and "
            f"special tokens take {limit - room}.",
            field="truncate",
        )
    kept = {}
    for rank, index in enumerate(sorted(range(len(spans)), key=lengths.__getitem__)):
        kept[index] = min(lengths[index], room // (len(spans) - rank))
        room -= kept[index]
    ids = list(ids)
    for index, (start, end) in reversed(list(enumerate(spans))):
        del ids[slice(start, end - kept[index]) if from_left else slice(start + kept[index], end)]
    return ids
