"""Find a model's turn format: from the settings, its `response_template`, or its chat template.

Where the chat template writes calls, a format is accepted only if it reads those back.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from serve_app.messages import Token, Update
from serve_app.settings import TextSettings
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.turns import samples
from serve_app.text.turns.formats import (
    CALLS_FIELD,
    REASONING_FIELDS,
    TOOL_FORMATS,
    UNMARKED,
    ToolFormat,
    TurnFormat,
    saved_tool_format,
    tool_tags,
)
from serve_app.text.turns.learned_calls import learn_calls
from serve_app.text.turns.parser import ChatTurnParser, opens_in
from serve_app.text.turns.samples import ANSWER, EMPTY, FLAT, HARD, TAG, THOUGHT, Render, Sample

_USUAL_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def turn_format(
    template: ChatTemplate | None,
    response_template: Mapping[str, Any] | None,
    added_tokens: Mapping[str, int],
    settings: TextSettings,
) -> TurnFormat:
    turns = _learn(template, added_tokens) if template else TurnFormat(None, None)
    if response_template:
        fields = response_template.get("fields", {})
        saved = (fields[name] for name in REASONING_FIELDS if name in fields)
        region: Any = next(saved, {})
        if "open" not in region:  # a pattern may look ahead to the end, and so cannot stream
            region = turns.reasoning or region or None
        written = turns.reasoning_tags() or _usual_tags(str(region))
        turns = replace(turns, reasoning=region, written_tags=written, template=response_template)
        if CALLS_FIELD in fields and not _is_learned(fields[CALLS_FIELD], template, turns):
            turns = replace(turns, tools=saved_tool_format(fields[CALLS_FIELD], turns.tools))
    if settings.reasoning_tags:
        turns = replace(turns, reasoning=_region(*settings.reasoning_tags))
    if settings.tool_format:
        turns = replace(turns, tools=TOOL_FORMATS[settings.tool_format])
    if not turns.reasoning and turns.tools and turns.tools.marks[:1] == ("<tool_call>",):
        # Qwen's templates may leave the tags to the model, and then only its vocabulary has them.
        turns = replace(turns, reasoning=_usual_region(" ".join(added_tokens)))
    return turns


def _is_learned(saved: Mapping[str, Any], template: ChatTemplate | None, turns: TurnFormat) -> bool:
    """Whether a saved region stands for calls that the chat template writes and `turns` reads.

    Saved patterns are then the weaker reader: they trim values, or take `min(x)` for a call.
    """
    turn = samples.write_turn(template.render, calls=[FLAT]) if template and turns.tools else None
    return turn is not None and FLAT[0] in turn.said and opens_in(turn.said, saved)


def _learn(template: ChatTemplate, added_tokens: Mapping[str, int]) -> TurnFormat:
    render = template.render
    plain = samples.write_turn(render, answer=ANSWER)
    before, _, ending = (plain.said if plain else "").partition(ANSWER)
    usual = _usual_region(template.default + template.for_tools)
    turns = _reasoning(render, before.strip(), ending) or TurnFormat(usual, None)
    write = partial(_calls_alone, render, turns, ending)
    if FLAT[0] not in (write([FLAT]) or ""):
        return _as_instructed(turns, samples.prompt_with_tools(render), added_tokens)
    candidates = _known_formats(write([FLAT]) or "")
    with suppress(ValueError):
        candidates.append(learn_calls(write))
    for form in candidates:
        found = replace(turns, tools=form)
        if all(
            _reads_calls(found, write(calls), calls) for calls in ([HARD], [EMPTY], [FLAT, HARD])
        ):
            return found
    return turns


def _as_instructed(turns: TurnFormat, prompt: str, added_tokens: Mapping[str, int]) -> TurnFormat:
    """For a template that writes no calls. Its prompt may still tell the model how to."""
    if FLAT[0] not in prompt:
        return turns
    if "<tool_call>" in prompt:
        return replace(
            turns, tools=TOOL_FORMATS["qwen_xml" if "<function=" in prompt else "hermes"]
        )
    return replace(turns, tools=UNMARKED, framing=(*turns.framing, *tool_tags(added_tokens)))


def _known_formats(written: str) -> list[ToolFormat]:
    """These can also be enforced. Mistral's two read alike, and differ in what they write."""
    forms = dict(TOOL_FORMATS)
    del forms["mistral" if "[ARGS]" in written else "mistral_args"]
    return list(forms.values())


def _reasoning(render: Render, before_an_answer: str, ending: str) -> TurnFormat | None:
    turn = samples.write_turn(render, THOUGHT, ANSWER)
    before, _, rest = (turn.said if turn else "").partition(THOUGHT)
    if turn is None or ANSWER not in rest:
        return None
    opening = before.strip() or "".join(TAG.findall(turn.prompt)[-1:])
    closing = rest.partition(ANSWER)[0].strip()
    header = ""
    # A turn without reasoning begins with an empty thought, or with a header for its answer.
    if before_an_answer and opening not in before_an_answer and closing != before_an_answer:
        closing = closing.removesuffix(before_an_answer).strip()
        header = before_an_answer
    if not (TAG.search(opening) and TAG.search(closing)):
        return None
    turns = TurnFormat(
        _region(opening, closing), None, framing=(header,) if header else (), header=header
    )
    read = _read(turns, turn.prompt, _without_ending(turn.said, ending))
    return turns if (read.reasoning, read.text) == (THOUGHT, ANSWER) else None


def _calls_alone(
    render: Render, turns: TurnFormat, ending: str, calls: Sequence[Sample]
) -> str | None:
    turn = samples.write_turn(render, calls=calls)
    if turn is None:
        return None
    said = _without_ending(turn.said, ending)
    if len(calls) > 1 and ending.strip() and ending.strip() in said:
        return None  # each call got a turn of its own
    tags = turns.reasoning_tags()
    return said.rpartition(tags[1])[2].lstrip() if tags and tags[1] in said else said


def _without_ending(said: str, ending: str) -> str:
    """`ending` is what follows a plain answer."""
    said = said.rstrip()
    if said.endswith(ending.strip()):
        return said.removesuffix(ending.strip())
    # After calls, a turn may end in a token of its own.
    tags = list(TAG.finditer(said))
    return said[: tags[-1].start()] if tags and tags[-1].end() == len(said) else said


def _reads_calls(turns: TurnFormat, written: str | None, calls: Sequence[Sample]) -> bool:
    if written is None or not all(name in written for name, _ in calls):
        return len(calls) > 1  # some templates write only one call in a turn
    read = _read(turns, "", written)
    found = [[call.name, json.loads(call.arguments)] for call in read.tool_calls]
    is_same = json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)
    return is_same and not read.text.strip()


def _read(turns: TurnFormat, prompt: str, said: str) -> Update:
    parser = ChatTurnParser(turns, samples.TOOLS, prompt)
    return parser.parse(Update("", Token(0, ""), said, finish="eos_token"))


def _usual_region(text: str) -> dict[str, str] | None:
    """For a template that leaves the reasoning out of past turns."""
    tags = _usual_tags(text)
    return _region(*tags) if tags else None


def _usual_tags(text: str) -> tuple[str, str] | None:
    return next((pair for pair in _USUAL_TAGS if any(tag in text for tag in pair)), None)


def _region(opening: str, closing: str) -> dict[str, str]:
    return {"open": opening, "close": closing}
