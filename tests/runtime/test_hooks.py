"""The operator's `before` and `after` see every text, and harm only their own request."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from serve_app import EndpointHandler
from serve_app.cli import app
from serve_app.errors import LoadError, RequestError
from serve_app.messages import Failure
from tests.support.hosting import request
from tests.support.ray_server import wait_for

HOOKS = """
import threading
from serve_app.errors import RequestError

go_on = threading.Event()

def before(text):
    if text == "hang":
        go_on.wait()
    if text == "refuse":
        raise RequestError("Not that.")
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
    with pytest.raises(RequestError, match=cause):
        handler(body, "/v1/completions")
    assert handler.host.rows == 0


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
