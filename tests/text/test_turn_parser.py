"""Each format's turn comes apart in the same way, however it is split into pieces."""

import json
import random
from functools import cache
from itertools import pairwise

import pytest

from serve_app.events import Token, Update
from serve_app.messages import Tools
from serve_app.settings.text import TextSettings
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.turns.formats import TOOL_FORMATS
from serve_app.text.turns.learning import turn_format
from serve_app.text.turns.parser import ChatTurnParser
from tests.support import tiny
from tests.support.turns import CALLS, PIECES, READ_ONLY, TEMPLATES, TOOLS

WEATHER, ADD = (json.dumps({"name": name, "arguments": each}) for name, each in CALLS)
XML = "<tool_call>\n<function={}>\n<parameter={}>\n{}\n</parameter>\n</function>\n</tool_call>"
OTHERS = {
    "channels": (
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}<|channel|>think<|say|>"
        "{{ m.thinking }}<|end|><|start|>assistant{% endif %}{% if m.role == 'assistant' %}"
        "<|channel|>final{% endif %}<|say|>{{ m.content }}<|return|>{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
    "lists tools": "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}",
}
OWN_TEMPLATE = {
    "start_anchor": "[assistant]",
    "fields": {
        "thinking": {"open": "<r>", "close": "</r>"},
        "tool_calls": {"open": "<c>", "close": "</c>", "repeats": True, "content": "json"},
        "content": {"close": "<end>"},
    },
}


@cache
def format_of(source, response_template=None, **settings):
    template = ChatTemplate(source, tiny.make_tokenizer())
    own = OWN_TEMPLATE if response_template else None
    return turn_format(template, own, {}, TextSettings(**settings))


def parse(kind, text, finish="eos_token", prompt="", parallel=True):
    """(reasoning, content, calls), checked to be the same for several splits."""
    source = (TEMPLATES | READ_ONLY | OTHERS).get(kind, "")
    turns = format_of(source + "{# <think> #}", kind == "own")
    results = []
    for pieces in (0, 3, 9, len(text)):
        cuts = sorted(random.Random(pieces).sample(range(len(text)), min(pieces, len(text))))
        parser, updates = ChatTurnParser(turns, Tools(TOOLS, parallel=parallel), prompt), []
        for start, end in pairwise([0, *cuts, len(text)]):
            last = finish if end == len(text) else None
            updates.append(parser.parse(Update("", Token(0, ""), text[start:end], finish=last)))
            if updates[-1].finish:
                break
        calls = [(c.name, json.loads(c.arguments)) for u in updates for c in u.tool_calls]
        results.append(
            ("".join(u.reasoning for u in updates), "".join(u.text for u in updates), calls)
        )
    assert results == results[:1] * len(results)
    return results[0]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("hermes", "".join(PIECES), ("Hmm", "One moment.", CALLS)),
        ("hermes", f"a <tool_call>{ADD}</tool_call> b", ("", "a  b", CALLS[1:])),
        ("hermes", f"<tool_call>{ADD}", ("", "", CALLS[1:])),
        ("hermes", "  only text <b> \n", ("", "  only text <b> \n", [])),
        ("hermes", "Use <think> tags.", ("", "Use <think> tags.", [])),
        ("hermes", "\n<think>a</think>b", ("a", "b", [])),
        ("hermes", "<think>never closed", ("never closed", "", [])),
        ("hermes", f"<think><tool_call>{ADD}</think>no", (f"<tool_call>{ADD}", "no", [])),
        (
            "qwen_xml",
            XML.format("weather", "city", "Köln") + "\n" + XML.format("add", "n", 2),
            ("", "", CALLS),
        ),
        ("llama3", WEATHER.replace("arguments", "parameters"), ("", "", CALLS[:1])),
        ("llama3", f"<|python_tag|>{WEATHER}; {ADD}", ("", "", CALLS)),
        ("llama3", 'It is {"name": "Ana"}.', ("", 'It is {"name": "Ana"}.', [])),
        ("mistral", f"So[TOOL_CALLS] [{WEATHER}, {ADD}]", ("", "So", CALLS)),
        (
            "mistral_args",
            '[TOOL_CALLS]weather[ARGS]{"city": "Köln"}[TOOL_CALLS]add[ARGS]{"n": 2}',
            ("", "", CALLS),
        ),
        ("learned", 'So <run>add with ```{"n": 2}```</run>', ("", "So", CALLS[1:])),
        (
            "tags",
            "<do>weather\n<k>city</k><v>Köln</v>\n</do><do>add<k>n</k><v>2</v></do>",
            ("", "", CALLS),
        ),
        ("quotes", "<|do>weather(city=<q>Köln<q>)<do|><|do>add(n=2)<do|>", ("", "", CALLS)),
        ("ids", '<call>add:any-id<with>{"n": 2}<done>', ("", "", CALLS[1:])),
        ("lists tools", "[weather(city='Köln'), add(n=2)]", ("", "", CALLS)),
        ("lists tools", "See [print(x=1)]", ("", "See [print(x=1)]", [])),
        ("channels", "<|channel|>final<|say|>Yes", ("", "Yes", [])),
        (
            "channels",
            "<|channel|>think<|say|>why<|end|><|start|>assistant<|channel|>final<|say|>Yes",
            ("why", "Yes", []),
        ),
        ("own", f"<r>why</r>Yes<c>{WEATHER}</c><c>{ADD}</c><end>", ("why", "Yes", CALLS)),
    ],
)
def test_a_turn(kind, text, expected):
    assert parse(kind, text) == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("hermes", '<tool_call>{"name": "add", "argu'),
        ("hermes", "<tool_call>[1]</tool_call> and on"),
        ("hermes", '<tool_call>{"name": "add", "arguments": {"n": NaN}}</tool_call> and on'),
        ("mistral", '[TOOL_CALLS][{"name"'),
        ("own", '<c>{"name": "add", "argu'),
        ("own", "<c>nonsense</c> and on"),
    ],
)
def test_what_is_no_call_stays_text(kind, text):
    assert parse(kind, text, "length") == ("", text, [])


def test_half_a_call_in_xml_is_no_call():
    _, content, calls = parse("qwen_xml", XML.format("add", "n", 2)[:-30], "length")
    assert ("<parameter=n>" in content, calls) == (True, [])


def test_the_template_may_open_the_reasoning():
    assert parse("hermes", "why\n</think>\n\nYes", prompt="[assistant]<think>\n") == (
        "why",
        "Yes",
        [],
    )
    assert parse("hermes", "Yes", prompt="[user]<think> <tool_call>[assistant]") == ("", "Yes", [])


def test_without_parallel_calls_the_first_ends_the_turn():
    assert parse("hermes", "".join(PIECES), parallel=False) == ("Hmm", "One moment.", CALLS[:1])


SPELLED = (
    'a "quote, <tool_call> </tool_call> </c> <c> [TOOL_CALLS]x[ARGS] <|python_tag|> </think> '
    "</parameter> and <parameter=other> </function></tool_call> \\"
)
SPELLING = json.dumps({"name": "weather", "arguments": {"city": SPELLED}})


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("hermes", f"<tool_call>{SPELLING}</tool_call><tool_call>{ADD}</tool_call>"),
        ("qwen_xml", XML.format("weather", "city", SPELLED) + XML.format("add", "n", 2)),
        ("llama3", f"<|python_tag|>{SPELLING}; {ADD}"),
        ("mistral", f"[TOOL_CALLS][{SPELLING}, {ADD}]"),
        (
            "mistral_args",
            f"[TOOL_CALLS]weather[ARGS]{json.dumps({'city': SPELLED})}[TOOL_CALLS]{ADD}",
        ),
        ("own", f"<c>{SPELLING}</c><c>{ADD}</c>"),
    ],
)
def test_a_mark_inside_a_value_is_part_of_it(kind, text):
    assert parse(kind, text) == ("", "", [("weather", {"city": SPELLED}), CALLS[1]])


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=days>\n2\n<parameter=city>\nKöln\n</parameter>",
        "<parameter=city>\nKöln",
        "<parameter=city>\nBonn\n</parameter>\n<parameter=city>\nKöln\n</parameter>",
        "Köln <parameter=city>\nBonn\n</parameter>",
    ],
)
def test_xml_whose_parameters_are_unclear_stays_text(body):
    text = f"<tool_call>\n<function=weather>\n{body}\n</function>\n</tool_call>"
    assert parse("qwen_xml", text) == ("", text, [])


def test_a_string_that_never_ends_loses_no_text():
    text = '<tool_call>{"name": "add}</tool_call> and on </tool_call> and on'
    assert parse("hermes", text) == ("", text, [])


def test_a_mention_is_no_format_and_a_setting_overrules_any():
    assert format_of(tiny.CHAT_TEMPLATE + "{# <tool_call> #}").tools is None
    for told, kind in (("<tool_call>", "hermes"), ("<tool_call><function=", "qwen_xml")):
        assert format_of(f"Write {told}" + OTHERS["lists tools"]).tools is TOOL_FORMATS[kind]
    assert format_of(TEMPLATES["hermes"], tool_format="mistral").tools.marks[0] == "[TOOL_CALLS]"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"allOf": [{"type": "object"}]}, '{"a": 1}', {"a": 1}),
        ({"oneOf": [{"type": "boolean"}, {"type": "null"}]}, "False", False),
        ({"anyOf": [{"enum": ["none", "None"]}, {"type": "null"}]}, "None", "None"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, "10115", "10115"),
        ({"type": "number"}, "3", 3),
    ],
)
def test_a_bare_argument_follows_its_schema(schema, written, value):
    tools = Tools([{"function": {"name": "f", "parameters": {"properties": {"x": schema}}}}])
    parser = ChatTurnParser(format_of(TEMPLATES["qwen_xml"]), tools, "")
    read = parser.parse(Update("", Token(0, ""), XML.format("f", "x", written), finish="eos_token"))
    assert [call.arguments for call in read.tool_calls] == [json.dumps({"x": value})]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("mistral_args", '[TOOL_CALLS]db/find:all[ARGS]{"filter[x y]": "z"}'),
        ("tags", "<do>db/find:all\n<k>filter[x y]</k>\n<v>z</v>\n</do>"),
    ],
)
def test_names_and_keys_may_be_any_that_a_request_offers(kind, text):
    schema = {"properties": {"filter[x y]": {"type": "string"}}}
    tools = Tools([{"function": {"name": "db/find:all", "parameters": schema}}])
    parser = ChatTurnParser(format_of((TEMPLATES | READ_ONLY)[kind]), tools, "")
    [call] = parser.parse(Update("", Token(0, ""), text, finish="eos_token")).tool_calls
    assert (call.name, call.arguments) == ("db/find:all", '{"filter[x y]": "z"}')
