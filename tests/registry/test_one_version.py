"""A name has one version on every replica, whenever that starts."""

import shutil
from contextlib import closing

import pytest

from serve_app.errors import LoadError, PassingError, SettingsError
from serve_app.registry import writer
from serve_app.registry.link import RegistryLink
from serve_app.registry.state_dir import StateDir
from tests.support import tiny
from tests.support.folders import WEIGHTS
from tests.support.ray_server import wait_for
from tests.support.replicas import answer


def retrain(folder, other):
    shutil.copyfile(other / WEIGHTS, folder / WEIGHTS)
    shutil.copyfile(other / "adapter_config.json", folder / "adapter_config.json")


@pytest.mark.parametrize("way", ["model", "adapters", "user_config"])
def test_a_later_replica_ignores_that_the_folder_was_overwritten(
    cluster, base, root, expected, way
):
    live = {"adapters": {"one": str(root / "one")}}
    model = root / "one" if way == "model" else base
    settings = live if way == "adapters" else {}
    user_config = live if way == "user_config" else None
    start = cluster.deploy(model, **settings)
    first = start(user_config)
    retrain(root / "one", root / "two")
    later = start(user_config)
    assert answer(later, "one") == answer(first, "one") == expected["one"]
    assert later.catalog.content_version("one") == first.catalog.content_version("one")

    redeployed = cluster.deploy(model, **settings)(user_config)
    assert answer(redeployed, "one") == expected["two"]
    assert answer(first, "one") == expected["one"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_later_replica_refuses_a_base_that_was_overwritten(
    cluster, base, tmp_path, monkeypatch, restarts
):
    folder = shutil.copytree(base, tmp_path / base.name)
    start = cluster.deploy(folder)
    start()
    if restarts:
        # An open question to the old registry is not broken off here, as Ray would.
        monkeypatch.setattr(writer, "_RECONNECT_S", 4)
        cluster.restart_the_registry()
    model = tiny.load_model(base)
    model.lm_head.weight.data[5, 5] += 1
    model.save_pretrained(folder)
    with pytest.raises(LoadError, match="base's files have changed"):
        start()


def test_an_update_is_known_to_a_replica_that_has_not_been_told(cluster, base, root, expected):
    start = cluster.deploy(base)
    first, second = start(), start()
    first.reconfigure({"adapters": {"new": str(root / "two")}, "aliases": {"prod": "new"}})
    assert answer(second, "new") == answer(second, "prod") == expected["two"]


def test_a_replica_starts_with_the_last_good_update(cluster, base, root, expected):
    start = cluster.deploy(base)
    first = start({"adapters": {"v1": str(root / "one")}, "aliases": {"prod": "v1"}})
    wrong = {"aliases": {"prod": "v9"}}
    with pytest.raises(SettingsError, match="'v9'"):
        first.reconfigure(wrong)
    later = start(wrong)
    assert answer(later, "prod") == expected["one"]
    assert "no adapter named 'v9'" in later.info().update_error


def test_a_registry_that_was_away_at_first_stops_no_start(tmp_path, monkeypatch):
    def away(*_):
        raise PassingError("The registry is away.")

    registry = writer.Registry(StateDir(str(tmp_path)))
    monkeypatch.setattr(registry, "watch", away)
    with closing(RegistryLink(registry, "release")) as link:
        with pytest.raises(PassingError, match="is away"):
            link.wait_for_the_table()
        monkeypatch.undo()
        wait_for(lambda: link.table.serial, "the table")
        link.wait_for_the_table()


def test_a_wrong_config_stops_a_start_that_has_no_good_one(cluster, base):
    with pytest.raises(SettingsError, match="'v9'"):
        cluster.deploy(base)({"aliases": {"prod": "v9"}})


def test_a_replica_that_was_slow_to_start_undoes_no_update(cluster, base, root, expected):
    old, new = ({"adapters": {"prod": str(root / name)}} for name in ("one", "two"))
    start = cluster.deploy(base)
    first = start(old)
    first.reconfigure(new)
    slow = start(old)
    assert answer(first, "prod") == answer(slow, "prod") == expected["two"]
    for host in (first, slow):
        host.reconfigure(old)
    assert answer(first, "prod") == answer(slow, "prod") == expected["one"]


def test_a_rollback_at_zero_replicas_takes_effect(cluster, base, root, expected):
    old, new = ({"adapters": {"prod": str(root / name)}} for name in ("one", "two"))
    start = cluster.deploy(base)
    first = start(old)
    first.reconfigure(new)
    first.close()
    wait_for(lambda: not cluster._registry._announcements.followers(), "it to leave")
    assert answer(start(old), "prod") == expected["one"]


def test_a_replica_that_cannot_load_what_another_published_says_so(
    cluster, base, root, monkeypatch
):
    def fail(*_, **__):
        raise LoadError("There is too little memory for it.")

    start = cluster.deploy(base)
    first, second = start(), start()
    monkeypatch.setattr(second.model.loader, "load", fail)
    update = {"adapters": {"new": str(root / "two")}}
    first.reconfigure(update)
    with pytest.raises(LoadError, match="too little memory"):
        second.reconfigure(update)
    assert "'new' cannot be loaded" in second.info().update_error
