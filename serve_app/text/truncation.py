"""Cut a prompt to length, reading little more of it than is kept."""

from collections.abc import Sequence

from serve_app.errors import RequestError
from serve_app.text.config import TextConfig
from serve_app.text.encoding import HALF_MARKED, added_around, encode_text

Span = tuple[int, int]

SHORTEN = "Shorten it, or set `truncate`."
_ENDING_CHARACTERS = 200
_CHARACTERS_PER_TOKEN = 8  # generous, so that a prompt which fits is seldom encoded twice
_SPARE_TOKENS = 256  # a clip changes the tokens beside it, so it lies well outside what is kept


def clipped(
    text: str,
    config: TextConfig,
    limit: int | None,
    context: int | None,
    keep_end: bool,
    has_markers: bool = False,
) -> str:
    """Enough of `text` for `limit` tokens. Refuses a text of which far more than fits is kept."""
    tokens = min(filter(None, (limit, context)), default=None)
    if tokens is None:
        return text
    size = _CHARACTERS_PER_TOKEN * (tokens + _SPARE_TOKENS)
    while size < len(text):
        part = text[-size:] if keep_end else text[:size]
        if has_markers:
            part = HALF_MARKED.sub("", part)
        count = len(encode_text(part, config, False, has_markers))
        if count > tokens + _SPARE_TOKENS:
            if tokens != limit:
                raise too_long(count, tokens, f"Only a part of it was counted. {SHORTEN}")
            return part
        size *= 4
    return text


def too_long(tokens: int, most: int, remedy: str = SHORTEN, field: str = "inputs") -> RequestError:
    """The first sentence is Anthropic's: Claude Code compacts its context only on those words."""
    message = f"The prompt is too long: {tokens} tokens > {most} maximum. {remedy}"
    return RequestError(message, field=field, code="context_length_exceeded")


def token_span(
    text: str, span: Span, ids: list[int], config: TextConfig, has_special_tokens: bool
) -> Span:
    """The tokens that come from `text[span]` alone. Not every tokenizer reports offsets.

    Its end is counted back from the end of the text, so that a long span is not encoded again.
    """
    start = shared_length(
        encode_text(text[: span[0]], config, has_special_tokens, has_markers=True), ids
    )
    ending = max(span[0], span[1] - _ENDING_CHARACTERS)
    inside = encode_text(text[ending : span[1]], config, False, has_markers=True)
    rest = encode_text(text[ending:], config, False, has_markers=True)
    appended = 0
    if has_special_tokens:
        appended = len(added_around(config)[1]) - config.appends_eos
    return start, max(start, len(ids) - appended - (len(rest) - shared_length(inside, rest)))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def cut(ids: list[int], spans: list[Span], limit: int, from_left: bool) -> list[int]:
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
        if from_left:
            del ids[start : end - kept[index]]
        else:
            del ids[start + kept[index] : end]
    return ids
