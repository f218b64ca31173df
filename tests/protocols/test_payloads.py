"""What the dialects accept and refuse, without a model."""

import json

import pytest

from serve_app.errors import RequestError
from serve_app.messages import Caller, Grammar
from serve_app.protocols.body import parse_body
from serve_app.protocols.native import NativeExchange
from serve_app.protocols.openai import ChatExchange, CompletionExchange
from serve_app.settings import parse_settings

SETTINGS = parse_settings({"model": "any"})
BODY = '{"inputs": "café"}'
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
SCHEMA = {"type": "integer"}


def native(**parameters):
    return NativeExchange({"inputs": "hi", "parameters": parameters}, SETTINGS).requests[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_bodies_as_people_send_them(encoding):
    assert parse_body(f"{BODY}\r\n".encode(encoding)) == {"inputs": "café"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" ", "empty"),
        (b"[1]", "JSON object"),
        (b"{'inputs': 1}", "not valid JSON.*column 2"),
        (b'{"inputs": "\\ud800"}', "not valid JSON"),
        (b'{"inputs": "caf\xe9"}', "not UTF-8"),
        (b'{"a":' * 100_000, "recursion limit"),
        (b'{"seed": ' + b"9" * 100_000 + b"}", "not valid JSON"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_unreadable_bodies(content, cause):
    with pytest.raises(RequestError, match=cause):
        parse_body(content)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max_new_token", "Did you mean max_new_tokens"),
        ("maxTokens", "Did you mean max_tokens"),
        ("temprature", "Did you mean temperature"),
        ("topp", "Did you mean top_p"),
        ("paramaters", "Did you mean parameters"),
        ("chat_template_kwargs", "Use /v1/chat/completions"),
        ("LoRA", "Use adapter_id"),
        ("model_id", "Use model"),
        ("max_output_tokens", "Use max_tokens"),
        ("return_tokens_as_token_ids", "not supported"),
    ],
)
def test_a_key_that_was_meant_to_act_is_not_ignored(key, hint):
    with pytest.raises(RequestError, match=f"{key} .*{hint}"):
        NativeExchange({"inputs": "hi", key: 1}, SETTINGS)


def test_what_clients_send_besides_changes_nothing():
    for_all = {"metadata": {"a": "b"}, "request_id": "x", "priority": 0, "service_tier": "auto"}
    of_pipelines = {"use_cache": True, "pad_token_id": 0, "options": {"wait_for_model": True}}
    assert native(**for_all, **of_pipelines).options == native().options
    of_openai = {"store": True, "prompt_cache_retention": "24h", "prediction": {"content": "a"}}
    [row] = ChatExchange(CHAT | for_all | of_openai, SETTINGS).requests
    assert row.options == ChatExchange(CHAT, SETTINGS).requests[0].options
    assert row.prompt.messages == CHAT["messages"]


def test_the_newer_name_for_a_length_wins():
    [row] = ChatExchange(CHAT | {"max_tokens": 9, "max_completion_tokens": 2}, SETTINGS).requests
    assert row.options.max_new_tokens == 2


def test_a_request_says_who_sent_it():
    names = {"safety_identifier": 7, "prompt_cache_key": "k", "cache_salt": "s"}
    assert ChatExchange(CHAT | names, SETTINGS).requests[0].caller == Caller("s", "k", "7")
    assert native(cache_salt="s" * 5000 + "a").caller != native(cache_salt="s" * 5000 + "b").caller


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ({"reasoning_effort": "none"}, {"reasoning_effort": "none", "enable_thinking": False}),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "low", "enable_thinking": False},
        ),
        ({"reasoning_effort": "high"}, {"reasoning_effort": "high", "enable_thinking": True}),
    ],
)
def test_reasoning_effort_reaches_the_template(given, arguments):
    assert ChatExchange(CHAT | given, SETTINGS).requests[0].prompt.template_arguments == arguments


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "warm"},
        {"top_p": 0},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"max_new_tokens": 0},
        {"max_new_tokens": True},
        {"max_new_tokens": 10**30},
        {"repetition_penalty": 0},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": ["x"] * 65},
        {"logit_bias": {"word": 1}},
        {"logit_bias": [1]},
        {"top_n_tokens": 21},
        {"adapter_id": 3},
        {"grammar": {"type": "ebnf", "value": "x"}},
        {"grammar": {"type": "regex"}},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json", "value": {"enum": list(range(30_000))}}},
        {"num_beams": 33},
        {"best_of": 2},
        {"eos_token_id": -1},
        {"n": 2},
        {"watermark": True},
        {"merged_adapters": {"ids": ["a"]}},
        {"adapter_name": "a"},
        {"lora": "a"},
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_names_its_field(parameters):
    [name] = parameters
    with pytest.raises(RequestError, match=name) as caught:
        native(**parameters)
    assert name in caught.value.field


@pytest.mark.parametrize("inputs", ["", None, 5, [], [""], ["a", 5], {}, [[]], [{"role": "user"}]])
def test_bad_inputs(inputs):
    with pytest.raises(RequestError, match=r"^inputs"):
        NativeExchange({"inputs": inputs}, SETTINGS)


def test_nulls_and_neutral_values_change_nothing():
    nulls = dict.fromkeys(["temperature", "stop", "grammar", "merged_adapters", "api_token"])
    neutral = {"num_beam_groups": 1, "watermark": False, "tools": [], "adapter_source": "hub"}
    assert native(**nulls, **neutral).options == native().options


def test_other_spellings_and_places():
    payload = {"inputs": "hi", "adapter_id": "a", "parameters": {"stop_sequences": "x"}}
    payload["parameters"]["generate_kwargs"] = {"max_tokens": 3}
    [request] = NativeExchange(payload, SETTINGS).requests
    assert (request.adapter, request.options.stop, request.options.max_new_tokens) == (
        "a",
        ["x"],
        3,
    )


@pytest.mark.parametrize(
    "spelling",
    [
        {"type": "json", "value": SCHEMA},
        {"type": "json", "value": json.dumps(SCHEMA)},
        {"type": "json_object", "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    ],
)
def test_schema_spellings(spelling):
    [request] = ChatExchange({**CHAT, "response_format": spelling}, SETTINGS).requests
    assert request.options.grammar == Grammar("json", json.dumps(SCHEMA), "response_format")


@pytest.mark.parametrize(
    ("exchange", "payload", "cause"),
    [
        (NativeExchange, {"inputs": ["a"] * 129, "max_new_tokens": 1}, "129 answers.*128"),
        (NativeExchange, {"inputs": ["a", "b"], "stream": True}, "without stream"),
        (CompletionExchange, {"prompt": ["a", "b"], "n": 65}, "^n: .*130 answers"),
        (CompletionExchange, {"prompt": "a" * 10**6, "n": 5}, "^n: the prompts, times n"),
        (CompletionExchange, {"prompt": [1, -1]}, r"^prompt\.1"),
        (CompletionExchange, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
        (CompletionExchange, {"prompt": "a", "max_tokens": 0}, "only with echo"),
        (ChatExchange, {**CHAT, "tools": [{"type": "function"}]}, r"^tools\.0\.function"),
        (ChatExchange, {**CHAT, "tool_choice": "required"}, "not in tools"),
        (ChatExchange, {**CHAT, "chat_template_kwargs": {"tokenize": True}}, "cannot be set"),
        (CompletionExchange, {"prompt": "a", "tools": [{}]}, "Use /v1/chat/completions"),
        (ChatExchange, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'text'"),
    ],
)
def test_other_refusals(exchange, payload, cause):
    with pytest.raises(RequestError, match=cause):
        exchange(payload, SETTINGS)
