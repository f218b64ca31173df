"""Access, overload, deadlines, disconnects, and what the operator sees."""

import json
import re
import socket
from contextlib import ExitStack

import httpx2
import pytest

from tests.serving.http.conftest import KEY
from tests.support.http import events, payload
from tests.support.ray_server import wait_for

ENDLESS = payload("hi", count=90_000, ignore_eos=True)


def rows(client):
    reply = client.get("/info")
    load = reply.json().get("load")
    return load and load["rows_running"] + load["rows_waiting"] + reply.json()["pending_rows"]


@pytest.fixture
def idle(guarded):
    wait_for(lambda: rows(guarded) == 0, "earlier rows to end")
    return guarded


@pytest.mark.parametrize("header", [None, "Bearer wrong", KEY, f"Basic {KEY}", b"Bearer \xff"])
def test_every_route_with_data_needs_the_key(http, header):
    headers = {"authorization": header} if header else {}
    for path, operations in http.get("/guarded/openapi.json").json()["paths"].items():
        is_openai = "/v1/" in path or path.endswith(("classify", "rerank", "score", "_adapter"))
        for method in operations:
            reply = http.request(method, f"/guarded{path}", headers=headers)
            assert reply.status_code == (200 if path == "/health" else 401), path
            assert path == "/health" or isinstance(reply.json()["error"], dict) == is_openai
    assert http.get("/guarded/playground").status_code == 200


def test_a_full_queue_refuses_and_then_recovers(idle):
    body = {"prompt": "hi", "n": 4, "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with ExitStack() as streams:
        # The first gets half of the queue for its four rows, and each other one a single place.
        for pending in (2, 3, 4):
            streams.enter_context(idle.stream("POST", "/v1/completions", json=body))
            assert idle.get("/info").json()["pending_rows"] == pending
        native, v1 = idle.post("/", json=payload("hi")), idle.post("/v1/completions", json=body)
    assert (native.status_code, native.json()["error_type"]) == (429, "overloaded")
    assert (v1.status_code, v1.json()["error"]["type"]) == (429, "rate_limit_error")
    assert native.headers["retry-after"] == v1.headers["retry-after"] == "1"
    wait_for(lambda: rows(idle) == 0, "the rows to be freed")
    assert idle.post("/", json=payload("hi")).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_row(server, idle, stream):
    body, name = json.dumps({**ENDLESS, "stream": stream}), f"leaves-{stream}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            f"POST /guarded/ HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
            f"X-Request-ID: {name}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: idle.get("/info").json()["load"]["rows_running"], "the row to run")
    wait_for(lambda: rows(idle) == 0, "the row to be freed")
    wait_for(lambda: f"Request {name}: disconnected" in server.log, "the log line", 30)


def test_the_deadline_also_frees_a_client_that_does_not_read(idle):
    with idle.stream("POST", "/generate_stream", json=ENDLESS) as unread:
        whole = idle.post("/", json=ENDLESS)
        wait_for(lambda: rows(idle) == 0, "the rows to be freed")
        assert list(events(unread))[-1] == whole.json()
    assert (whole.status_code, unread.status_code) == (504, 200)
    assert "deadline of 8 s" in whole.json()["error"]


def test_logs_hold_the_request_id_and_no_prompt_or_key(server, idle):
    idle.post("/", json=payload("confidential words", temperature="confidential"))
    idle.post("/", json=payload("confidential words", "confidential"))
    reply = idle.post("/", json=payload("confidential words"))
    wait_for(lambda: f"Request {reply.headers['x-request-id']}: ok" in server.log, "the log line")
    files = [file for file in server.home.glob("ray/session_latest/logs/**/*") if file.is_file()]
    assert files
    for text in (server.log, *(file.read_text(errors="replace") for file in files)):
        assert "confidential" not in text
        assert KEY not in text


@pytest.mark.parametrize("name", [b"caf\xe9", "café".encode(), b"x" * 30_000])
def test_any_request_id_is_served_and_logged_in_short(server, http, name):
    reply = http.post("/", json=payload("hi"), headers={b"x-request-id": name})
    safe = reply.headers["x-request-id"]
    assert (reply.status_code, safe.isascii(), len(safe) <= 128) == (200, True, True)
    wait_for(lambda: f"Request {safe}: ok" in server.log, "the log line")
    assert "x" * 200 not in server.log


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (payload("hi", top_p=7), "top_p: Input should be less"),
        (payload("Z" * 600), "too long: 601 tokens"),
    ],
)
def test_a_refusal_is_logged_with_its_reason(server, http, body, reason):
    name = http.post("/", json=body).headers["x-request-id"]
    wait_for(lambda: re.search(f"Request {name}: invalid .*{reason}", server.log), "the log line")


def test_rays_exporter_has_the_metrics_too(server, http):
    http.post("/", json=payload("hi", "two"))
    http.post("/", json=payload("hi", "no-such-adapter"))
    token = (server.home / ".ray" / "auth_token").read_text().strip()
    wanted = """requests_total{ tokens_total{ adapter="two" first_token_seconds_bucket
        token_seconds_bucket group_rows_bucket pending_rows{ rows_running{
        kv_tokens_used{""".split()

    def exported():
        text = httpx2.get(server.metrics_url, headers={"authorization": f"Bearer {token}"}).text
        ours = "\n".join(line for line in text.splitlines() if line.startswith("ray_peft_serve_"))
        return all(part in ours for part in wanted) and ours

    assert "no-such-adapter" not in wait_for(exported, "the metrics", 90)
