"""When tokens leave a replica, on a clock that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from serve_app.errors import RequestError
from serve_app.events import Failure, Start, Token, Update
from serve_app.serving.wire import event_buffer

LAST = Update("end", Token(0, "", False), "", None, "length")


def token(row, number=0, start=None):
    return Update(str(row), Token(number, "", False), "", start, None)


@pytest.fixture
def bundles(monkeypatch):
    """Puts each (time, events) in turn, and gives what leaves after each."""
    clock = SimpleNamespace()
    monkeypatch.setattr(event_buffer, "time", clock)

    async def run(steps, *pace):
        box, sent = event_buffer.EventBuffer("carrier", *pace), []
        for now, events in steps:
            clock.monotonic = lambda now=now: now
            box.put(events)
            taking = asyncio.ensure_future(box.take())
            await asyncio.sleep(0)
            sent.append([] if taking.cancel() else taking.result())
        return sent

    return lambda *arguments: asyncio.run(run(*arguments))


@pytest.mark.parametrize(
    ("rows", "pace", "steps_apart"),
    [(1, (2, 4), 2), (9, (2, 4), 6), (64, (2, 4), 8), (64, (2, 1), 2), (64, (0, 4), 1)],
)
def test_the_interval_grows_with_the_rows_up_to_a_limit(bundles, rows, pace, steps_apart):
    steps = [(now, [token(row, now) for row in range(rows)]) for now in range(25)]
    sent = bundles(steps, *pace)
    assert [now for now, bundle in enumerate(sent) if bundle] == list(range(0, 25, steps_apart))
    assert [e for bundle in sent for e in bundle] == [e for _, events in steps for e in events]


@pytest.mark.parametrize("ending", [LAST, Failure("end", RequestError("no"))])
def test_a_first_or_last_event_takes_only_its_own_row_along(bundles, ending):
    first = token("new", start=Start("", 1, None))
    steps = [
        (0, [token("other", 0)]),
        (1, [token("other", 1), token("end", 1), first]),
        (2, [token("other", 2), ending]),
        (100, [token("other", 3)]),
    ]
    assert bundles(steps, 10, 4)[1:] == [
        [first],
        [token("end", 1), ending],
        [token("other", number) for number in (1, 2, 3)],
    ]
