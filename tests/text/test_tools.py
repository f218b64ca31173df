"""Tools, reasoning and special tokens, from a payload to its reply."""

import json
import re

import pytest

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from serve_app.protocols.openai import ChatExchange
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import chat
from tests.support.turns import CALLS, PIECES, TEMPLATES, TOOLS

SETTINGS = parse_settings({"model": "any"})
HELLO = [{"role": "user", "content": "hi"}]
MARKS = "<tool_call> </tool_call> [TOOL_CALLS] [ARGS] <|python_tag|>".split()
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "boolean"}}}


def ask(handler, **payload):
    [choice] = chat(handler, {"messages": HELLO, **payload})["choices"]
    return choice["message"], choice["finish_reason"]


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", ())]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.fixture(scope="module", params=["continuous", "padded"])
def hermes(request, tmp_path_factory):
    folder = tiny.save_parrot(
        tmp_path_factory.mktemp("hermes"), PIECES, TEMPLATES["hermes"], ["<think>", "<tool_call>"]
    )
    with EndpointHandler(folder, engine=request.param) as handler:
        yield handler


def test_auto_none_and_no_parallel_calls(hermes):
    message, finish = ask(hermes, tools=TOOLS)
    assert (message["reasoning"], message["content"]) == ("Hmm", "One moment.")
    assert (calls_of(message), finish) == (CALLS, "tool_calls")
    message, finish = ask(hermes, tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(message), finish) == (CALLS[:1], "tool_calls")
    message, finish = ask(hermes, tools=TOOLS, tool_choice="none")
    assert (calls_of(message), finish) == ([], "stop")


@pytest.mark.parametrize("count", range(1, len(PIECES) + 1))
def test_a_turn_that_is_cut_anywhere_ends_with_length(hermes, count):
    message, finish = ask(hermes, tools=TOOLS, max_tokens=count)
    assert finish == "length"
    assert calls_of(message) == CALLS[: (count >= 6) + (count >= 9)]


def test_eos_as_the_last_allowed_token_is_no_cut(hermes):
    assert ask(hermes, tools=TOOLS, max_tokens=len(PIECES) + 1)[1] == "tool_calls"


def test_with_a_format_the_model_may_think_first(hermes):
    message, _ = ask(hermes, response_format=BOOLEAN)
    assert (message["reasoning"], message["content"] in ("true", "false")) == ("Hmm", True)
    message, _ = ask(hermes, response_format={"type": "regex", "value": "a/b"})
    assert (message["reasoning"], message["content"]) == ("Hmm", "a/b")


def test_template_arguments_can_switch_thinking_off_or_on(tmp_path):
    opening = "{{ '<think>' if think else '<think></think>' }}"
    folder = tiny.save_parrot(tmp_path, ["Hmm", "</think>"], TEMPLATES["hermes"] + opening + "\n\n")
    with EndpointHandler(folder) as handler:
        for think in (True, False):
            message, _ = ask(
                handler, response_format=BOOLEAN, chat_template_kwargs={"think": think}
            )
            assert message.get("reasoning") == ("Hmm" if think else None)
            assert message["content"] in ("true", "false")


@pytest.mark.parametrize("marks", [MARKS, []], ids=["tokens", "text"])
@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_grammar_makes_any_model_call(tmp_path, kind, marks):
    """This model would rather say `no`."""
    with EndpointHandler(tiny.save_parrot(tmp_path, ["no"], TEMPLATES[kind], marks)) as handler:
        for name, arguments in CALLS:
            choice = {"type": "function", "function": {"name": name}}
            message, finish = ask(handler, tools=TOOLS[:2], tool_choice=choice, max_tokens=99)
            assert (calls_of(message), finish) == ([(name, arguments)], "tool_calls")
            assert message["content"] is None
        message, _ = ask(handler, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        assert calls_of(message) in (CALLS[:1], CALLS[1:])
        assert ask(handler, tools=TOOLS)[0]["content"] == "no"


def test_earlier_calls_results_and_reasoning_reach_the_template(tmp_path):
    call = {"id": "call_from_elsewhere", "function": {"name": "add", "arguments": '{"n": 2}'}}
    earlier = {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": [call]}
    messages = [*HELLO, earlier, {"role": "tool", "tool_call_id": call["id"], "content": "4"}]
    with EndpointHandler(tiny.save_parrot(tmp_path, ["ok"], TEMPLATES["mistral"])) as handler:
        [reply] = handler({"inputs": messages, "return_full_text": True})
    shown = re.search(r"why\|\[TOOL_CALLS\](.*)\[tool\]4(\w{9})\[", reply["generated_text"])
    assert json.loads(shown[1])["function"]["arguments"] == {"n": 2}
    assert json.loads(shown[1])["id"] == shown[2]


def test_an_unknown_format_is_refused_until_a_setting_names_it(tmp_path):
    folder = tiny.save_parrot(tmp_path, PIECES)
    with EndpointHandler(folder) as handler, pytest.raises(RequestError, match="`tool_format`"):
        ask(handler, tools=TOOLS)
    with EndpointHandler(folder, tool_format="hermes") as handler:
        with pytest.raises(RequestError, match="does not show add, weather to the model"):
            ask(handler, messages=[{"role": "user", "content": "add the weather"}], tools=TOOLS)
        described = [{"role": "system", "content": "You can call weather and add."}, *HELLO]
        assert calls_of(ask(handler, messages=described, tools=TOOLS)[0]) == CALLS


def test_a_stop_acts_on_the_answer_and_not_on_reasoning_or_calls(hermes):
    message, _ = ask(hermes, tools=TOOLS, stop=["Hmm", "Köln"])
    assert message["reasoning"] == "Hmm"
    assert calls_of(message) == CALLS
    message, finish = ask(hermes, tools=TOOLS, stop=["Hmm", " moment"])
    assert (message["content"], finish) == ("One", "stop")
    message, _ = ask(hermes, stop="</think>")
    assert (message["reasoning"], message["content"]) == ("Hmm", "")


def test_each_adapter_has_its_own_format(tmp_path):
    pieces = ["<c>", json.dumps({"name": "add", "arguments": {"n": 2}}), "</c>"]
    base = tiny.save_parrot(tmp_path / "base", pieces, TEMPLATES["hermes"])
    calls = {"open": "<c>", "close": "</c>", "content": "json", "repeats": True}
    own = {"start_anchor": "[assistant]", "fields": {"tool_calls": calls, "content": {}}}
    tiny.save_parrot(tmp_path / "other", pieces, response_template=own)
    adapter = tiny.save_adapter(tmp_path / "mine", base, strength=0.001)
    for file in (tmp_path / "other").glob("*token*"):
        file.rename(adapter / file.name)
    with EndpointHandler(adapter) as handler:
        assert calls_of(ask(handler, tools=TOOLS)[0]) == CALLS[1:]
        assert (
            calls_of(
                ask(handler, tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)[0]
            )
            == CALLS[:1]
        )
        assert ask(handler, tools=TOOLS, model="base")[0]["content"] == "".join(pieces)


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_a_chat_with_no_length_fills_the_context(base, references, engine):
    prompts = [[{"role": "user", "content": text}] for text in ("a", "b c d e f g")]
    with EndpointHandler(base, max_total_tokens=200, engine=engine) as handler:
        exchanges = [
            ChatExchange({"messages": p, "ignore_eos": True, "temperature": 0}, SETTINGS)
            for p in prompts
        ]
        results = handler.host.complete([each.requests[0] for each in exchanges])
    for messages, result in zip(prompts, results, strict=True):
        ids = references["base"].tokenizer.encode(f"[user] {messages[0]['content']}\n[assistant] ")
        expected = references["base"].tokens(ids, 200 - len(ids), eos_token_id=None)
        assert [update.token.id for update in result.updates] == expected
    with EndpointHandler(base, generation={"max_new_tokens": 128}) as handler:
        assert (
            chat(handler, {"messages": HELLO, "ignore_eos": True})["usage"]["completion_tokens"]
            == 128
        )


@pytest.fixture(scope="module")
def labeller(tmp_path_factory):
    pieces = ["<label_1>", " because", "<sep>", "<plain>"]
    folder = tiny.save_parrot(tmp_path_factory.mktemp("labels"), pieces, special=pieces[::2])
    with EndpointHandler(folder) as handler:
        yield handler


def text(handler, **parameters):
    return handler({"inputs": "hi", "parameters": parameters})[0]["generated_text"]


def test_an_adapters_own_special_tokens_are_kept_unless_a_request_says_otherwise(labeller):
    whole = "<label_1> because<sep><plain>"
    assert text(labeller) == whole
    assert ask(labeller)[0]["content"] == whole
    assert text(labeller, skip_special_tokens=True) == " because<plain>"


def test_control_tokens_are_hidden_unless_a_request_says_otherwise(tmp_path):
    pieces = ["a word", "<|turn|>"]
    template = tiny.CHAT_TEMPLATE + "<|turn|>"
    with EndpointHandler(tiny.save_parrot(tmp_path, pieces, template, pieces[1:])) as handler:
        assert text(handler) == "a word"
        assert text(handler, skip_special_tokens=False) == "a word<|turn|>"


def test_a_stop_that_is_a_special_token_fires(labeller):
    assert text(labeller, stop="<sep>", skip_special_tokens=True) == " because<sep>"
    message, finish = ask(labeller, stop="<sep>")
    assert (message["content"], finish) == ("<label_1> because", "stop")


@pytest.mark.parametrize("pattern", ["<label_[12]>", "x<label_1>y<plain>", "a</s>b"])
def test_a_grammar_may_spell_added_tokens(labeller, pattern):
    assert re.fullmatch(pattern, text(labeller, grammar={"type": "regex", "value": pattern}))


def test_a_template_for_single_calls_gets_each_call_with_its_result(tmp_path):
    guard = "{% if messages | selectattr('tool_calls') | map(attribute='tool_calls')"
    guard += " | map('length') | max > 1 %}"
    guard += "{{ raise_exception('only single tool-calls') }}{% endif %}"
    calls = [{"id": key, "function": {"name": "f", "arguments": {"k": key}}} for key in "ab"]
    results = [{"role": "tool", "tool_call_id": key, "content": "="} for key in "ba"]
    messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *results]
    with EndpointHandler(
        tiny.save_parrot(tmp_path, ["ok"], guard + TEMPLATES["llama3"])
    ) as handler:
        [reply] = handler({"inputs": messages, "return_full_text": True})
    assert re.findall(r'"k": "(.)"|=(.)', reply["generated_text"]) == [
        ("a", ""),
        ("", "a"),
        ("b", ""),
        ("", "b"),
    ]


def test_the_keys_of_tools_and_arguments_stay_text(hermes):
    call = {"function": {"name": "f", "arguments": '{"</s>": 1}'}}
    tool = {"function": {"name": "f", "parameters": {"properties": {"</s>": {}}}}}
    payload = {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO],
        "tools": [tool],
    }
    tokens = hermes.host.tokenizers.tokenize(ChatExchange(payload, SETTINGS).requests[0]).tokens
    assert "".join(token.text for token in tokens).count("</s>") == 2
    assert 2 not in [token.id for token in tokens]


def test_tools_cannot_multiply_into_a_huge_grammar(tmp_path):
    properties = {
        f"p{index}": {"type": "array", "items": {"$ref": "#/$defs/n"}} for index in range(900)
    }
    schema = {"properties": properties, "$defs": {"n": {"description": "x" * 100_000}}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    folder = tiny.save_parrot(
        tmp_path, ["no"], TEMPLATES["qwen_xml"].replace("t | tojson", "t.function.name")
    )
    with (
        EndpointHandler(folder) as handler,
        pytest.raises(RequestError, match="grammar would have"),
    ):
        ask(handler, tools=tools, tool_choice="required")
