"""The operator's `before` and `after` see every text, and harm only their own request."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from typer.testing import CliRunner

from serve_app import EndpointHandler
from serve_app.cli import app
from serve_app.errors import LoadError, RequestError
from serve_app.events import Failure, Held, Start, Token, Update, is_last
from serve_app.messages import Chat, Options, RowSpec, ToolCall
from serve_app.runtime.hooks import Hooks
from tests.support.hosting import request
from tests.support.ray_server import wait_for

HOOKS = """
import threading
from serve_app.errors import RequestError

go_on = threading.Event()

class Refused(RequestError):
    pass

def before(text):
    if text == "hang":
        go_on.wait()
    if text == "refuse":
        raise Refused("Not that.")
    if text == "fail":
        raise KeyError(text)
    return None if text == "forget" else text.replace("secret", "river")

def after(text):
    return f"<{len(text)}>"
"""
SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    file = tmp_path_factory.mktemp("hooks") / "our_hooks.py"
    file.write_text(HOOKS)
    return file


@pytest.fixture(scope="module")
def handler(base, hooks):
    with EndpointHandler(base, hooks=hooks, dtype="float32", generation=SHORT) as handler:
        yield handler


def test_no_route_and_no_token_shows_what_was_changed(handler, references):
    expected = f"<{len(references['base'].text('the river', 6))}>"
    [reply] = handler({"inputs": "the secret", "details": True, "top_n_tokens": 2})
    assert reply["generated_text"] == expected
    assert [(each["id"], each["text"]) for each in reply["details"]["tokens"]] == [(0, "")] * 5 + [
        (0, expected)
    ]
    events = list(handler.stream({"inputs": "the secret"}))
    assert "".join(each["token"]["text"] for each in events) == expected
    completion = handler(
        {"prompt": "the secret", "temperature": 0, "logprobs": 2}, "/v1/completions"
    )
    assert (
        completion["choices"][0]["text"]
        == "".join(completion["choices"][0]["logprobs"]["tokens"])
        == expected
    )

    def chat(text):
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        return handler({"messages": messages, "return_token_ids": False}, "/v1/chat/completions")[
            "usage"
        ]

    assert chat("secret " * 9)["prompt_tokens"] == chat("river " * 9)["prompt_tokens"]
    assert [
        each["generated_text"][0]
        for each in handler({"inputs": "a", "num_beams": 2, "num_return_sequences": 2})
    ] == ["<"] * 2


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "refuse"}, "^Not that.$"),
        ({"prompt": "fail"}, "^The hook `before` raised KeyError.$"),
        ({"prompt": "forget"}, "must return text"),
        ({"prompt": [5, 6]}, "send no token ids"),
        ({"prompt": "a", "return_token_ids": True}, "has no token ids"),
    ],
)
def test_refusals(handler, body, cause):
    with pytest.raises(RequestError, match=cause) as refused:
        handler(body, "/v1/completions")
    assert type(refused.value) is RequestError  # which any process can unpickle
    assert handler.host.rows == 0


def test_every_text_of_a_chat_is_seen_and_a_call_stays_json(hooks):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": {"a": ["secret"]}},
    }
    messages = [
        {"role": "user", "name": "secret", "content": [{"type": "text", "text": "secret"}]},
        {"role": "assistant", "content": "", "reasoning": "secret", "tool_calls": [call]},
    ]
    chat = Chat(messages, template_arguments={"documents": [{"text": "secret"}]})
    with mock.patch.dict(sys.modules):
        ours = Hooks(str(hooks))
    spec = RowSpec(chat, Options(instruction="secret"))
    assert str(ours.before(spec)) == str(spec).replace("secret", "river")
    calls = [ToolCall("1", "f", '{"to": "ana", "n": 2}')]
    last = Update("r", Token(5, ""), "", Start("m", 1, None), "eos_token", tool_calls=calls)
    assert ours.after([last])[0].tool_calls[0].arguments == '{"to": "<3>", "n": 2}'


def test_the_tokens_that_are_held_back_are_reported(handler):
    events = []
    handler.host.submit([request("the river", None, 6)], events.extend)
    wait_for(lambda: events and is_last(events[-1]), "the answer")
    assert [each.tokens for each in events if isinstance(each, Held)] == [1, 2, 3, 4, 5, 6]


def test_hooks_that_hang_hold_up_nothing_else_and_can_be_left(handler):
    left = request("hang")
    events = []
    with ThreadPoolExecutor(40) as pool:
        hanging = [pool.submit(handler, {"inputs": "hang"}) for _ in range(40)]
        handler.host.submit([left], events.extend)
        wait_for(lambda: handler.host.rows == 41, "all to hang")
        assert handler({"inputs": "the river"})
        handler.host.cancel([left.id])
        sys.modules["our_hooks"].go_on.set()
    assert all(each.result() for each in hanging)
    assert list(map(type, events)) == [Failure]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "neither"),
        ("def before(:", "SyntaxError"),
        ("async def after(t): ...", "not async"),
    ],
)
def test_a_wrong_file_is_refused_at_the_start(tmp_path, base, source, cause):
    (tmp_path / "wrong_hooks.py").write_text(source)
    with pytest.raises(LoadError, match=cause):
        EndpointHandler(base, hooks=tmp_path / "wrong_hooks.py")


def test_batch_runs_them_and_does_not_resume_with_others(tmp_path, base):
    file = tmp_path / "batch_hooks.py"
    (tmp_path / "in.jsonl").write_text('{"inputs": "a", "max_new_tokens": 2}\n')

    def run(answer):
        file.write_text(f"after = lambda text: {answer!r}")
        files = ["--data", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
        return CliRunner().invoke(app, [*map(str, ["batch", base, *files]), f"--set=hooks={file}"])

    assert run("first").exit_code == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["generated_text"] == "first"
    assert "other settings" in " ".join(run("second").output.split())
