"""Find a model's turn format: from the settings, its `response_template`, or its chat template.

A learned format is trusted only if it reads the template's own turns back, in all their forms.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from serve_app.events import Token, Update
from serve_app.settings.text import TextSettings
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
from serve_app.text.turns.samples import (
    ANSWER,
    EMPTY,
    FLAT,
    HARD,
    TAG,
    THOUGHT,
    Render,
    Sample,
    Turn,
)

_USUAL_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_TURNS_WITH_CALLS: list[tuple[str, list[Sample]]] = [
    ("", [HARD]),
    ("", [EMPTY]),
    ("", [FLAT, HARD]),
    (ANSWER, [FLAT]),
]
"""Each has a text and calls, and is tried with and without a thought."""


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
    if not (template and turns.tools):
        return False
    turn = samples.write_turn(template.render, calls=[FLAT])
    return turn is not None and FLAT[0] in turn.said and opens_in(turn.said, saved)


def _learn(template: ChatTemplate, added_tokens: Mapping[str, int]) -> TurnFormat:
    render = template.render
    plain = samples.write_turn(render, answer=ANSWER)
    before_an_answer = plain.said.partition(ANSWER)[0] if plain else ""
    answered = plain or samples.write_turn(render, THOUGHT, ANSWER)  # some insist on a thought
    ending = answered.said.partition(ANSWER)[2] if answered else ""
    turns = _reasoning(render, before_an_answer.strip(), ending) or _without_thoughts(
        template, before_an_answer
    )
    write = partial(_calls_alone, render, turns, ending)
    one_call = write([FLAT]) or ""
    if FLAT[0] not in one_call:
        return _as_instructed(turns, samples.prompt_with_tools(render), added_tokens)
    candidates = _known_formats(one_call)
    with suppress(ValueError):
        candidates.append(learn_calls(write))
    for form in candidates:
        found = replace(turns, tools=form)
        if _reads_every_turn(found, render, ending):
            return found
    return turns


def _without_thoughts(template: ChatTemplate, before_an_answer: str) -> TurnFormat:
    """For a template that writes none. Its answers may still open with a recipient's name."""
    usual = _usual_region(template.default + template.for_tools)
    is_a_word = before_an_answer.strip().isalnum()
    return TurnFormat(usual, None, header=before_an_answer if is_a_word else "")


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
    if turn is None or THOUGHT not in turn.said:
        return _reasoning_beside_calls(render)
    before, _, rest = turn.said.partition(THOUGHT)
    if ANSWER not in rest:
        return None
    opening = _opening(turn.prompt, before)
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


def _reasoning_beside_calls(render: Render) -> TurnFormat | None:
    """Some templates keep a thought only in a turn that calls a tool."""
    turn = samples.write_turn(render, THOUGHT, calls=[FLAT])
    if turn is None or THOUGHT not in turn.said:
        return None
    before, _, rest = turn.said.partition(THOUGHT)
    opening = _opening(turn.prompt, before)
    closing = TAG.match(rest.lstrip())
    if not (TAG.search(opening) and closing):
        return None
    turns = TurnFormat(_region(opening, closing[0]), None)
    return turns if _read(turns, turn.prompt, turn.said).reasoning == THOUGHT else None


def _opening(prompt: str, before_the_thought: str) -> str:
    """The prompt may have opened the thought already."""
    return before_the_thought.strip() or "".join(TAG.findall(prompt)[-1:])


def _calls_alone(
    render: Render, turns: TurnFormat, ending: str, calls: Sequence[Sample]
) -> str | None:
    turn = samples.write_turn(render, calls=calls) or samples.write_turn(render, THOUGHT, "", calls)
    said = _as_one_turn(turn, ending)
    tags = turns.reasoning_tags()
    if said is None or tags is None:
        return said
    before, closing, after = said.partition(tags[1])
    return after.lstrip() if closing and calls[0][0] not in before else said


def _as_one_turn(turn: Turn | None, ending: str) -> str | None:
    """What the model would say. None if the template refuses that, or makes several turns of it."""
    if turn is None:
        return None
    said = _without_ending(turn.said, ending)
    first_part = said.find(FLAT[0]) if ANSWER not in said else said.find(ANSWER)
    is_ended_early = first_part >= 0 and ending.strip() and ending.strip() in said[first_part:]
    return None if is_ended_early else said


def _without_ending(said: str, ending: str) -> str:
    """`ending` is what follows a plain answer."""
    said = said.rstrip()
    if said.endswith(ending.strip()):
        return said.removesuffix(ending.strip())
    # After calls, a turn may end in a token of its own.
    tags = list(TAG.finditer(said))
    if tags and tags[-1].end() == len(said):
        return said[: tags[-1].start()]
    return said


def _reads_every_turn(turns: TurnFormat, render: Render, ending: str) -> bool:
    has_read_any = False
    for thought, (text, calls) in product(("", THOUGHT), _TURNS_WITH_CALLS):
        turn = samples.write_turn(render, thought, text, calls)
        said = _as_one_turn(turn, ending)
        if turn is None or said is None or not all(name in said for name, _ in calls):
            continue  # a model is not trained on what its template cannot write
        tags = turns.reasoning_tags()
        if tags and not thought and not turn.prompt.rstrip().endswith(tags[0]):
            said = said.lstrip().removeprefix(tags[1])  # a prompt that skips thinking ends in it
        if not _has_its_parts(_read(turns, turn.prompt, said), said, calls):
            return False
        has_read_any = True
    return has_read_any


def _has_its_parts(read: Update, said: str, calls: Sequence[Sample]) -> bool:
    found = [[call.name, json.loads(call.arguments)] for call in read.tool_calls]
    if json.dumps(found, sort_keys=True) != json.dumps(calls, sort_keys=True):
        return False
    thought, text = (part if part in said else "" for part in (THOUGHT, ANSWER))
    readings = [(thought, text)]
    if not thought:  # gpt-oss writes the text before a call exactly as it writes a thought
        readings.append((text, ""))
    return (read.reasoning, read.text.strip()) in readings


def _read(turns: TurnFormat, prompt: str, said: str) -> Update:
    parser = ChatTurnParser(turns, samples.TOOLS, prompt)
    return parser.parse(Update("", Token(0, ""), said, finish="eos_token"))


def _usual_region(text: str) -> dict[str, str] | None:
    """Find the usual tags in a template that leaves the reasoning out of past turns."""
    tags = _usual_tags(text)
    return _region(*tags) if tags else None


def _usual_tags(text: str) -> tuple[str, str] | None:
    return next((pair for pair in _USUAL_TAGS if any(tag in text for tag in pair)), None)


def _region(opening: str, closing: str) -> dict[str, str]:
    return {"open": opening, "close": closing}
