import shutil
import threading

import pytest

from serve_app.errors import Fault, RequestError
from serve_app.messages import Grammar
from serve_app.runtime import described
from tests.support import tiny
from tests.support.hosting import Watcher, hosting, request, tokens

PROMPT = "the river"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "adapters").mkdir()
    return tmp_path / "adapters"


@pytest.fixture
def host(base, root):
    with hosting(base, adapter_dir=root, max_cached_adapters=2) as host:
        yield host


def test_a_folder_is_served_once_it_is_there_and_until_it_is_gone(host, root, adapters, references):
    with pytest.raises(RequestError, match="no adapter named 'new'"):
        tokens(host, request(PROMPT, "new"))
    shutil.copytree(adapters["one"], root / "new")
    assert host.info().adapter_names == ["new"]
    assert tokens(host, request(PROMPT, "new")) == [references["one"].tokens(PROMPT)]
    shutil.rmtree(root / "new")
    with pytest.raises(RequestError, match="no adapter named 'new'"):
        tokens(host, request(PROMPT, "new"))


def test_new_weights_take_effect_while_a_row_finishes_on_the_old(host, root, adapters, references):
    shutil.copytree(adapters["one"], root / "live")
    (root / "live" / "latest-run").symlink_to("gone")
    watcher, old = Watcher(host), request(PROMPT, "live", 300, ignore_eos=True)
    watcher.submit(old)
    watcher.wait_for_start(old)
    shutil.copytree(adapters["two"], root / "live", dirs_exist_ok=True)
    assert tokens(host, request(PROMPT, "live")) == [references["two"].tokens(PROMPT)]
    assert watcher.outcome(old) == references["one"].tokens(PROMPT, 300, eos_token_id=None)


def test_the_cache_is_bounded(host, root, adapters, references):
    names = {f"{kind}{index}": kind for index in range(3) for kind in adapters}
    for name, kind in names.items():
        shutil.copytree(adapters[kind], root / name)
    expected = [references[kind].tokens(PROMPT) for kind in names.values()]
    assert tokens(host, *(request(PROMPT, name) for name in names)) == expected
    assert len(host.info().adapters) == 2


def test_loading_does_not_hold_up_other_rows(host, root, adapters, references, monkeypatch):
    shutil.copytree(adapters["one"], root / "slow")
    read, go_on = described.read_adapter, threading.Event()
    monkeypatch.setattr(described, "read_adapter", lambda *given: go_on.wait(60) and read(*given))
    watcher, slow, quick = Watcher(host), request(PROMPT, "slow"), request(PROMPT)
    watcher.submit(slow, quick)
    assert watcher.outcome(quick) == references["base"].tokens(PROMPT)
    assert not watcher.of(slow)
    go_on.set()
    assert watcher.outcome(slow) == references["one"].tokens(PROMPT)


def test_a_half_copied_folder_fails_only_until_it_is_whole(host, root, adapters, references):
    weights = shutil.copytree(adapters["one"], root / "half") / "adapter_model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(RequestError, match="partly copied") as caught:
        tokens(host, request(PROMPT, "half"))
    assert str(root) not in caught.value.message
    weights.write_bytes(whole)
    assert tokens(host, request(PROMPT, "half")) == [references["one"].tokens(PROMPT)]


def test_a_name_never_leads_outside(host, root, adapters):
    outside = shutil.copytree(adapters["one"], root.parent / "outside")
    (root / "link").symlink_to(outside)
    for name in ("../outside", str(outside), "..", ".", "link", "..\\outside", "a\0b", "x" * 5000):
        with pytest.raises(RequestError) as caught:
            tokens(host, request(PROMPT, name))
        assert caught.value.fault is Fault.UNKNOWN_MODEL


def test_info_forgets_deleted_adapters_and_names_broken_ones(host, root, adapters):
    for name in ("good", "gone", "cut", "misfit"):
        shutil.copytree(adapters["one"], root / name)
    (root / "cut" / "adapter_model.safetensors").write_bytes(b"half")
    shutil.copy(adapters["two"] / "adapter_config.json", root / "misfit")
    tokens(host, request(PROMPT, "good"), request(PROMPT, "gone"))
    with pytest.raises(RequestError, match="does not fit"):
        tokens(host, request(PROMPT, "misfit"))
    shutil.rmtree(root / "gone")
    info = host.info()
    assert info.adapter_names == [each.name for each in info.adapters] == ["good"]
    assert "damaged" in info.broken_adapters["cut"]
    assert "does not fit" in info.broken_adapters["misfit"]
    assert str(root) not in str(info.broken_adapters)
    shutil.copytree(adapters["one"], root / "misfit", dirs_exist_ok=True)
    assert host.info().adapter_names == ["good", "misfit"]


def test_a_shadowed_folder_is_warned_of(base, root, adapters, caplog):
    shutil.copytree(adapters["one"], root / "same")
    with hosting(base, adapter_dir=root, adapters={"same": adapters["two"]}):
        assert "The folder 'same' in `adapter_dir` is not served" in caplog.text


def test_rows_of_a_loading_adapter_hold_up_no_other(host, root, adapters, references, monkeypatch):
    for name in ("slow", "other"):
        shutil.copytree(adapters["one"], root / name)
    read, go_on = described.read_adapter, threading.Event()
    monkeypatch.setattr(
        described,
        "read_adapter",
        lambda a, *rest: (a.name != "slow" or go_on.wait(60)) and read(a, *rest),
    )
    watcher, many = Watcher(host), [request(PROMPT, "slow") for _ in range(20)]
    watcher.submit(*many)
    others = request(PROMPT, "other"), request(PROMPT, grammar=Grammar("regex", "a"))
    assert tokens(host, *others)[0] == references["one"].tokens(PROMPT)
    assert not watcher.events
    go_on.set()
    assert [watcher.outcome(row) for row in many] == [references["one"].tokens(PROMPT)] * 20


def test_tokenizing_loads_no_adapter(host, root, adapters):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<label>"])
    tokenizer.save_pretrained(shutil.copytree(adapters["one"], root / "mine"))
    assert host.tokenizers.encode("<label>", "mine") == tokenizer.encode("<label>")
    assert host.tokenizers.detokenize([320], "mine") == "<label>"
    assert host.gauges()["adapter_loads"] == 0


def test_a_log_that_grows_is_no_new_version(host, root, adapters):
    folder = shutil.copytree(adapters["one"], root / "training")
    for line in range(3):
        (folder / "trainer_log.jsonl").write_text("{}\n" * line)
        tokens(host, request(PROMPT, "training"))
    assert host.gauges()["adapter_loads"] == 1


def test_a_file_that_lands_during_a_load_reaches_no_other_adapter(
    host, root, adapters, references, monkeypatch
):
    late = shutil.copytree(adapters["one"], root / "late")
    shutil.copytree(adapters["one"], root / "plain")
    read = described.read_adapter

    def read_while_it_is_copied(*given):
        saved = read(*given)
        if not (late / "generation_config.json").exists():
            (late / "generation_config.json").write_text('{"repetition_penalty": 5.0}')
        return saved

    monkeypatch.setattr(described, "read_adapter", read_while_it_is_copied)
    penalized = references["one"].tokens(PROMPT, repetition_penalty=5.0)
    assert tokens(host, request(PROMPT, "late")) == [penalized]
    assert tokens(host, request(PROMPT, "plain")) == [references["one"].tokens(PROMPT)]
