"""A row that fails, or is given up, takes nothing else with it."""

import threading

import pytest
import torch

from serve_app.engine import continuous
from serve_app.errors import Fault
from tests.support import tiny
from tests.support.hosting import Watcher, hosting, request, tokens
from tests.support.ray_server import wait_for

POISON = 7


@pytest.fixture
def embedding_fault(monkeypatch):
    """Calls a check on the token ids of every forward pass."""

    def install(check):
        forward = torch.nn.Embedding.forward
        monkeypatch.setattr(
            torch.nn.Embedding, "forward", lambda self, ids: check(ids) or forward(self, ids)
        )

    return install


def assert_idle(host):
    load = host.load()
    assert (host.rows, load["adapters_in_use"], load.get("kv_tokens_used", 0)) == (0, 0, 0)
    assert host.failure() is None


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request("hello", "nobody"), "no adapter named 'nobody'"),
        (request(list(range(3, 303)) * 2), "600 tokens, and the context holds 512"),
        (request([5, 9999]), "token id 9999"),
        (request("hello", logit_bias={9999: 1}), "logit_bias: 9999"),
    ],
)
def test_a_refused_row(host, references, bad, cause):
    watcher, good = Watcher(host), request("hello", "one")
    watcher.submit(bad, good)
    assert cause in watcher.outcome(bad).message
    assert watcher.outcome(good) == references["one"].tokens("hello")
    assert_idle(host)


def test_a_row_that_raises_in_the_forward_pass(host, references, embedding_fault):
    good = [request([5, 6, 9 + i], "one") for i in range(3)]
    expected = [references["one"].tokens(row.prompt) for row in good]
    assert POISON not in {token for ids in expected for token in ids}

    def check(ids):
        if (ids == POISON).any():
            raise IndexError("/secret/path")

    embedding_fault(check)
    watcher, bad = Watcher(host), request([5, POISON], "one")
    watcher.submit(good[0], bad, *good[1:])
    assert [watcher.outcome(row) for row in good] == expected
    assert watcher.outcome(bad).fault is Fault.GENERATION
    assert "secret" not in watcher.outcome(bad).message
    assert_idle(host)


def test_running_out_of_memory(host, references, embedding_fault):
    rows = [request(list(range(10 + i, 30 + i)), "two") for i in range(4)]
    expected = [references["two"].tokens(row.prompt) for row in rows]

    def check(ids):
        if ids.numel() > 30:
            raise torch.OutOfMemoryError

    embedding_fault(check)
    watcher, huge = Watcher(host), request(list(range(100, 160)), "two")
    watcher.submit(*rows, huge)
    assert [watcher.outcome(row) for row in rows] == expected
    assert "out of memory" in watcher.outcome(huge).message
    assert_idle(host)


def test_a_cancelled_row_is_freed(host, references):
    watcher = Watcher(host)
    leaves, stays = request("one", "one", 500, ignore_eos=True), request("two", "one", 30)
    watcher.submit(leaves, stays)
    watcher.wait_for_start(leaves)
    host.cancel([leaves.id])
    assert "cancelled" in watcher.outcome(leaves).message
    assert watcher.outcome(stays) == references["one"].tokens("two", 30)
    assert_idle(host)


def test_an_adapter_that_overflows_does_not_spoil_the_cache(tmp_path, base, adapters, references):
    wild = tiny.save_adapter(tmp_path, base, strength=1e30)
    with hosting(base, adapters={**adapters, "wild": wild}, kv_cache_tokens=256) as host:
        watcher, bad, good = Watcher(host), request(tiny.PROMPTS[1], "wild"), request("a", "one")
        watcher.submit(bad, good)
        assert "not finite" in watcher.outcome(bad).message
        assert watcher.outcome(good) == references["one"].tokens("a")
        rows = [request(prompt, "two") for prompt in tiny.PROMPTS]
        assert tokens(host, *rows) == [references["two"].tokens(row.prompt) for row in rows]


def test_a_dead_engine_fails_its_rows_and_the_health_check(base, monkeypatch):
    with hosting(base) as host:
        monkeypatch.setattr(continuous.ContinuousEngine, "step", lambda self: 1 / 0)
        watcher = Watcher(host)
        for row in (request("before"), request("after")):
            watcher.submit(row)
            assert watcher.outcome(row).fault is Fault.UNAVAILABLE
        assert "died" in host.failure()


def test_a_stuck_engine_fails_the_health_check(base, embedding_fault):
    release = threading.Event()
    with hosting(base, limits={"stuck_after_s": 0.05}) as host:
        embedding_fault(lambda ids: not release.wait())
        watcher, row = Watcher(host), request("hello")
        watcher.submit(row)
        try:
            assert "stuck" in wait_for(host.failure, "the health check to fail")
            assert watcher.outcome(row).fault is Fault.UNAVAILABLE
        finally:
            release.set()
