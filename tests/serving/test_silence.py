import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

from serve_app.errors import Fault, RequestError
from serve_app.events import Start, Token, Update
from serve_app.protocols.exchanges import ROW_ROUTES, open_exchange
from serve_app.protocols.native import NATIVE
from serve_app.serving.http import responses
from serve_app.settings import parse_settings


def test_a_stream_that_waits_for_its_turn_sends_comments(monkeypatch):
    async def never(condition):
        await asyncio.Event().wait()

    async def first_chunks():
        job = SimpleNamespace(wait_until=never)
        reply = await responses.streamed_reply(job, None, NATIVE, SimpleNamespace(seconds=0), 60)
        return [await anext(reply.body_iterator) for _ in range(2)]

    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.01)
    assert asyncio.run(first_chunks()) == [b": waiting\n\n"] * 2


def streamed(route, body, updates, error=None):
    """The chunks of a stream whose job gives one of `updates` every millisecond."""
    exchange = open_exchange(route, body | {"stream": True}, parse_settings({"model": "any"}))
    left = list(updates)

    async def wait_until(condition):
        await asyncio.sleep(0.001)
        if not left:
            raise error

    job = SimpleNamespace(
        wait_until=wait_until,
        take_news=lambda: [(0, left.pop(0))],
        finished=lambda: not (left or error),
        results=list,
        group_size=1,
    )

    async def chunks():
        account = SimpleNamespace(seconds=0)
        reply = await responses.streamed_reply(
            job, exchange, ROW_ROUTES[route].dialect, account, 60
        )
        return [chunk async for chunk in reply.body_iterator]

    return asyncio.run(chunks())


SILENT = Update("", Token(0, ""), "")
FIRST = replace(SILENT, start=Start("m", 1, None))


def test_a_stream_is_kept_alive_while_the_model_writes_a_call(monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.01)
    updates = [FIRST, *[SILENT] * 100, replace(SILENT, finish="eos_token")]
    chunks = streamed("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, updates)
    assert b": waiting\n\n" in chunks
    assert all(chunks)
    assert b"message_stop" in chunks[-1]


def test_a_response_that_fails_ends_as_codex_expects():
    error = RequestError("It broke.", Fault.GENERATION)
    last = streamed("/v1/responses", {"input": "a"}, [FIRST], error)[-1]
    first, second = (json.loads(line[6:]) for line in last.splitlines() if line.startswith(b"data"))
    assert (first["type"], second["type"]) == ("error", "response.failed")
    assert second["response"]["status"] == "failed"
    assert second["response"]["error"]["message"] == "It broke."
