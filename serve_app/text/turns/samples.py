"""Have a chat template write turns whose parts are known, to see where those parts land."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from serve_app.errors import RequestError
from serve_app.messages import Chat, Tools

Render = Callable[[Chat], str]
Sample = tuple[str, dict[str, Any]]
"""A call's name and arguments."""

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
QUESTION = "A question to ask."
THOUGHT = "A thought to have."
ANSWER = "An answer to give."
CALL_ID = "callidxy"
# In the order of the alphabet, since some templates sort the keys.
FLAT = ("first_tool", {"a_text": "some words", "b_number": 97531, "c_number": 86420})
EMPTY: Sample = ("second_tool", {})
HARD = (
    "third_tool",
    {
        "a_digits": "007",
        "b_lines": 'Grüße,\n  "you"',
        "c_flag": False,
        "d_nest": {"k": ["x y", 1.5]},
    },
)
_TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object"}
_SWITCHES: list[Mapping[str, Any]] = [{"enable_thinking": True, "thinking": True}, {}]


def _definition(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    properties = {k: {"type": _TYPES[type(v)], "description": k} for k, v in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = Tools([_definition(*each) for each in (FLAT, EMPTY, HARD)])


@dataclass(frozen=True)
class Turn:
    prompt: str
    """Its end, from the question on, as far as the finished turn has it too."""
    said: str
    """What follows the prompt, up to the end of the turn."""


def write_turn(
    render: Render, thought: str = "", answer: str = "", calls: Sequence[Sample] = ()
) -> Turn | None:
    """None if the template refuses such a turn."""
    message: dict[str, Any] = {"role": "assistant", "content": answer}
    if thought:
        message |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        call = {"id": f"{CALL_ID}{index}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(call)
    asked = [{"role": "user", "content": QUESTION}]
    tools = TOOLS if calls else None
    for switches in _SWITCHES:
        try:
            prompt = render(Chat(asked, template_arguments=switches, tools=tools))
            whole = render(Chat([*asked, message], False, template_arguments=switches, tools=tools))
        except RequestError:
            continue
        if QUESTION in prompt and QUESTION in whole:
            prompt = prompt.rpartition(QUESTION)[2]
            whole = whole.rpartition(QUESTION)[2]
            whole = _without_a_new_prompt(whole, prompt)
            length = _header_length(prompt, whole)
            return Turn(whole[:length], whole[length:])
    return None


def _without_a_new_prompt(whole: str, prompt: str) -> str:
    """Some templates open the next turn unasked. A prompt's first tag ends the turn before it."""
    end_of_turn = TAG.match(prompt.lstrip())
    if end_of_turn and whole != prompt and whole.endswith(prompt):
        return whole.removesuffix(prompt) + end_of_turn[0]
    return whole


def _header_length(prompt: str, whole: str) -> int:
    """A prompt may end in tags that a finished turn lacks, and no tag may be cut in two."""
    shared = len(commonprefix([prompt, whole]))  # noqa: RUF071 (text, not paths)
    cut = (tag.start() for tag in TAG.finditer(whole) if tag.start() < shared < tag.end())
    return next(cut, shared)


def prompt_with_tools(render: Render) -> str:
    """Empty if the template refuses tools."""
    try:
        return render(Chat([{"role": "user", "content": QUESTION}], tools=TOOLS))
    except RequestError:
        return ""
