"""Turn a request's prompt into token ids: templates, chats, one BOS, and cutting to length."""

import re
import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from cachetools import LRUCache, TTLCache, cached
from transformers.utils.chat_template_utils import mark_control_tokens

from serve_app.errors import RequestError, listed
from serve_app.files.images import open_images
from serve_app.messages import Audio, Chat, Pair, Part, Prompt, Tools, images_in, text_of, text_part
from serve_app.settings import Settings
from serve_app.settings.text import TEMPLATE_FIELD
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.config import TextConfig
from serve_app.text.encoding import MARKERS, encode_text
from serve_app.text.images import ProcessedImages
from serve_app.text.truncation import Span, clipped, cut, token_span, too_long

_RECENT_PROMPTS = 8
_RECENT_PIXEL_BYTES = 500_000_000
_OPENING_LASTS_S = 60  # a template may print the date
_STAND_IN = "?"
_KEYS_OF_A_MESSAGE = frozenset(
    "role content name tool_calls tool_call_id reasoning reasoning_content thinking".split()
)
_KEYS_OF_A_PART = frozenset(("type", "text", "image"))


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    text: str
    is_chat: bool = False
    images: ProcessedImages | None = None


@dataclass(frozen=True)
class Length:
    """How long a prompt may be, in tokens."""

    context: int | None = None
    """A prompt that is far longer than this, even once it is cut, is refused unread."""
    truncate: int | None = None
    """The request's own limit. It keeps the end of the text, as in TGI."""
    longest: int | None = None
    """Lowers `max_input_tokens`."""
    keeps_end: bool | None = None
    """Overrules both the setting and `truncate`. A chat always keeps its end."""


class PromptEncoder:
    def __init__(self, settings: Settings, expects_answer: bool = True) -> None:
        self._settings = settings
        self._expects_answer = expects_answer
        # Literal text and field names alternate. A user's text is never parsed.
        self._parts = re.split(TEMPLATE_FIELD, settings.prompt_template or "{inputs}")
        self.fields = list(dict.fromkeys(self._parts[1::2]))
        # A request's `n` rows share their prompt, so the last few results are kept.
        recent = LRUCache[Hashable, EncodedPrompt](_RECENT_PROMPTS)
        self._remembered = cached(recent, _as_key, condition=threading.Condition())(self._encode)
        # Pixels are large, and only the very same object is sure to be from the same request.
        seen = LRUCache[Hashable, EncodedPrompt](_RECENT_PIXEL_BYTES, _weight)
        self._with_images = cached(seen, _by_identity, condition=threading.Condition())(
            self._encode
        )
        openings: TTLCache[Hashable, list[int]] = TTLCache(_RECENT_PROMPTS, _OPENING_LASTS_S)
        self._openings = cached(openings, lock=threading.Lock())(self._opening)

    def encode(
        self,
        prompt: Prompt,
        config: TextConfig,
        length: Length | None = None,
        add_special_tokens: bool = True,
    ) -> EncodedPrompt:
        encode = self._with_images if images_in(prompt) else self._remembered
        return encode(prompt, config, length or Length(), add_special_tokens)

    def filled(self, prompt: str | dict[str, str]) -> str:
        """Put the text or its fields into the prompt template, if there is one."""
        return self._render(self._values(prompt))[0]

    def opening(self, prompt: Prompt, config: TextConfig) -> list[int]:
        """The operator's own text, with which every prompt of this kind begins."""
        return self._openings(isinstance(prompt, Chat), config)

    def _opening(self, is_chat: bool, config: TextConfig) -> list[int]:
        empty: Prompt = dict.fromkeys(self.fields, _STAND_IN)
        if is_chat:
            empty = Chat([{"role": "user", "content": _STAND_IN}])
        try:
            return self._encode(empty, config, Length(), add_special_tokens=True).ids
        except RequestError:  # the template needs more than that
            return []

    def _encode(
        self, prompt: Prompt, config: TextConfig, length: Length, add_special_tokens: bool
    ) -> EncodedPrompt:
        limits = (length.truncate, length.longest, self._settings.max_input_tokens)
        limit = min(filter(None, limits), default=None)
        if isinstance(prompt, list):
            ids = prompt[:limit]
            if limit and length.keeps_end is not False:
                ids = prompt[-limit:]
            return EncodedPrompt(ids, config.vocabulary.decode(prompt))
        if isinstance(prompt, Pair):
            raise RequestError("inputs: this model takes one text, and not a pair.", field="inputs")
        if isinstance(prompt, Audio):
            raise RequestError("inputs: this model takes text, and not audio.", field="inputs")
        if not isinstance(prompt, Chat) and self._settings.text_as_chat:
            message = {"role": "user", "content": self.filled(prompt)}
            prompt = Chat([message], self._expects_answer)
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, config, limit, length.context)

        values = self._values(prompt)
        from_left = length.keeps_end
        if from_left is None:
            from_left = limit == length.truncate or self._settings.truncation_side == "left"
        kept = {
            name: clipped(value, config, limit, length.context, keep_end=from_left)
            for name, value in values.items()
        }
        is_raw = self._settings.prompt_template is None
        text, spans = self._render(kept if is_raw else self._as_text(kept, config))
        ids = encode_text(text, config, add_special_tokens, has_markers=not is_raw)
        if limit and len(ids) > limit:
            user_spans = [token_span(text, span, ids, config, add_special_tokens) for span in spans]
            ids = cut(ids, user_spans, limit, from_left)
        return EncodedPrompt(ids, self._render(values)[0])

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

    def _values(self, prompt: str | dict[str, str]) -> dict[str, str]:
        values = {self.fields[0]: prompt} if isinstance(prompt, str) else prompt
        if values.keys() != set(self.fields):
            given = "text" if isinstance(prompt, str) else listed((k[:40] for k in values), 10)
            raise RequestError(
                f"inputs: the prompt template takes an object with the fields "
                f"{listed(self.fields, 20)}, but got {given}.",
                field="inputs",
            )
        return values

    def _render(self, values: Mapping[str, str]) -> tuple[str, list[Span]]:
        """The filled template, and where each value stands in it."""
        text = self._parts[0]
        spans = []
        for name, literal in zip(self._parts[1::2], self._parts[2::2], strict=True):
            spans.append((len(text), len(text) + len(values[name])))
            text += values[name] + literal
        return text, spans

    def _encode_chat(
        self, chat: Chat, config: TextConfig, limit: int | None, context: int | None
    ) -> EncodedPrompt:
        if not config.chat_template:
            raise RequestError(
                "messages: this model has no chat template. Send a text prompt, or set "
                "`chat_template` in the server's settings.",
                field="messages",
            )
        messages = [self._readable(message, config.chat_template) for message in chat.messages]
        messages = [self._message(message, config) for message in messages]
        if self._settings.system_prompt and all(m["role"] != "system" for m in messages):
            messages.insert(0, {"role": "system", "content": self._settings.system_prompt})
        tools = chat.tools
        if tools:
            tools = replace(tools, definitions=self._as_text(list(tools.definitions), config))
        arguments = self._as_text(dict(chat.template_arguments), config)
        text = config.chat_template.render(
            replace(chat, messages=messages, tools=tools, template_arguments=arguments)
        )
        if chat.tools:
            described = (text_of(each["content"]) for each in messages if each["role"] == "system")
            shown = text if config.chat_template.reads_tools else " ".join(described)
            _refuse_unseen_tools(chat.tools, shown)
        if images_in(chat):
            return self._encode_with_images(chat, text, config, limit, context)
        tokenizer = config.vocabulary.tokenizer
        kept = clipped(text, config, limit, context, keep_end=True, has_markers=True)
        if len(kept) < len(text) and tokenizer.bos_token and text.startswith(tokenizer.bos_token):
            kept = tokenizer.bos_token + kept
        ids = encode_text(kept, config, add_special_tokens=False, has_markers=True)
        if limit and len(ids) > limit:
            keeps_bos = ids[0] == tokenizer.bos_token_id and limit > 1
            ids = cut(ids, [(int(keeps_bos), len(ids))], limit, from_left=True)
        return EncodedPrompt(ids, MARKERS.sub("", text), is_chat=not chat.continue_final_message)

    def _encode_with_images(
        self, chat: Chat, text: str, config: TextConfig, limit: int | None, context: int | None
    ) -> EncodedPrompt:
        if not config.images:
            raise RequestError("messages: this model does not read images.", field="messages")
        clipped(text, config, None, context, keep_end=True, has_markers=True)  # which may refuse it
        pictures = open_images(images_in(chat), self._settings)
        limit = min(filter(None, (limit, context)), default=None)
        # From their sizes, since processing a photo takes seconds and a gigabyte.
        tokens = config.images.least_tokens(pictures, chat.processor_arguments)
        _refuse_long_prompt_with_images(tokens, limit)
        images = config.images.process(text, pictures, chat.processor_arguments)
        ids = encode_text(images.text, config, add_special_tokens=False, has_markers=True)
        _refuse_long_prompt_with_images(len(ids), limit)
        return EncodedPrompt(ids, MARKERS.sub("", text), not chat.continue_final_message, images)

    def _readable(self, message: Mapping[str, Any], template: ChatTemplate) -> dict[str, Any]:
        """Refuses a key of the message, or of one of its parts, that the template never reads."""

        def known(given: Mapping[str, Any], usual: frozenset[str]) -> dict[str, Any]:
            unread = [key for key in given if key not in usual and not template.mentions(key)]
            if unread and not self._settings.ignores_unknown_keys:
                raise RequestError(
                    f"messages: the chat template does not read the key {unread[0][:80]!r}. Leave "
                    "it out, or set `unknown_keys: ignore` on the server.",
                    field="messages",
                )
            return {key: value for key, value in given.items() if key not in unread}

        readable = known(message, _KEYS_OF_A_MESSAGE)
        if not isinstance(message["content"], str):
            readable["content"] = [known(part, _KEYS_OF_A_PART) for part in message["content"]]
        return readable

    def _message(self, message: Mapping[str, Any], config: TextConfig) -> dict[str, Any]:
        """The model's own earlier turns keep the marks of its reasoning and its calls."""
        if message["role"] != "assistant":
            return self._marked_message(message, config)
        marks = config.turns.marks
        others = {text: i for text, i in config.control_ids.items() if text not in marks}
        marked = self._marked_message(message, replace(config, control_ids=others))
        if "tool_calls" in message:  # a mark that a call's arguments spell is text all the same
            marked["tool_calls"] = self._as_text(message["tool_calls"], config)
        return marked

    def _marked_message(self, message: Mapping[str, Any], config: TextConfig) -> dict[str, Any]:
        marked: dict[str, Any] = self._as_text(dict(message), config)
        parts = message["content"]
        if isinstance(parts, list):
            marked["content"] = []
            for kind, run in groupby(parts, key=lambda part: part["type"]):
                marked["content"] += self._marked_parts(list(run), kind, config)
        return marked

    def _marked_parts(self, parts: list[Part], kind: str, config: TextConfig) -> list[Part]:
        """A template may join what the parts divide, so texts that spell a token become one."""
        marked: list[Part] = self._as_text(parts, config)
        if kind != "text":
            return marked
        whole = self._as_text(text_of(parts), config)
        return marked if whole == text_of(marked) else [marked[0] | text_part(whole)]


def _refuse_long_prompt_with_images(tokens: int, limit: int | None) -> None:
    if limit and tokens > limit:
        remedy = "One with images is never cut: send fewer or smaller ones."
        raise too_long(tokens, limit, remedy, field="messages")


def _marked(value: Any, control_tokens: re.Pattern[str]) -> Any:
    """Templates print the keys of tools and of their arguments, so those are marked too."""
    if isinstance(value, dict):
        return {_marked(k, control_tokens): _marked(v, control_tokens) for k, v in value.items()}
    if isinstance(value, list):
        return [_marked(each, control_tokens) for each in value]
    return mark_control_tokens(value, control_tokens)


@dataclass(frozen=True)
class _Identity:
    address: int
    held: object = field(compare=False)
    """So that no other object gets its address."""


def _weight(prompt: EncodedPrompt) -> int:
    """At least half of the cache, since a key keeps the request's image files too."""
    return max(prompt.images.nbytes if prompt.images else 0, _RECENT_PIXEL_BYTES // 2)


def _by_identity(prompt: Prompt, *rest: Hashable) -> Hashable:
    return _Identity(id(prompt), prompt), *rest


def _as_key(prompt: Prompt, *how: Hashable) -> Hashable:
    return repr(prompt), *how


def _refuse_unseen_tools(tools: Tools, prompt: str) -> None:
    words = set(re.findall(r"[\w-]+", prompt))
    names = (function["name"] for function in tools.functions)
    unseen = [name[:64] for name in names if not words.issuperset(re.findall(r"[\w-]+", name))]
    if unseen:
        raise RequestError(
            f"tools: the chat template does not show {listed(unseen, 3)} to the model. Describe "
            "the tools in a system message, or set a `chat_template` that lists them.",
            field="tools",
        )
