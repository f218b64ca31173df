"""A client that leaves is no failure, whichever of Serve's calls notices it first."""

import asyncio
from unittest import mock

from ray.exceptions import TaskCancelledError

from serve_app.serving.http.routes import make_app
from serve_app.serving.keys import Keyring
from serve_app.settings import parse_settings


def test_a_cancelled_receive_counts_as_a_disconnect():
    server = mock.Mock(settings=parse_settings({"model": "any"}))
    server.keys = Keyring(server.settings)
    headers = [(b"host", b"localhost")]
    scope = {"type": "http", "method": "POST", "path": "/", "headers": headers, "query_string": b""}
    receive = mock.AsyncMock(side_effect=TaskCancelledError())
    call = make_app(server)(scope, receive, mock.AsyncMock())

    async def finish():
        await asyncio.gather(call, return_exceptions=True)

    asyncio.run(finish())
    assert [call.args[0].outcome for call in server.books.add.mock_calls] == ["disconnected"]
