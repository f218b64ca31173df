"""Turn a request's prompt into token ids: templates, chats, one BOS, and cutting to length."""

import re
from dataclasses import dataclass

from serve_app.errors import RequestError, listed, summary
from serve_app.messages import Chat, Prompt
from serve_app.runtime.text_config import TextConfig
from serve_app.settings import TEMPLATE_FIELD, Settings

Span = tuple[int, int]


@dataclass(frozen=True)
class EncodedPrompt:
    ids: list[int]
    text: str
    is_chat: bool = False


class PromptEncoder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Literal text and field names alternate. A user's text is never parsed.
        self._parts = re.split(TEMPLATE_FIELD, settings.prompt_template or "{inputs}")
        self.fields = list(dict.fromkeys(self._parts[1::2]))

    def encode(
        self, prompt: Prompt, text_config: TextConfig, truncate: int | None = None
    ) -> EncodedPrompt:
        """A request's own `truncate` keeps the end of the text, as in TGI."""
        limit = min(filter(None, (truncate, self._settings.max_input_tokens)), default=None)
        if isinstance(prompt, list):
            ids = prompt[-limit:] if limit else prompt
            return EncodedPrompt(ids, text_config.vocabulary.decode(prompt))
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, text_config, limit)
        text, spans = self._render(prompt)
        if self._settings.text_as_chat:
            return self._encode_chat(Chat([{"role": "user", "content": text}]), text_config, limit)
        ids = encode_text(text, text_config)
        if limit and len(ids) > limit:
            from_left = limit == truncate or self._settings.truncation_side == "left"
            ids = _cut(
                ids, [_token_span(text, span, ids, text_config) for span in spans], limit, from_left
            )
        return EncodedPrompt(ids, text)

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

    def _encode_chat(self, chat: Chat, text_config: TextConfig, limit: int | None) -> EncodedPrompt:
        if not text_config.chat_template:
            raise RequestError(
                "messages: this model has no chat template. Send a text prompt, or set "
                "`chat_template` in the server's settings.",
                field="messages",
            )
        messages = [dict(message) for message in chat.messages]
        if self._settings.system_prompt and all(m["role"] != "system" for m in messages):
            messages.insert(0, {"role": "system", "content": self._settings.system_prompt})
        try:
            text = text_config.vocabulary.tokenizer.apply_chat_template(
                messages,
                chat_template=text_config.chat_template,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **chat.template_arguments,
            )
        except Exception as error:  # a template may raise anything
            raise RequestError(
                f"messages: the chat template refused them. {summary(error, 200)}", field="messages"
            ) from None
        ids = encode_text(str(text), text_config, add_special_tokens=False)
        if limit and len(ids) > limit:
            bos = ids[0] == text_config.vocabulary.tokenizer.bos_token_id and limit > 1
            ids = _cut(ids, [(int(bos), len(ids))], limit, from_left=True)
        return EncodedPrompt(ids, str(text), is_chat=not chat.continue_final_message)


def encode_text(text: str, text_config: TextConfig, add_special_tokens: bool = True) -> list[int]:
    tokenizer = text_config.vocabulary.tokenizer
    ids: list[int] = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    repeats = 0
    while ids[repeats : repeats + 2] == [tokenizer.bos_token_id] * 2:
        repeats += 1
    return ids[repeats:]


def _token_span(text: str, span: Span, ids: list[int], text_config: TextConfig) -> Span:
    """The tokens that come from `text[span]` alone. Not every tokenizer reports offsets."""
    start, end = (_shared_length(encode_text(text[:at], text_config), ids) for at in span)
    if span[1] == len(text):  # an EOS that the tokenizer appends is not the user's text
        plain = encode_text(text, text_config, add_special_tokens=False)
        end -= bool(plain) and plain[-1] != ids[-1]
    return start, max(start, end)


def _shared_length(first: list[int], second: list[int]) -> int:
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
