"""A step is launched before the last one's tokens are read, and no answer changes by it."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from serve_app.engine.assembly import cpu_kernels
from serve_app.engine.kernels.plain.kernels import PlainKernels
from serve_app.engine.model.runner import Runner
from serve_app.engine.tasks import sampling
from serve_app.events import Failure, Update
from serve_app.messages import Grammar
from tests.support import tiny
from tests.support.bare import adapter_of, finish, make_row, unchecked
from tests.support.hosting import hosting, request
from tests.support.kernels import OPTIONS

TIGHT = {"kv_cache_tokens": 320, "batching": {"max_step_tokens": 30, "max_running_rows": 5}}
OPTIONS_OF_ROWS = [
    {},
    {"ignore_eos": True, "top_logprobs": 2},
    {"stop": ("e", " t")},
    {"stop_token_ids": list(range(100, 140))},
    {"seed": 3, "temperature": 0.9, "repetition_penalty": 1.4, "frequency_penalty": 0.5},
    {"seed": 4, "top_p": 0.8, "no_repeat_ngram_size": 1, "min_new_tokens": 5},
    {"grammar": Grammar("regex", "[a-f]{3}-[0-9]{2,6}")},
    {"score_from": 1, "top_logprobs": 0},
]


def traffic(seed):
    """Prompts share their openings, and end on each side of a block's edge."""
    draw = random.Random(seed)
    rows = []
    for options in OPTIONS_OF_ROWS * 3:
        prompt = [*range(10, 10 + draw.choice([1, 30, 31, 32, 63])), draw.randrange(5, 9)]
        rows.append(
            request(prompt, draw.choice(["mine", "base"]), draw.choice([1, 2, 9, 40]), **options)
        )
    return rows


def outcomes(host, seed):
    found = []
    for result in host.complete(traffic(seed)):
        steps = [(each.token.id, each.text, each.finish) for each in result.updates]
        found.append((steps, [each.token.logprob or 0 for each in result.updates]))
    return found


@pytest.fixture(scope="module", params=["llama", "qwen3_next", "gemma4", "phi4_mini"])
def host(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overlap")
    base = tiny.save_model(folder / "base", request.param)
    lora = tiny.lora(target_modules=tiny.linear_targets(tiny.load_model(base)))
    tiny.save_adapter(folder / "mine", base, lora)
    with hosting(base, adapters={"mine": folder / "mine"}, speculation=False, **TIGHT) as host:
        yield host


def run_late(host, monkeypatch, is_late):
    monkeypatch.setattr(host.model.engines.default.model.kernels, "runs_late", is_late)


def assert_same(found, expected):
    for (steps, numbers), (wanted_steps, wanted_numbers) in zip(found, expected, strict=True):
        assert steps == wanted_steps
        assert numbers == pytest.approx(wanted_numbers, abs=1e-3)


@pytest.mark.parametrize("fails", [False, True])
def test_stops_seeds_grammars_preemption_and_failed_steps(host, monkeypatch, fails):
    run_late(host, monkeypatch, False)
    expected = outcomes(host, seed=fails)
    run_late(host, monkeypatch, True)
    run = Runner.run
    calls = itertools.count()
    late_chunks = []

    def watched(runner, chunks, named):
        hidden = run(runner, chunks, named)
        late_chunks.extend(chunk for chunk in chunks if chunk.late_token is not None)
        if fails and next(calls) % 4 == 0 and len(chunks) > 1:
            raise torch.OutOfMemoryError
        return hidden

    monkeypatch.setattr(Runner, "run", watched)
    for _ in range(2):  # the second time, the answers' own blocks may be found again
        assert_same(outcomes(host, seed=fails), expected)
    assert len(late_chunks) > 100
    assert host.model.engines.default.scheduler.caches.is_consistent([])


def test_an_answers_blocks_are_named_by_its_real_tokens(monkeypatch):
    """A prompt arrives just while the last token of a block is a placeholder."""
    base = tiny.make_model()
    monkeypatch.setattr(PlainKernels, "runs_late", True)
    engine = unchecked(base, replace(OPTIONS, speculation=False), cpu_kernels)
    opening = list(range(50, 81))
    with_the_placeholder = [*opening, 0, 7]
    first = make_row(adapter_of(base, base), opening, 3)
    engine.add(first)
    engine.step()
    expected = tiny.generate(base, with_the_placeholder, 4, eos_token_id=None)
    assert finish(engine, [make_row(first.adapter, with_the_placeholder, 4)]) == [expected]
    assert engine.scheduler.reused_tokens == 0
    finish(engine, [make_row(first.adapter, opening + first.task.answer, 1)])
    assert engine.scheduler.reused_tokens == 32


def test_each_step_is_launched_before_the_last_ones_tokens_are_read(monkeypatch):
    base = tiny.make_model()
    monkeypatch.setattr(PlainKernels, "runs_late", True)
    engine = unchecked(base, replace(OPTIONS, speculation=False), cpu_kernels)
    happened = []
    run = engine.runner.run
    download = sampling.download
    engine.runner.run = lambda *given: happened.append("launch") or run(*given)

    def noted(*tensors):
        read = download(*tensors)
        return lambda: happened.append("read") or read()

    monkeypatch.setattr(sampling, "download", noted)
    row = make_row(adapter_of(base, base), [5, 6], 3)
    assert finish(engine, [row]) == [tiny.generate(base, [5, 6], 3, eos_token_id=None)]
    assert happened == ["launch", "launch", "read", "launch", "read", "read"]


def test_a_row_that_is_cancelled_between_its_launch_and_its_token(monkeypatch):
    base = tiny.make_model()
    monkeypatch.setattr(PlainKernels, "runs_late", True)
    engine = unchecked(base, replace(OPTIONS, speculation=False), cpu_kernels)
    last, longer, kept = (make_row(adapter_of(base, base), [5, 6], count) for count in (1, 9, 4))
    for row in (last, longer, kept):
        engine.add(row)
    assert engine.step() == []
    last.cancelled = longer.cancelled = True
    events = [event for _ in range(4) for event in engine.step()]
    assert [type(event) for event in events] == [Failure] * 2 + [Update] * 4
    assert kept.task.answer == tiny.generate(base, [5, 6], 4, eos_token_id=None)
    assert engine.stats().running == engine.stats().batch.kv_tokens_used == 0
