import asyncio
from types import SimpleNamespace

from serve_app.protocols.native import NATIVE
from serve_app.serving.http import responses


def test_a_stream_that_waits_for_its_turn_sends_comments(monkeypatch):
    async def never(condition):
        await asyncio.Event().wait()

    async def first_chunks():
        job = SimpleNamespace(wait_until=never)
        reply = await responses.streamed_reply(job, None, NATIVE, SimpleNamespace(seconds=0), 60)
        return [await anext(reply.body_iterator) for _ in range(2)]

    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.01)
    assert asyncio.run(first_chunks()) == [b": waiting\n\n"] * 2
