"""A row that is alone runs through a compiled layer, and gets the tokens that PEFT gives it."""

import logging
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from serve_app.engine import assembly
from serve_app.engine.cpu import compiler, lone_row
from serve_app.engine.cpu.lone_layer import LoneLayer
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens
from tests.support.ray_server import wait_for

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="weights are packed only with AVX2"
)
COUNT = 70  # from the first block to the third, and past the window


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(lone_row, "FEWEST_LAYERS", 2)
    monkeypatch.setattr(lone_row, "_COMPILER_BYTES", 0)
    caplog.set_level(logging.INFO, "serve_app")


@pytest.fixture
def calls(monkeypatch):
    """Runs the layer's own Python in place of its compiled form, which takes a minute to make."""
    calls = []

    class Uncompiled:
        def __init__(self, shape):
            self.layer = LoneLayer(shape)

        def is_running(self):
            return False

        def stop(self):
            pass

        def load(self):
            return self.run

        def run(self, flat):
            calls.append(flat)
            return [self.layer(*flat)]

    monkeypatch.setattr(lone_row, "Compilation", Uncompiled)
    return calls


def fine_tune(folder, architecture="llama", **changes):
    base = tiny.save_model(folder / "base", architecture, **changes)
    return base, tiny.save_adapter(folder / "mine", base)


def set_merging(monkeypatch, merges):
    tuned = assembly.cpu_backend
    monkeypatch.setattr(assembly, "cpu_backend", lambda m: replace(tuned(m), merges=merges))


def status(host):
    return host.info().engine_reason.partition("; ")[2]


def alone(host, adapter=None):
    for layer in host.loader.continuous.runner.cache.layers:
        layer.keys.fill_(torch.nan)
        layer.values.fill_(torch.nan)
    [answer] = tokens(host, request("one", adapter, COUNT, ignore_eos=True))
    return answer


def expected(*folders):
    return tiny.Reference(*folders).tokens("one", COUNT, eos_token_id=None)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_is_compiled_once_in_the_background_and_gives_pefts_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "NICENESS", 0)  # the other tests leave no idle time
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)  # so that its loops are parallel
    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")
    sizes = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    base, adapter = fine_tune(tmp_path, "qwen3", attention_bias=True, **sizes)
    with hosting(adapter, dtype="float16") as host:
        assert status(host) == "compiling for a lone row"
        before = alone(host)
        wait_for(lambda: "compiling" not in status(host), "the compiler", 350)
        assert alone(host) == before == expected(base, adapter)
        assert status(host) == "a lone row runs compiled"

    monkeypatch.setenv("CXX", "no-compiler")
    with hosting(base, dtype="float16", compile=False) as host:
        uncompiled = alone(host)
    with hosting(base, dtype="float16") as host:
        assert alone(host) == uncompiled != before
        assert status(host) == "a lone row runs compiled"
        torch.set_default_dtype(torch.float16)  # as transformers does while it loads another model
        try:
            assert alone(host) == uncompiled
        finally:
            torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("llama", {"mlp_bias": True}), ("mistral", {}), ("qwen2", {}), ("qwen3", {"head_dim": 10})],
)
def test_the_layer_takes_only_lone_rows_of_its_adapter(tmp_path, calls, architecture, changes):
    base, adapter = fine_tune(tmp_path, architecture, **changes)
    with hosting(adapter) as host:
        assert alone(host) == expected(base, adapter)
        assert alone(host, "base") == expected(base)
        assert len(calls) == 2 * (COUNT - 1)
        rows = [request(p, count=20 * n) for n, p in enumerate(tiny.PROMPTS[:3], 1)]
        reference = tiny.Reference(base, adapter)
        answers = [reference.tokens(row.prompt, row.options.max_new_tokens) for row in rows]
        assert tokens(host, *rows) == answers


def test_a_long_row_goes_back_to_the_other_routines(monkeypatch, calls, base):
    monkeypatch.setattr(lone_row, "LONGEST_ROW", 40)
    with hosting(base) as host:
        assert alone(host) == expected(base)
    assert len(calls) == 2 * (40 - len(tiny.make_tokenizer().encode("one")))


def test_it_merges_for_itself_where_the_packed_weights_cannot(monkeypatch, calls, adapters, base):
    set_merging(monkeypatch, False)
    with hosting(adapters["one"]) as host:
        assert alone(host) == expected(base, adapters["one"])
        assert host.info().engine_reason.endswith("oneDNN); a lone row runs compiled")


def test_where_nothing_is_compiled(monkeypatch, tmp_path, calls, base, adapters):
    for model, settings in [
        (adapters["one"], {"compile": False}),
        (adapters["one"], {"tuning": False}),
        (adapters["dora"], {}),
        (base, {"adapters": {"one": adapters["one"]}}),
        (tiny.save_model(tmp_path / "gpt2", "gpt2"), {}),
        (tiny.save_model(tmp_path / "shallow", num_hidden_layers=1), {}),
    ]:
        with hosting(model, **settings) as host:
            assert status(host) == "", (model, settings)


def test_a_wrong_layer_is_dropped_before_it_gives_a_token(monkeypatch, calls, base, caplog):
    norm = LoneLayer._norm
    monkeypatch.setattr(LoneLayer, "_norm", lambda *arguments: 1.01 * norm(*arguments))
    with hosting(base) as host:
        assert alone(host) == expected(base)
        assert (len(calls), status(host)) == (2, "a lone row runs uncompiled")
    assert "its logits differ" in caplog.text


def test_a_token_at_the_start_does_not_prove_the_layer(monkeypatch, calls, base):
    """There, attention has one key to choose from, so a wrong query goes unseen."""
    attend = LoneLayer._attend
    monkeypatch.setattr(LoneLayer, "_attend", lambda self, q, *rest: attend(self, -q, *rest))
    with hosting(base) as host:
        assert tokens(host, request([5])) == [tiny.Reference(base).tokens([5])]
        assert (len(calls), status(host)) == (4, "a lone row runs uncompiled")


@pytest.mark.parametrize("merges", [True, False])
def test_an_adapter_too_faint_to_merge_is_not_compiled(monkeypatch, tmp_path, calls, base, merges):
    set_merging(monkeypatch, merges)
    with hosting(tiny.save_adapter(tmp_path, base, strength=1e-6), dtype="float16") as host:
        assert status(host) == ""


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("no compiler", "no-compiler is not installed"),
        ("no cache", "cache cannot be written to"),
        ("failure", "compiling failed: layer.cpp:1: error: no such header"),
        ("damaged library", "Delete it to have it compiled again"),
    ],
)
def test_it_serves_all_the_same(monkeypatch, tmp_path, base, caplog, trouble, cause):
    monkeypatch.setenv("CXX", "no-compiler" if trouble == "no compiler" else "sh")
    library = tmp_path / "cache" / "layer.so"
    monkeypatch.setattr(compiler, "library_path", lambda shape: library)
    if trouble == "no cache":
        library.parent.write_text("a file")
    if trouble == "damaged library":
        library.parent.mkdir()
        library.write_text("cut short")
    (tmp_path / "fail.py").write_text("exit('layer.cpp:1: error: no such header')")
    monkeypatch.setattr(compiler.compile_program, "__file__", str(tmp_path / "fail.py"))
    with hosting(base) as host:
        wait_for(lambda: "compiling" not in status(host), "the compiler")
        assert alone(host) == expected(base)
    assert cause in caplog.text


@pytest.mark.parametrize("ending", ["close", "the pipe that a killed replica drops"])
def test_the_compiler_ends_with_its_replica(monkeypatch, base, ending):
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.setattr(compiler, "NICENESS", 0)
    with hosting(base) as host:
        process = host.loader.continuous.runner.lone_row._compilation._process
        scratch = Path(process.args[-1])
        assert scratch.is_dir()
        if ending == "close":
            host.loader.close()
        else:
            process.stdin.close()
        assert (process.wait(120), scratch.exists()) == (-signal.SIGKILL, False)
