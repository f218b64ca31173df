"""Loads, unloads and aliases by request."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest

from serve_app.errors import Fault, RequestError, SettingsError
from serve_app.files.scratch import lock_folder, scratch_folder
from serve_app.messages import Load
from serve_app.registry import archives
from tests.support import tiny
from tests.support.hosting import request
from tests.support.replicas import PROMPT, answer, load


@pytest.fixture
def deploy(cluster, base, root, adapters):
    return partial(cluster.deploy, base, load_roots=[root], adapters={"fixed": adapters["one"]})


def test_every_replica_follows_without_the_trainers_files(deploy, root, expected):
    start = deploy()
    first, second = start(), start()
    for name in ("one", "dora", "two"):
        version = load(first, "policy", root / name)
        shutil.rmtree(root / name)
        for host in (second, first):
            [result] = host.complete([request(PROMPT, "policy")])
            assert [update.token.id for update in result.updates] == expected[name]
            assert result.start.version == version
    later = start()
    assert "policy" in later.info().adapter_names
    assert answer(later, "policy") == expected["two"]
    second.changes.unload("policy")
    with pytest.raises(RequestError, match="no adapter named 'policy'"):
        answer(first, "policy")


def test_a_load_that_is_refused_changes_nothing(deploy, root, tmp_path, adapters, expected):
    (root / "link").symlink_to(adapters["two"])
    shutil.copytree(root / "two", root / "inner")
    (root / "inner" / "adapter_model.safetensors").unlink()
    (root / "inner" / "adapter_model.safetensors").symlink_to(
        adapters["two"] / "adapter_model.safetensors"
    )
    shutil.copytree(root / "two", tmp_path / "root-beside")
    (root / "dora" / "adapter_model.safetensors").write_bytes(b"cut short")
    tiny.save_adapter(root / "other", tiny.save_model(tmp_path / "gpt2", "gpt2"))
    refusals = [
        (("policy", root / "link"), Fault.FORBIDDEN),
        (("policy", root / "inner"), Fault.FORBIDDEN),
        (("policy", root / ".." / "root-beside"), Fault.FORBIDDEN),
        (("policy", "org/name"), Fault.FORBIDDEN),
        (("policy", root / "gone"), Fault.NO_ROUTE),
        (("policy", root / "dora"), Fault.INVALID),
        (("policy", root / "other"), Fault.INVALID),
        (("policy", root / "two", False), Fault.INVALID),
        (("fixed", root / "two"), Fault.INVALID),
        (("base", root / "two"), Fault.INVALID),
    ]
    host = deploy(max_loaded_bytes=60_000)()
    load(host, "policy", root / "one")
    for arguments, fault in [*refusals, (("second", root / "one"), Fault.TOO_LARGE)]:
        with pytest.raises(RequestError) as refused:
            load(host, *arguments)
        assert refused.value.fault is fault, arguments
        assert str(tmp_path) not in refused.value.message
    assert answer(host, "policy") == expected["one"]


def test_a_slow_load_undoes_neither_a_later_load_nor_an_unload(deploy, root, expected):
    slow = Load("policy", str(root / "one"), replaces=True)
    host = deploy()()
    load(host, "policy", root / "two")
    with pytest.raises(RequestError, match="overtaken"):
        host.changes.load(slow)
    with pytest.raises(RequestError, match="deadline"):
        host.changes.load(replace(slow, name="other", asked_at=0))
    assert answer(host, "policy") == expected["two"]

    abandoned = Load("policy", str(root / "one"), replaces=True)
    host.changes.unload("policy")
    with pytest.raises(RequestError, match="overtaken"):
        host.changes.load(abandoned)
    with pytest.raises(RequestError, match="no adapter named 'policy'"):
        answer(host, "policy")
    assert [each.name for each in host.catalog.loaded()] == ["fixed"]


def test_user_config_does_not_take_over_a_loaded_name(deploy, root, expected):
    host = deploy()()
    load(host, "policy", root / "one")
    with pytest.raises(SettingsError, match="'policy' was loaded by request"):
        host.reconfigure({"adapters": {"policy": str(root / "two")}})
    assert answer(host, "policy") == expected["one"]
    with pytest.raises(RequestError, match="other weights"):
        host.changes.unload("fixed")


def test_loads_at_once_stay_within_the_limit(cluster, deploy, root):
    size = sum(file.stat().st_size for file in (root / "one").glob("adapter_*"))
    start = deploy(max_loaded_bytes=int(3.5 * size))
    hosts = [start(), start()]
    with ThreadPoolExecutor(8) as pool:
        loads = [pool.submit(load, hosts[i % 2], f"copy-{i}", root / "one") for i in range(8)]
    faults = [each.exception().fault for each in loads if each.exception()]
    assert faults == [Fault.TOO_LARGE] * 5
    assert len(hosts[0].catalog.names.requested) == 3


def test_an_alias_moves_on_every_replica(deploy, root, expected):
    start = deploy(aliases={"prod": "fixed"})
    first, second = start(), start()
    load(first, "v2", root / "two")
    first.changes.set_alias("prod", {"v2": 1})
    assert answer(second, "prod") == answer(start(), "prod") == expected["two"]
    second.changes.delete_alias("prod")
    assert answer(first, "prod") == expected["one"]


def test_a_new_config_for_an_alias_wins_over_an_older_request(deploy, root, expected):
    host = deploy(aliases={"prod": "fixed"})()
    load(host, "v2", root / "two")
    host.changes.set_alias("prod", {"v2": 1})
    host.reconfigure({"aliases": {"prod": "fixed", "other": "base"}})
    assert answer(host, "prod") == expected["two"]
    host.reconfigure({"aliases": {"prod": "base"}})
    assert answer(host, "prod") == expected["base"]


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("prod", {"fixd": 1}, "Did you mean 'fixed'"),
        ("fixed", {"base": 1}, "an adapter's name"),
        ("v2", {"base": 1}, "an adapter's name"),
        ("other", {"prod": 1}, "would name the alias 'prod'"),
    ],
)
def test_an_alias_that_cannot_work_is_refused(deploy, root, name, weights, message):
    host = deploy(aliases={"prod": "fixed"})()
    load(host, "v2", root / "two")
    with pytest.raises(RequestError, match=message):
        host.changes.set_alias(name, weights)
    assert host.catalog.names.aliases == {"prod": {"fixed": 1}}


@pytest.mark.parametrize("by_request", [False, True])
def test_an_aliass_adapter_cannot_be_unloaded(deploy, root, expected, by_request):
    start = deploy()
    host = start()
    load(host, "policy", root / "two")
    user_config = None if by_request else {"aliases": {"prod": "policy"}}
    if by_request:
        host.changes.set_alias("prod", {"policy": 1})
    host.reconfigure(user_config)
    with pytest.raises(RequestError, match="The alias 'prod' needs 'policy'"):
        host.changes.unload("policy")
    assert answer(start(user_config), "prod") == expected["two"]


def test_loaded_adapters_answer_while_the_registry_is_away(cluster, deploy, root, expected):
    host = deploy(adapter_dir=root, aliases={"prod": "fixed"})()
    load(host, "policy", root / "two")
    answer(host, "dora")
    cluster.is_reachable.clear()  # each call now hangs, as while Ray's head restarts
    for name, weights in {"policy": "two", "prod": "one", "dora": "dora", None: "base"}.items():
        assert answer(host, name) == expected[weights]
    assert "policy" in host.info().adapter_names


def test_a_cleaner_of_temporary_files_stops_no_load(deploy, root, expected):
    start = deploy()
    first, second = start(), start()
    shutil.rmtree(archives._own_folder()[0])
    load(first, "policy", root / "two")
    assert answer(second, "policy") == expected["two"]


def test_the_copies_of_a_killed_replica_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    of_the_living = scratch_folder("copies", "living")
    with lock_folder(of_the_living):
        of_the_killed = scratch_folder("copies", "killed")
        lock_folder(of_the_killed).close()
        scratch_folder("copies", "new")
        assert (of_the_living.exists(), of_the_killed.exists()) == (True, False)
