"""Learn how a template frames its calls, and read calls that are framed so.

A call is a name, and then either a JSON object or pairs of a key and a value. All that a template
chooses is the text between those.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from serve_app.text.turns.formats import Call, Parameters, ToolFormat
from serve_app.text.turns.samples import CALL_ID, EMPTY, FLAT, TAG, Sample
from serve_app.text.turns.values import as_its_schema_says, read_value

Write = Callable[[Sequence[Sample]], str | None]
"""A turn with these calls, less its reasoning and its ending."""

_NAME = r"[\w./:-]+?"
_KEY = r"[\w.$-]+"
_VARIES = re.compile(rf"{CALL_ID}\d|\d+")  # a call's id, or its place in the turn


@dataclass(frozen=True, kw_only=True)
class _Pairs:
    """The text around the keys and values of a call. A string's may differ from a number's."""

    before_string: str
    after_string: str
    before_other: str
    between: str


@dataclass(frozen=True, kw_only=True)
class _Reader:
    """Each field is a pattern. A region's body lacks the marks that open and close it."""

    start: str
    after_name: str
    """Up to the first key, or to the JSON object."""
    end: str
    """From the last value to the next call's name, or to the end of the body."""
    end_of_empty: str
    """The same from a name, for a call without arguments."""
    pairs: _Pairs | None

    def __call__(self, body: str, parameters: Parameters) -> list[Call]:
        calls = []
        at = _expect(self.start, body, 0).end()
        head = f"(?P<name>{_NAME})(?:(?P<empty>{self.end_of_empty})|{self.after_name})"
        while at < len(body):
            found = _expect(head, body, at)
            at = found.end()
            arguments: Any = {}
            if found["empty"] is None:
                arguments, at = self._arguments(body, at, parameters.get(found["name"], {}))
            calls.append({"name": found["name"], "arguments": arguments})
        return calls

    def _arguments(self, body: str, at: int, schemas: Any) -> tuple[Any, int]:
        pairs = self.pairs
        if pairs is None:
            arguments, at = read_value(body, at)
            return arguments, _expect(self.end, body, at).end()
        opening = f"(?:(?P<string>{_loosely(pairs.before_string)})|{_loosely(pairs.before_other)})"
        key = f"(?P<key>{'|'.join([_KEY, *map(re.escape, schemas)])}){opening}"
        following = f"(?:(?P<more>{_loosely(pairs.between)})(?={_unnamed(key)})|{self.end})"
        is_bare = pairs.before_string == pairs.before_other
        arguments = {}
        while True:
            found = _expect(key, body, at)
            if found["key"] in arguments:
                raise ValueError("an argument is given twice")
            if found["string"] is None:
                value, at = read_value(body, found.end(), pairs.after_string)
                after = _expect(following, body, at)
            else:
                text = f"(?P<text>.*?){_loosely(pairs.after_string)}{following}"
                after = _expect(text, body, found.end())
                value = after["text"]
                if is_bare:
                    value = as_its_schema_says(value, schemas.get(found["key"], {}))
            arguments[found["key"]] = value
            at = after.end()
            if after["more"] is None:
                return arguments, at


def learn_calls(write: Write) -> ToolFormat:
    """Raises ValueError if it finds none."""
    name, arguments = FLAT
    before, rest = _split(write([FLAT]), name)
    after_name, pairs, after = _frame(rest, arguments)
    after_empty = _split(write([EMPTY]), EMPTY[0])[1]
    between = _between(write([FLAT, FLAT]), name, rest.removesuffix(after))
    between_empty = _between(write([EMPTY, FLAT]), EMPTY[0], "")

    opening = before.strip()
    first_tag = TAG.match(opening)
    opening = first_tag[0] if first_tag else opening
    if len(opening) < 3:
        raise ValueError("no mark opens its calls")
    has_own_region = between is not None and opening in between
    after_one_call = after
    if between and has_own_region:
        after_one_call = between.partition(opening)[0]
    tags = TAG.findall(after_one_call)
    closing = tags[-1] if tags else ""

    def ending(last: str, join: str | None) -> str:
        inside = last.rpartition(closing)[0] if closing else last
        to_the_end = _loosely(inside.rstrip()) + r"\s*\Z"
        return f"(?:{to_the_end}|{_loosely(join)}(?=\\w))" if join else to_the_end

    reader = _Reader(
        start=_loosely(before.partition(opening)[2]),
        after_name=_loosely(after_name),
        end=ending(after, between),
        end_of_empty=ending(after_empty, between_empty),
        pairs=pairs,
    )
    frame = before + after_name + after + (between or "")
    can_be_written = pairs is None and not _VARIES.search(TAG.sub("", frame))
    inner = "".join(vars(pairs).values()) if pairs else ""
    return ToolFormat(
        field={"open": opening} | ({"close": closing} if closing else {}),
        decode=reader,
        marks=tuple(dict.fromkeys([opening, *TAG.findall(frame + inner)])),
        call=f"NAME{after_name}ARGUMENTS" if can_be_written else "",
        before=before,
        between=between,
        after=after,
    )


def _frame(rest: str, arguments: dict[str, Any]) -> tuple[str, _Pairs | None, str]:
    """From what follows a call's name: the text before, within and after its arguments."""
    as_json = re.search(r'\{\s*"a_text"', rest)
    if as_json:
        _, end = json.JSONDecoder().raw_decode(rest, as_json.start())
        return rest[: as_json.start()], None, rest[end:]
    gaps = []
    for part in (str(each) for pair in arguments.items() for each in pair):
        gap, rest = _split(rest, part)
        gaps.append(gap)
    after_name, before_string, after_string, before_other, between, _ = gaps
    if not after_string.endswith(between):
        raise ValueError("its strings and its numbers are joined in different ways")
    pairs = _Pairs(
        before_string=before_string,
        after_string=after_string.removesuffix(between),
        before_other=before_other,
        between=between,
    )
    return after_name, pairs, rest


def _between(two_calls: str | None, first_name: str, its_arguments: str) -> str | None:
    """From the end of one call's arguments to the next name. None if a turn holds only one."""
    rest = (two_calls or "").partition(first_name)[2]
    if not rest.startswith(its_arguments) or FLAT[0] not in rest:
        return None
    return rest.removeprefix(its_arguments).partition(FLAT[0])[0]


def _split(text: str | None, part: str) -> tuple[str, str]:
    before, found, after = (text or "").partition(part)
    if not found:
        raise ValueError(f"the template does not write {part}")
    return before, after


def _loosely(text: str) -> str:
    """A pattern for a template's text. Space at its ends may border on a value, and so is exact."""
    pieces = re.split(rf"(\s+|{_VARIES.pattern})", text)
    patterns = []
    for index, piece in enumerate(pieces):
        is_at_an_end = not any(pieces[:index]) or not any(pieces[index + 1 :])
        if piece.isspace():
            patterns.append(f"(?:{re.escape(piece)})?" if is_at_an_end else r"\s*")
        elif index % 2:
            patterns.append(r"\d+" if piece.isdigit() else r"[\w-]*")
        else:
            patterns.append(re.escape(piece))
    return "".join(patterns)


def _unnamed(pattern: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", pattern)


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    found = re.compile(pattern, re.DOTALL).match(text, at)
    if not found:
        raise ValueError("a call is not framed as the template frames one")
    return found
