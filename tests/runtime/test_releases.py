"""Versions, aliases, and changing both while rows run."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from serve_app import EndpointHandler
from serve_app.errors import LoadError, SettingsError
from serve_app.files.locate import locate
from serve_app.files.resolve import resolve
from serve_app.files.versions import content_version
from serve_app.messages import ANYONE, Caller
from serve_app.protocols import model_cards
from serve_app.runtime.catalog import folders
from serve_app.runtime.catalog.names import choose_side
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.folders import CONFIG, WEIGHTS, config, edit_json
from tests.support.hosting import Watcher, hosting, request, tokens

USERS = [f"user {index}" for index in range(4000)]


def version(folder):
    return content_version(locate(str(folder)))


def answered_by(host, adapter=None, user=None):
    return host.complete([replace(request("one", adapter, 1), caller=Caller(user=user))])[
        0
    ].start.model


CHANGES = {
    "weights": lambda f: shutil.copy(f.parent / "other" / WEIGHTS, f),
    "config": config(lora_alpha=9),
    "chat template": lambda f: (f / "chat_template.jinja").write_text("{{ messages }}"),
    "generation config": lambda f: (f / "generation_config.json").write_text('{"top_k": 3}'),
    "tokenizer": lambda f: tiny.make_tokenizer().save_pretrained(f),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_version_follows_what_decides_the_answers(tmp_path, adapters, change):
    folder = shutil.copytree(adapters["one"], tmp_path / "renamed")
    shutil.copytree(adapters["two"], tmp_path / "other")
    for name in ("README.md", "trainer_state.json", "optimizer.pt", "tokenized.arrow"):
        (folder / name).write_text("{}")
    assert version(folder) == version(adapters["one"])
    CHANGES[change](folder)
    assert version(folder) != version(adapters["one"])


def test_a_full_models_version_follows_its_weights(tmp_path, base):
    model = tiny.load_model(shutil.copytree(base, tmp_path / "copy"))
    assert version(tmp_path / "copy") == version(base)
    model.lm_head.weight.data[5, 5] += 1
    model.save_pretrained(tmp_path / "tuned")
    shutil.copy(tmp_path / "tuned" / "model.safetensors", tmp_path / "copy")
    assert version(tmp_path / "copy") != version(base)


def test_users_are_split_by_weight_and_move_only_to_the_side_that_grows():
    def sides(**weights):
        return {user: choose_side("prod", weights, user) for user in USERS}

    before, after = sides(old=9, new=1), sides(new=5, old=5)
    assert Counter(before.values())["new"] / len(USERS) == pytest.approx(0.1, abs=0.015)
    assert Counter(after.values())["new"] / len(USERS) == pytest.approx(0.5, abs=0.025)
    assert all(after[user] == "new" for user in USERS if before[user] == "new")
    assert set(sides(old=1, new=0).values()) == {"old"}


def test_aliases(base, adapters, references):
    aliases = {"prod": "one", "canary": {"one": 1, "two": 1}, "default": "two", "bare": "default"}
    with EndpointHandler(base, num_gpus=0, adapters=adapters, aliases=aliases) as handler:
        host = handler.host
        assert tokens(host, request("one", "prod"), request("one"), request("one", "bare")) == [
            references[name].tokens("one") for name in ("one", "two", "base")
        ]
        by_user = [{answered_by(host, "canary", user) for _ in range(4)} for user in USERS[:12]]
        assert {frozenset(each) for each in by_user} == {frozenset({"one"}), frozenset({"two"})}
        # With no user, each request is drawn anew, and its rows stay together.
        payload = {"inputs": ["one"] * 4, "adapter_id": "canary", "max_new_tokens": 3}
        replies = [{row["generated_text"] for row in handler(payload)} for _ in range(40)]
        assert ({len(each) for each in replies}, len(set.union(*replies))) == ({1}, 2)
        cards = {card["id"]: card for card in model_cards.cards(host.info(), ANYONE, 0)}
    assert cards["prod"]["version"] == cards["one"]["version"] == version(adapters["one"])
    assert cards["bare"]["version"] == version(base)
    assert (cards["canary"]["version"], cards["canary"]["alias_of"]) == (
        None,
        {"one": 0.5, "two": 0.5},
    )


@pytest.mark.parametrize(
    ("aliases", "message"),
    [
        ({"prod": "onee"}, "`aliases.prod`.*Did you mean 'one'"),
        ({"one": "base"}, "name of `model`"),
    ],
)
def test_an_alias_that_cannot_work_stops_the_start(adapters, aliases, message):
    with pytest.raises(SettingsError, match=message):
        EndpointHandler(adapters["one"], num_gpus=0, aliases=aliases)


def test_an_update_spares_rows_in_flight_and_adapters_that_stay(slow_base, adapters, references):
    settings = {"adapters": {"v1": adapters["one"]}, "aliases": {"prod": "v1"}}
    with hosting(slow_base, trust_remote_code=True, **settings) as host:
        [first] = host.catalog.loaded()
        host.reconfigure({"adapters": {"v2": str(adapters["two"])}, "aliases": {"prod": "v2"}})
        assert tokens(host, request("one", "prod")) == [references["two"].tokens("one")]

        watcher, row = Watcher(host), request("the river", "prod", 60, ignore_eos=True)
        watcher.submit(row)
        watcher.wait_for_start(row)
        host.reconfigure({})
        assert host.rows == 1
        assert (answered_by(host, "prod"), host.catalog.loaded()) == ("v1", [first])
        assert watcher.outcome(row) == references["two"].tokens("the river", 60, eos_token_id=-1)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"aliases": {"prod": "v9"}}, "no adapter named 'v9'"),
        ({"aliases": {"prod": "broken"}}, "'broken' cannot be loaded"),
        ({"alias": {}}, "Did you mean 'aliases'"),
        ({"aliases": ["v2"]}, "`aliases`"),
        ({"adapters": {"v3": "/no/such/place"}, "aliases": {"prod": "v2"}}, "does not exist"),
        ("prod: v2", "should be an object"),
    ],
)
def test_a_bad_update_changes_nothing_and_says_why(tmp_path, base, adapters, update, message):
    shutil.copytree(adapters["two"], tmp_path / "v2")
    (tmp_path / "broken").mkdir()
    with hosting(base, adapter_dir=tmp_path, aliases={"prod": "base"}) as host:
        host.reconfigure({"adapters": {"v1": str(adapters["one"])}, "aliases": {"prod": "v1"}})
        with pytest.raises((SettingsError, LoadError), match=message) as caught:
            host.reconfigure(update)
        assert (answered_by(host, "prod"), host.gauges()["update_failed"]) == ("v1", 1)
        assert host.info().update_error == str(caught.value).replace("/no/such/", "")
        host.reconfigure({"aliases": {"prod": "v2"}})
        assert (host.info().update_error, host.gauges()["adapter_loads"]) == (None, 1)
        assert answered_by(host, "prod") == "v2"


def test_a_new_replica_needs_nothing_that_user_config_has_replaced(tmp_path, base, adapters):
    old = shutil.copytree(adapters["two"], tmp_path / "old")
    settings = parse_settings(
        {"model": base, "adapters": {"mine": old}, "aliases": {"prod": "gone"}}
    )
    resolved = resolve(settings)
    shutil.rmtree(old)
    with closing(ModelHost(settings, 0, resolved, awaits_user_config=True)) as host:
        host.reconfigure({"adapters": {"mine": str(adapters["one"])}, "aliases": {"prod": "mine"}})
        assert answered_by(host, "prod") == "mine"


def test_while_an_update_loads_old_names_answer_and_new_ones_wait(base, adapters, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    with hosting(base, aliases={"prod": "base"}) as host, ThreadPoolExecutor() as pool:
        load = host.model.loader.load

        def slow_load(*arguments, **options):
            began.set()
            may_end.wait(60)
            return load(*arguments, **options)

        monkeypatch.setattr(host.model.loader, "load", slow_load)
        update = {"adapters": {"new": str(adapters["one"])}, "aliases": {"prod": "new"}}
        pool.submit(host.reconfigure, update)
        assert began.wait(60)
        watcher, waits = Watcher(host), request("one", "new", 1)
        watcher.submit(waits)
        assert answered_by(host, "prod") == "tiny-llama"
        may_end.set()
        watcher.wait_for_start(waits)
        assert (watcher.of(waits)[0].start.model, answered_by(host, "prod")) == ("new", "new")


def test_a_side_that_fails_to_load_is_named(tmp_path, base, adapters, monkeypatch):
    monkeypatch.setattr(folders, "_HALF_WRITTEN_FOR_S", 0)
    folder = shutil.copytree(adapters["one"], tmp_path / "canary")
    with hosting(base, adapter_dir=tmp_path, aliases={"prod": "canary"}) as host:
        (folder / WEIGHTS).write_text("")
        watcher, row = Watcher(host), request("one", "prod")
        watcher.submit(row)
        assert "cannot be loaded" in watcher.outcome(row).message
        assert watcher.of(row)[0].start.model == "canary"


def test_a_later_replica_serves_the_checkpoint_of_the_first(tmp_path, adapters, references):
    shutil.copytree(adapters["one"], tmp_path / "checkpoint-1")
    settings = parse_settings({"model": tmp_path})
    resolved = resolve(settings)
    shutil.copytree(adapters["two"], tmp_path / "checkpoint-2")
    with closing(ModelHost(settings, 0, resolved)) as host:
        assert tokens(host, request("one")) == [references["one"].tokens("one")]


def test_a_version_covers_an_x_loras_experts(tmp_path, adapters):
    folder = shutil.copytree(adapters["one"], tmp_path / "router")
    edit_json(folder / CONFIG, peft_type="XLORA", adapters={"0": "/training/expert"})
    versions = set()
    for name in ("one", "two"):
        shutil.copytree(adapters[name], folder / "0", dirs_exist_ok=True)
        versions.add(content_version(locate(str(folder))))
    assert len(versions) == 2
