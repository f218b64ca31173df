"""The chat templates and response templates that TRL ships, which trainers save with a model."""

import json

import pytest
from trl import chat_template_utils as shipped

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from serve_app.events import Token, Update
from serve_app.settings.text import TextSettings
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.turns import samples
from serve_app.text.turns.learning import turn_format
from serve_app.text.turns.parser import ChatTurnParser
from tests.support import tiny
from tests.support.hosting import chat
from tests.support.turns import TOOLS

# A chat template, its response template, and the tag that ends a turn.
FAMILIES = [
    ("qwen3", "qwen3", "<|im_end|>"),
    ("qwen3_5_think", "qwen3_5", "<|im_end|>"),
    ("nemotron_3_nano", "nemotron_3", "<|im_end|>"),
    ("glm4moe", "glm4moe", "<|user|>"),
    ("gptoss", "gptoss", "<|return|>"),
]
HELLO = [{"role": "user", "content": "hi"}]
BOOLEAN = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]


def read(turns, turn, ending):
    said = turn.said.strip().removesuffix(ending).removesuffix("<|call|>")
    parser = ChatTurnParser(turns, samples.TOOLS, turn.prompt)
    updates = [parser.parse(Update("", Token(0, ""), letter)) for letter in said]
    updates.append(parser.parse(Update("", Token(0, ""), "", finish="eos_token")))
    calls = [(c.name, json.loads(c.arguments)) for each in updates for c in each.tool_calls]
    return "".join(u.reasoning for u in updates), "".join(u.text for u in updates).strip(), calls


@pytest.mark.parametrize("is_saved", [False, True], ids=["learned", "saved"])
@pytest.mark.parametrize(("name", "response", "ending"), FAMILIES)
def test_a_turn_is_read_back(name, response, ending, is_saved):
    template = ChatTemplate(getattr(shipped, f"{name}_chat_template"), tiny.make_tokenizer())
    saved = getattr(shipped, f"{response}_template") if is_saved else None
    turns = turn_format(template, saved, {}, TextSettings())
    answer = samples.write_turn(template.render, samples.THOUGHT, samples.ANSWER)
    assert read(turns, answer, ending) == (samples.THOUGHT, samples.ANSWER, [])
    call = samples.write_turn(template.render, samples.THOUGHT, calls=[samples.FLAT])
    assert read(turns, call, ending) == (samples.THOUGHT, "", [samples.FLAT])


@pytest.mark.parametrize("saved", [None, shipped.gptoss_template], ids=["learned", "saved"])
def test_a_formatted_answer_gets_its_header(tmp_path, saved):
    pieces = ["<|channel|>", "final", "<|message|>", "true"]
    source = shipped.gptoss_chat_template
    tiny.save_parrot(tmp_path, pieces, source, HARMONY, response_template=saved)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with EndpointHandler(tmp_path) as handler:
        for asked in ({"response_format": BOOLEAN}, {"tools": strict}):
            [choice] = chat(handler, {"messages": HELLO, "max_tokens": 9, **asked})["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == ("true", "stop")


@pytest.mark.parametrize(
    ("name", "response", "ending"),
    [*FAMILIES, ("llama3_1", "llama3", "<|eot_id|>"), ("lfm2_2_5", "lfm2_2_5", "<|im_end|>")],
)
def test_a_response_template_loses_no_text_and_invents_no_call(name, response, ending):
    template = ChatTemplate(getattr(shipped, f"{name}_chat_template"), tiny.make_tokenizer())
    turns = turn_format(template, getattr(shipped, f"{response}_template"), {}, TextSettings())
    call = ("first_tool", {"a_text": "    print('St. John's')"})
    assert read(turns, samples.write_turn(template.render, calls=[call]), ending)[2] == [call]
    prose = "Try len(x), min(x), max(x) and sum(x)."
    turn = samples.write_turn(template.render, samples.THOUGHT, prose)
    assert read(turns, turn, ending)[1:] == (prose, [])


def test_a_format_that_would_bar_all_calls_is_refused(tmp_path):
    tiny.save_parrot(tmp_path, ["true"], shipped.glm4moe_chat_template)
    with (
        EndpointHandler(tmp_path) as handler,
        pytest.raises(RequestError, match="one or the other"),
    ):
        chat(handler, {"messages": HELLO, "tools": TOOLS, "response_format": BOOLEAN})
