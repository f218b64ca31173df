"""A row that fails, or is given up, takes nothing else with it."""

import threading

import pytest
import torch

from serve_app.engine.continuous import engine as continuous
from serve_app.engine.tasks.detokenize import StopScanner
from serve_app.errors import Fault, RequestError
from serve_app.runtime.rows import RowFactory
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
    load = host.gauges()
    assert (host.rows, load["adapters_in_use"], load.get("kv_tokens_used", 0)) == (0, 0, 0)
    assert host.failure() is None


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request("hello", "nobody"), "no adapter named 'nobody'"),
        (request(list(range(3, 303)) * 2), "prompt is too long: 600 tokens > 511 maximum"),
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
    in_chunks = references["two"].tokens(list(range(100, 160)))

    def check(ids):
        if ids.numel() > 30 or (ids == POISON).any():
            raise torch.OutOfMemoryError

    embedding_fault(check)
    watcher, huge = Watcher(host), request(list(range(100, 160)), "two")
    hopeless = request([5, 6, POISON, 8], "two")
    watcher.submit(*rows, huge, hopeless)
    assert [watcher.outcome(row) for row in rows] == expected
    assert "out of memory" in watcher.outcome(hopeless).message
    if host.info().engine == "continuous":  # which reads a prompt in smaller chunks
        assert watcher.outcome(huge) == in_chunks
    else:
        assert "out of memory" in watcher.outcome(huge).message
    assert tokens(host, rows[0]) == expected[:1]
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
    model = tiny.trained(tiny.load_model(base), tiny.lora(target_modules=["embed_tokens"]))
    embedding = model.get_input_embeddings()
    embedding.lora_embedding_A["default"].data[:, POISON] = 3e37
    embedding.lora_embedding_B["default"].data *= 100
    model.save_pretrained(tmp_path)
    with hosting(base, adapters={**adapters, "wild": tmp_path}, kv_cache_tokens=256) as host:
        assert host.info().adapters[-1].engine == "continuous"
        watcher, bad, good = Watcher(host), request([POISON] * 90, "wild"), request("a", "one")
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


def test_a_padded_call_does_not_stall_the_batch(tmp_path, base, adapters, references):
    folder = tiny.save_adapter(tmp_path, base, tiny.lora(layer_replication=[(0, 2), (1, 2)]))
    entered, release = threading.Event(), threading.Event()
    with hosting(folder, adapters=adapters) as host:
        embedding = host.model.default.adapter.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda *_: entered.set() or (release.wait(60) and None))
        watcher, padded = Watcher(host), request("hello")
        watcher.submit(padded)
        assert entered.wait(60)
        assert tokens(host, request("hello", "dora")) == [references["dora"].tokens("hello")]
        assert not watcher.of(padded)
        release.set()
        assert watcher.outcome(padded) == tiny.Reference(base, folder).tokens("hello")


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_a_row_that_raises_while_sampling_leaves_its_neighbours_text(tmp_path, base, engine):
    folder = tiny.save_adapter(tmp_path, base)
    (folder / "generation_config.json").write_text('{"bad_words_ids": [[999999]]}')
    with hosting(base, adapters={"bad": folder}, engine=engine) as host:
        good, bad = request("hello", seed=1, temperature=2), request("hello", "bad")
        [alone], watcher = tokens(host, good), Watcher(host)
        watcher.submit(good, bad)
        assert watcher.outcome(good) == alone
        assert watcher.outcome(bad).fault is Fault.GENERATION


def test_a_fault_while_rows_are_sorted_fails_only_its_row(host, references, monkeypatch):
    acquire = host.catalog.acquire_if_loaded
    monkeypatch.setattr(
        host.catalog, "acquire_if_loaded", lambda n, k: 1 / len(n) and acquire(n, k)
    )
    watcher, bad, good = Watcher(host), request("hello", ""), request("hello", "one")
    watcher.submit(bad, good)
    assert watcher.outcome(good) == references["one"].tokens("hello")
    assert watcher.outcome(bad).fault is Fault.GENERATION
    assert_idle(host)


@pytest.mark.parametrize("stage", ["preparing", "generating"])
def test_a_logged_exception_does_not_quote_the_prompt(host, monkeypatch, caplog, stage):
    prompt = " ".join(["a", "private", "prompt"])

    def quoting(*_, **__):
        raise ValueError(f"cannot handle {prompt!r}")

    owner, method = (RowFactory, "make") if stage == "preparing" else (StopScanner, "push")
    monkeypatch.setattr(owner, method, quoting)
    with pytest.raises(RequestError):
        tokens(host, request(prompt))
    assert "ValueError, raised at" in caplog.text
    assert prompt not in caplog.text
