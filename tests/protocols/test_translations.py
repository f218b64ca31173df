"""What `/v1/messages` and `/v1/responses` become."""

import pytest

from serve_app.errors import RequestError
from serve_app.protocols.exchanges import open_exchange
from serve_app.settings import parse_settings

SETTINGS = parse_settings({"model": "any"})


def test_a_failed_tool_is_named_and_shown_as_failed():
    use = {"type": "tool_use", "id": "a", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True}
    messages = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    body = {"messages": messages, "user": "ann", "speed": "standard"}
    [row] = open_exchange("/v1/messages", body, SETTINGS).requests
    last = row.prompt.messages[-1]
    assert (last["name"], last["content"], row.caller.user) == ("add", "Error: no", "ann")


def test_tools_that_could_not_be_echoed_are_refused():
    tool = {"type": "function", "name": "f", "parameters": {"maximum": float("inf")}}
    with pytest.raises(RequestError, match="finite"):
        open_exchange("/v1/responses", {"input": "hi", "tools": [tool]}, SETTINGS)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", {"input": "hi"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}]}),
    ],
)
def test_a_chats_own_keys_are_not_dropped(route, body):
    more = {"response_format": {"type": "json_object"}, "reasoning_effort": "low"}
    [row] = open_exchange(route, body | more, SETTINGS).requests
    assert row.options.grammar.kind == "json"
    assert row.prompt.template_arguments["reasoning_effort"] == "low"


@pytest.mark.parametrize(
    ("route", "more", "cause"),
    [
        ("/v1/responses", {"max_output_token": 1}, "Did you mean max_output_tokens"),
        ("/v1/responses", {"instruction": "Be brief."}, "Did you mean instructions"),
        ("/v1/responses", {"temprature": 0}, "Did you mean temperature"),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}, "chat/completions"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ("/v1/responses", {"input": []}, "input: it has no items"),
        ("/v1/messages", {"sytem": "Be brief."}, "Did you mean system"),
        ("/v1/embeddings", {"instruction": "query: "}, "Use prompt, which goes before"),
        ("/v1/embeddings", {"truncate_dim": 8}, "Use dimensions"),
        ("/v1/embeddings", {"late_chunking": True}, "late_chunking is not supported"),
        ("/v1/embeddings", {"embedding_type": "binary"}, "Use encoding_format"),
        ("/v1/responses", {"previous_response_id": "a"}, "stores nothing"),
        ("/v1/responses", {"messages": []}, "messages is not supported"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, 'web_search = "disabled"'),
        ("/classify", {"late_chunking": True}, "late_chunking is not supported"),
    ],
)
def test_what_would_be_ignored_in_silence_is_refused(route, more, cause):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    body = chat if route == "/v1/messages" else {"input": "hi"}
    assert open_exchange(route, body, SETTINGS).requests
    with pytest.raises(RequestError, match=cause):
        open_exchange(route, body | more, SETTINGS)


def test_truncation_auto_is_taken():
    [row] = open_exchange("/v1/responses", {"input": "hi", "truncation": "auto"}, SETTINGS).requests
    assert row.prompt.messages == [{"role": "user", "content": "hi"}]
    assert (row.options.truncate, row.options.truncation) == (None, None)
