"""A probe that has passed is not run again, unless anything that it depends on has changed."""

import pytest

from serve_app.engine import assembly, proofs
from serve_app.engine.options import EngineOptions
from serve_app.errors import UnsupportedError
from tests.support import tiny
from tests.support.bare import adapter_of, finish, make_row, started

OPTIONS = EngineOptions(context_length=128, max_rows=4)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def is_skipped(subject="these weights", family="llama"):
    base = tiny.make_model(family)
    expected = tiny.generate(base, [5, 6, 7], 5, eos_token_id=None)
    engine = started(base, OPTIONS, proofs=proofs.Proofs(subject, base.device))
    assert finish(engine, [make_row(adapter_of(base, base), [5, 6, 7], 5)]) == [expected]
    return "at an earlier start" in engine.reason


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next", "deepseek_v3"])
def test_the_second_start_skips_it_and_answers_alike(family):
    assert [is_skipped(family=family), is_skipped(family=family)] == [False, True]


def test_other_weights_or_other_code_are_probed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(proofs, "_SOURCE", tmp_path)
    is_skipped()
    assert not is_skipped("other weights")
    (tmp_path / "kernel.py").write_text("changed = True")
    assert not is_skipped()


def test_kernels_that_failed_are_not_trusted_next_time(monkeypatch):
    check = assembly.StartupProbe.check

    def only_plain_passes(probe, model):
        if "plain" not in model.kernels.name:
            raise UnsupportedError("it differs")
        return check(probe, model)

    monkeypatch.setattr(assembly.StartupProbe, "check", only_plain_passes)
    assert [is_skipped(), is_skipped()] == [False, False]
