"""Every key is applied, is known to change nothing, or is refused by name."""

import copy

import pytest

from serve_app.errors import RequestError
from serve_app.events import Result, Start, Token, Update
from serve_app.messages import ToolCall, text_of
from serve_app.protocols.exchanges import ROW_ROUTES, open_exchange
from serve_app.settings import parse_settings

SETTINGS = parse_settings({"model": "any"})
LENIENT = parse_settings({"model": "any", "unknown_keys": "ignore"})
SCHEMA = {"type": "object", "properties": {}}
CACHED = {"cache_control": {"type": "ephemeral"}}
CODEX = {
    "model": "default",
    "instructions": "You write code.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"type": "custom_tool_call", "call_id": "1", "name": "apply_patch", "input": "*** Begin"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "Done"},
        {"type": "function_call", "call_id": "2", "namespace": "mcp__db__", "name": "find",
         "arguments": "{}", "id": "fc_1"},
        {"type": "function_call_output", "call_id": "2", "output": "none"},
    ],
    "tools": [
        {"type": "function", "name": "shell", "strict": False, "parameters": SCHEMA},
        {"type": "custom", "name": "apply_patch", "description": "Edits.",
         "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}},
        {"type": "namespace", "name": "mcp__db__", "description": "A database.",
         "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}]},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "client_metadata": {"x-codex-installation-id": "i"},
}  # fmt: skip
CLAUDE_CODE = {
    "model": "default",
    "max_tokens": 32000,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.0; cch=1a2b3;"},
        {"type": "text", "text": "You write code.", **CACHED},
    ],
    "messages": [
        {"role": "user", "content": [
            {"type": "document", "title": "notes",
             "source": {"type": "text", "media_type": "text/plain", "data": "Tabs."}},
            {"type": "text", "text": "Go.", **CACHED},
        ]},
        {"role": "system", "content": "A reminder."},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hmm", "signature": ""},
            {"type": "tool_use", "id": "t", "name": "Search", "input": {}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", **CACHED,
            "content": [{"type": "tool_reference", "tool_name": "Read"}]}]},
    ],
    "tools": [{"name": "Search", "input_schema": SCHEMA, "defer_loading": True}],
    "metadata": {"user_id": "u"},
    "thinking": {"type": "enabled", "budget_tokens": 31999},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}  # fmt: skip
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [{"role": "assistant", "tool_calls": [CALL]}],
    "stream_options": {"include_usage": True},
    "response_format": {"type": "text"},
    "mm_processor_kwargs": {"size": {"longest_edge": 9}},
}
BODIES = {
    "/": {"inputs": "a", "parameters": {"generate_kwargs": {"top_k": 1}}},
    "/generate": {"inputs": "a"},
    "/v1/audio/transcriptions": {"file": b"RIFF"},
    "/v1/audio/translations": {"file": b"RIFF"},
    "/generate_stream": {"inputs": "a"},
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": CODEX,
    "/v1/messages": CLAUDE_CODE,
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {"output_kind": 2}},
    "/classify": {"input": "a"},
    "/predict": {"inputs": "a"},
    "/v1/embeddings": {"input": "a"},
    "/embed": {"inputs": "a"},
    **{f"{v}/rerank": {"query": "a", "documents": [{"text": "b"}]} for v in ("", "/v1", "/v2")},
    **{f"{v}/score": {"queries": "a", "documents": "b"} for v in ("", "/v1")},
}
USERS_OWN = ("input_schema", "cache_control", "client_metadata")


def objects_in(value):
    """Each one whose keys are the protocol's."""
    if isinstance(value, list):
        for each in value:
            yield from objects_in(each)
    elif isinstance(value, dict) and value and value != SCHEMA:
        yield value
        yield from objects_in([each for key, each in value.items() if key not in USERS_OWN])


def rows(route, body, settings=SETTINGS):
    return [(row.prompt, row.options) for row in open_exchange(route, body, settings).requests]


@pytest.mark.parametrize("route", ROW_ROUTES)
def test_a_strange_key_anywhere_is_refused_by_name_unless_the_server_ignores_such(route):
    body = copy.deepcopy(BODIES[route])
    usual = rows(route, body)
    for place in list(objects_in(body)):
        if "tool_calls" in place:  # the chat template judges a message's keys
            continue
        place["strange"] = 1
        with pytest.raises(RequestError, match=r"\bstrange is not supported") as refused:
            rows(route, body)
        assert refused.value.field.endswith("strange")
        assert rows(route, body, LENIENT) == usual
        del place["strange"]


def test_ignoring_lets_a_service_tier_pass_and_never_groups_of_beams():
    body = {"prompt": "a", "service_tier": "flex"}
    with pytest.raises(RequestError, match="service_tier is not supported with this value"):
        rows("/v1/completions", body)
    assert rows("/v1/completions", body, LENIENT)
    with pytest.raises(RequestError, match="num_beam_groups"):
        rows("/v1/completions", {"prompt": "a", "num_beam_groups": 4}, LENIENT)


def test_two_spellings_must_agree():
    with pytest.raises(RequestError, match="stop_sequences is the same as stop, and differs"):
        rows("/", {"inputs": "a", "stop": ["x"], "stop_sequences": ["y"]})
    [(_, options)] = rows("/", {"inputs": "a", "stop": ["x"], "stop_sequences": []})
    assert options.stop == ["x"]


def test_what_claude_code_sends():
    [(chat, options)] = rows("/v1/messages", CLAUDE_CODE)
    assert [(each["role"], text_of(each["content"])) for each in chat.messages] == [
        ("system", "You write code."),
        ("user", "notes\nTabs.\nGo."),
        ("system", "A reminder."),
        ("assistant", ""),
        ("tool", "The tool Read is available.\n"),
    ]
    assert (chat.messages[3]["reasoning"], options.thinking_token_budget) == ("Hmm", 31999)


def test_older_thoughts_are_cleared_if_a_request_says_so():
    thought = {"type": "thinking", "thinking": "Hmm"}
    turn = [{"role": "assistant", "content": [thought]}, {"role": "user", "content": "So?"}]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    body = {"messages": turn * 2, "context_management": {"edits": [edit]}}
    [(chat, _)] = rows("/v1/messages", body)
    assert [each.get("reasoning") for each in chat.messages] == [None, None, "Hmm", None]


def test_codexs_tools_become_functions_and_their_calls_come_back_as_it_named_them():
    exchange = open_exchange("/v1/responses", CODEX, SETTINGS)
    chat = exchange.requests[0].prompt
    shell, patch, find = (tool["function"] for tool in chat.tools.definitions)
    assert (shell["name"], find["name"], find["description"]) == (
        "shell",
        "mcp__db__find",
        "A database.",
    )
    assert "start: PATCH" in patch["parameters"]["properties"]["input"]["description"]
    earlier = [call["function"] for each in chat.messages for call in each.get("tool_calls", ())]
    assert earlier == [
        {"name": "apply_patch", "arguments": {"input": "*** Begin"}},
        {"name": "mcp__db__find", "arguments": {}},
    ]

    calls = [
        ToolCall("a", "apply_patch", '{"input": "*** End"}'),
        ToolCall("b", find["name"], "{}"),
    ]
    update = Update("", Token(0, ""), "", Start("m", 1, None), "eos_token", tool_calls=calls)
    custom, function = exchange.reply([Result.of([update])])["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "*** End")
    assert (function["namespace"], function["name"]) == ("mcp__db__", "find")
    events = {event["type"]: event for event in exchange.events(0, update)}
    assert events["response.custom_tool_call_input.delta"]["delta"] == "*** End"
    assert events["response.function_call_arguments.done"]["arguments"] == "{}"


def test_a_rollout_with_no_length_runs_to_the_end_of_the_context():
    [row] = open_exchange("/inference/v1/generate", {"token_ids": [1]}, SETTINGS).requests
    assert row.options.max_new_tokens is None
    assert row.fallback.max_new_tokens > 10**9
