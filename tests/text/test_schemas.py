"""No answer breaks its schema, whether or not a grammar can enforce all of it."""

import json
from enum import Enum
from pathlib import Path

import pydantic
import pytest

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from tests.support import tiny
from tests.support.hosting import chat
from tests.support.turns import READ_ONLY, TEMPLATES

HELLO = [{"role": "user", "content": "hi"}]
ADD = {"name": "add", "parameters": {"properties": {"n": {"const": 2}}, "required": ["n"]}}


class Color(Enum):
    RED = "red"


class Everything(pydantic.BaseModel):
    tags: set[str]
    counts: dict[Color, int]
    file: Path
    content: bytes


def saying(folder, *pieces, template=TEMPLATES["hermes"], special=()):
    return EndpointHandler(tiny.save_parrot(folder, list(pieces), template, special))


def answer(handler, schema):
    asked = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = chat(handler, {"messages": HELLO, "response_format": asked, "max_tokens": 200})
    return reply["choices"][0]["message"]["content"]


def calls(handler, function, **more):
    tools = [{"type": "function", "function": function}]
    reply = chat(handler, {"messages": HELLO, "tools": tools, "max_tokens": 99, **more})
    message = reply["choices"][0]["message"]
    made = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["content"], made


def test_pydantics_ordinary_types(tmp_path):
    text = '{"tags": ["a", "b"], "counts": {"red": 1}, "file": "/a", "content": "b"}'
    with saying(tmp_path, text) as handler:
        assert answer(handler, Everything.model_json_schema()) == text


def test_what_cannot_be_enforced_is_validated(tmp_path):
    lists = {"type": "array", "items": {"type": "string"}}
    with saying(tmp_path, '["a", "a"]') as handler:
        for fitting in (
            {"oneOf": [lists, {"type": "array", "maxItems": 1}]},
            lists | {"items": {"type": "string", "pattern": "^(?!b)"}},
        ):
            assert answer(handler, fitting) == '["a", "a"]'
        for broken in (lists | {"uniqueItems": True}, {"oneOf": [lists, {"type": "array"}]}):
            with pytest.raises(RequestError, match="does not fit its schema"):
                answer(handler, broken)
        doubling = {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}
        with pytest.raises(RequestError, match="over 1000000 parts"):
            answer(handler, {"not": {"$ref": "#/$defs/0"}, "$defs": doubling | {"40": {}}})
        with pytest.raises(RequestError, match="cannot be used"):
            answer(handler, {"not": {"$ref": "file:///schema.json"}})


def test_schemas_that_llguidance_refuses_even_when_lenient(tmp_path):
    branch = {"minProperties": 1, "anyOf": [{"type": "string"}, {"$ref": "#/$defs/tree"}]}
    tree = {"type": "object", "additionalProperties": branch}
    recursive = {"$ref": "#/$defs/tree", "$defs": {"tree": tree}}
    matched = {"patternProperties": {"^(?!z)": {}}, "additionalProperties": False}
    own_dialect = {"$schema": "https://example.com/dialect#", "not": {"type": "string"}}
    with saying(tmp_path / "fits", '{"a": {"b": "c"}}') as handler:
        for schema in (recursive, matched, own_dialect, {"maxProperties": 1.0}):
            assert answer(handler, schema) == '{"a": {"b": "c"}}'
        with pytest.raises(RequestError, match="Unsatisfiable"):
            answer(handler, {"allOf": [{"type": "string"}, {"type": "array", "uniqueItems": True}]})
    with saying(tmp_path / "breaks", '{"z": {"b": 1}}') as handler:
        for schema in (recursive, matched):
            with pytest.raises(RequestError, match="does not fit its schema"):
                answer(handler, schema)


@pytest.mark.parametrize("kind", ["hermes", "qwen_xml"])
def test_a_required_tool_whose_schema_is_combined(tmp_path, kind):
    more = {"properties": {"b": {"const": "x"}}, "required": ["b"]}
    function = {"name": "f", "parameters": {"properties": {"a": {"const": "y"}}, "allOf": [more]}}
    ends_soon = {str(tiny.make_tokenizer().convert_tokens_to_ids("}")): 50}
    with saying(tmp_path, "no", template=TEMPLATES[kind]) as handler:
        choice = {"function": {"name": "f"}}
        _, [made] = calls(handler, function, tool_choice=choice, logit_bias=ends_soon)
    assert made["b"] == "x"


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": {"type": "string"}},
        {"oneOf": [{"properties": {k: {"type": "string"}}, "required": [k]} for k in ("k", "l")]},
    ],
    ids=["any key", "alternatives"],
)
def test_an_enforced_call_in_xml_may_have_keys_outside_properties(tmp_path, parameters):
    pieces = ["<tool_call>", "\n<function=f>\n", "<parameter=k>\n", "v\n</parameter>\n"]
    pieces += ["</function>\n", "</tool_call>"]
    with saying(tmp_path, *pieces, template=TEMPLATES["qwen_xml"]) as handler:
        function = {"name": "f", "parameters": parameters}
        assert calls(handler, function, tool_choice="required") == (None, [{"k": "v"}])


@pytest.mark.parametrize("special", [["<tool_call>"], []], ids=["token", "text"])
def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(tmp_path, special):
    pieces = ["Well.", "<tool_call>", '\n{"name": "add", "arguments": {"n": "x"}}', "</tool_call>"]
    with saying(tmp_path / "calls", *pieces, special=special) as handler:
        assert calls(handler, ADD) == ("Well.", [{"n": "x"}])
        strict = ADD | {"strict": True}
        assert calls(handler, strict, parallel_tool_calls=False) == ("Well.", [{"n": 2}])
    with saying(tmp_path / "talks", "No <b>", special=special) as handler:
        assert calls(handler, strict) == ("No <b>", [])


@pytest.mark.parametrize(
    ("schema", "fitting", "broken"),
    [
        ({"type": "string", "pattern": r"^[\w-\.]+@x$"}, "a-b.c@x", "a,b@x"),
        ({"type": "array", "items": [{"type": "integer"}]}, [1], ["a"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1.5, 0),
        ({"const": 20, "description": None, "examples": {"twenty": 20}}, 20, 3),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, -5, 2**63),
    ],
    ids=["email", "pydantic 1 tuple", "OpenAPI bound", "odd annotations", "int64"],
)
def test_strict_tools_as_people_write_them(tmp_path, schema, fitting, broken):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"n": schema}}}

    def calling_with(value, folder):
        written = f"<q>{value}<q>" if isinstance(value, str) else json.dumps(value)
        return saying(tmp_path / folder, f"<|do>f(n={written})<do|>", template=READ_ONLY["quotes"])

    with calling_with(fitting, "fits") as handler:
        assert calls(handler, function) == (None, [{"n": fitting}])
    with calling_with(broken, "breaks") as handler, pytest.raises(RequestError, match="not fit"):
        calls(handler, function)
    with saying(tmp_path / "answers", json.dumps(fitting)) as handler:
        assert json.loads(answer(handler, schema)) == fitting


def test_a_strict_call_that_no_grammar_enforces_is_validated(tmp_path):
    with saying(tmp_path, "<|do>add(n=3)<do|>", template=READ_ONLY["quotes"]) as handler:
        assert calls(handler, ADD) == (None, [{"n": 3}])
        with pytest.raises(RequestError, match="The call of add does not fit"):
            calls(handler, ADD | {"strict": True})


def test_allowed_tools(tmp_path):
    tools = [{"type": "function", "function": ADD | {"name": name}} for name in ("add", "other")]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "other"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    with saying(tmp_path, "no") as handler:
        asked = {"messages": HELLO, "tools": tools, "parallel_tool_calls": False}
        [only] = chat(handler, asked | {"tool_choice": choice})["choices"]
        assert only["message"]["tool_calls"][0]["function"]["name"] == "other"
        with pytest.raises(RequestError, match="'custom' tools are not supported"):
            chat(handler, {"messages": HELLO, "tools": [{"type": "custom", "custom": {}}]})
