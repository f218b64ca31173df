"""What was acknowledged outlives the server."""

import shutil
from pathlib import Path

import pytest

from serve_app.errors import LoadError, RequestError
from serve_app.registry import state_dir, writer
from serve_app.registry.state_dir import StateDir, state_place
from tests.support import tiny
from tests.support.replicas import PROMPT, answer, load

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(autouse=True)
def no_wait_for_replicas_to_reconnect(monkeypatch):
    monkeypatch.setattr(writer, "_RECONNECT_S", 0)


def archives_in(cluster):
    return len(list((cluster.state_dir / "adapters").iterdir()))


@pytest.mark.parametrize("restarts", [False, True])
def test_loads_and_aliases_outlive_a_release_and_a_restart(cluster, base, root, expected, restarts):
    host = cluster.deploy(base, load_roots=[root])()
    version = load(host, "keep", root / "two")
    load(host, "gone", root / "dora")
    host.changes.unload("gone")
    host.changes.set_alias("prod", {"keep": 1})
    shutil.rmtree(root / "two")
    if restarts:
        cluster.stop()
    host = cluster.deploy(root / "one", load_roots=[root])()
    assert answer(host, "keep") == answer(host, "prod") == expected["two"]
    assert host.catalog.content_version("keep") == version
    assert host.info().adapter_names == ["one", "keep"]


def test_a_new_run_may_reuse_a_restored_name_once(cluster, base, root, expected):
    load(cluster.deploy(base, load_roots=[root])(), "policy-v1", root / "one")
    cluster.stop()
    host = cluster.deploy(base, load_roots=[root])()
    load(host, "policy-v1", root / "two", replaces=False)
    with pytest.raises(RequestError, match="already been loaded"):
        load(host, "policy-v1", root / "one", replaces=False)
    assert answer(host, "policy-v1") == expected["two"]


def test_what_is_no_longer_under_load_roots_is_kept_and_not_served(cluster, base, root, expected):
    load(cluster.deploy(base, load_roots=[root])(), "policy", root / "one")
    cluster.stop()
    host = cluster.deploy(base, load_roots=[root / "two"])()
    load(host, "other", root / "two")
    assert host.info().adapter_names == ["other"]
    with pytest.raises(RequestError, match="no adapter named 'policy'"):
        answer(host, "policy")
    cluster.stop()
    assert answer(cluster.deploy(base, load_roots=[root])(), "policy") == expected["one"]


def test_files_that_no_name_needs_are_pruned(cluster, base, root):
    host = cluster.deploy(base, load_roots=[root])()
    load(host, "policy", root / "one")
    (cluster.state_dir / "adapters" / "left-by-a-crash.zip.partial").write_bytes(b"half")
    for name in ("two", "dora"):
        load(host, "policy", root / name)
        assert archives_in(cluster) == 1
    host.changes.unload("policy")
    assert archives_in(cluster) == 0


def test_a_load_that_cannot_be_stored_is_not_acknowledged(cluster, base, root, expected):
    host = cluster.deploy(base, load_roots=[root])()
    load(host, "policy", root / "one")
    in_the_way = cluster.state_dir / "requested.json.partial"
    in_the_way.mkdir()
    with pytest.raises(RequestError, match="`state_dir` cannot be written"):
        load(host, "policy", root / "two")
    assert answer(host, "policy") == expected["one"]
    cluster.stop()
    assert answer(cluster.deploy(base, load_roots=[root])(), "policy") == expected["one"]


def test_format_1_opens(cluster, base, tmp_path):
    shutil.copytree(FORMAT_1, cluster.state_dir)
    [archive] = cluster.state_dir.glob("adapters/*")
    shutil.unpack_archive(archive, tmp_path / "unpacked")
    reference = tiny.Reference(base, tmp_path / "unpacked").tokens(PROMPT)
    assert reference != tiny.Reference(base).tokens(PROMPT)
    host = cluster.deploy(base, load_roots=["/runs"])()
    assert answer(host, "policy") == answer(host, "prod") == reference


@pytest.mark.parametrize("content", ['{"format": 2}', '{"format": 1, "adap'])
def test_a_table_that_cannot_be_read_is_left_as_it_is(cluster, base, content):
    cluster.state_dir.mkdir()
    (cluster.state_dir / "requested.json").write_text(content)
    with pytest.raises(LoadError, match="damaged, or is from a later"):
        cluster.deploy(base)
    assert (cluster.state_dir / "requested.json").read_text() == content


def test_two_servers_cannot_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(state_dir, "_LOCK_WAIT_S", 0)
    first = StateDir(str(tmp_path))
    with pytest.raises(LoadError, match="Another server"):
        StateDir(str(tmp_path))
    first.close()
    StateDir(str(tmp_path)).close()


def test_each_application_and_base_has_a_place_that_never_moves():
    assert state_place("/state/", "llm", "team/base") == "/state/llm-base-f224ff2cc7cc"
    others = [("llm", "other/base"), ("../llm", "team/base")]
    places = {state_place("/state", *each) for each in others}
    assert [Path(place).parent for place in places] == [Path("/state")] * 2


def test_a_write_that_fails_after_it_has_landed_loses_nothing(
    cluster, base, root, expected, monkeypatch
):
    host = cluster.deploy(base, load_roots=[root])()
    load(host, "policy", root / "one")
    write = state_dir._write_durably

    def write_and_fail(file, content):
        write(file, content)
        if file.name == "requested.json":
            raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(state_dir, "_write_durably", write_and_fail)
        with pytest.raises(RequestError, match="cannot be written"):
            load(host, "policy", root / "two")
    host.reconfigure({"aliases": {"plain": "base"}})
    cluster.stop()
    assert answer(cluster.deploy(base, load_roots=[root])(), "policy") == expected["one"]


def test_a_file_that_cannot_be_pruned_fails_no_load(cluster, base, root, expected, monkeypatch):
    def refuse(*_):
        raise PermissionError

    host = cluster.deploy(base, load_roots=[root])()
    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.rm_file", refuse)
    for name in ("one", "two"):
        load(host, "policy", root / name)
    assert (answer(host, "policy"), archives_in(cluster)) == (expected["two"], 2)


def test_an_alias_whose_adapter_a_redeploy_removed_is_reported(cluster, base, root, caplog):
    host = cluster.deploy(base, load_roots=[root], adapters={"v2": root / "two"})()
    host.changes.set_alias("prod", {"v2": 1})
    cluster.deploy(base, load_roots=[root])()
    assert "The alias 'prod' fails until it is moved" in caplog.text


def test_an_unload_spares_an_alias_of_the_release_that_is_being_replaced(cluster, base, root):
    old = cluster.deploy(base, load_roots=[root])()
    load(old, "policy", root / "one")
    old.reconfigure({"aliases": {"prod": "policy"}})
    with pytest.raises(RequestError, match="'prod' needs 'policy'"):
        cluster.deploy(base, load_roots=[root])().changes.unload("policy")
