"""The parts of an endpoint for several teams that need no Ray."""

import json
import random
import resource
import signal
from contextlib import suppress

import pytest
import yaml
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.errors import RequestError, SettingsError
from serve_app.events import Start
from serve_app.serving.keys import Key, Keyring, digest_of
from serve_app.serving.observe.record import Record
from serve_app.serving.observe.usage import UsageLog
from serve_app.serving.resources import bases_in, replica_resources, why_not_all_start
from serve_app.serving.wire.queue import Queue
from serve_app.settings.endpoint import keys_with_user_config, parse_bases
from serve_app.settings.server import Limits
from tests.support.ray_server import application, wait_for

TWO = {"models": {"a": {"model": "x"}, "b": {"model": "y", "limits": {"max_retries": 0}}}}
HASH = digest_of(b"one")


def test_the_top_gives_defaults_key_by_key():
    bases = parse_bases(TWO | {"dtype": "float32", "limits": {"deadline_s": 5}})
    assert [(each.dtype, each.limits.deadline_s) for each in bases.values()] == [("float32", 5)] * 2
    assert [each.limits.max_retries for each in bases.values()] == [2, 0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"models": {"a:b": {"model": "x"}}}, "should match pattern"),
        ({"models": {"base": {"model": "x"}}}, "is reserved"),
        ({"models": {"a": {"modle": "x"}}}, "models.a.*Did you mean 'model'"),
        ({"models": {"a": {"model": "x", "auth": "none"}}}, "auth must be the same for all"),
        ({"keys": {"k": {"sha256": HASH, "models": "team-*"}}}, "matches no base"),
        ({"keys": {"k": {"sha256": HASH, "models": "a", "admin": True}}}, "remove `models`"),
        ({"keys": {"k": {"sha256": HASH}, "l": {"sha256": HASH}}}, "has the same hash"),
        ({"keys": {"k": {"sha256": "ps-the-key-itself"}}}, "keys.k.sha256"),
    ],
)
def test_wrong_settings_name_their_cause(changes, cause):
    with pytest.raises(SettingsError, match=cause) as refused:
        parse_bases(TWO | changes)
    assert "the-key-itself" not in str(refused.value)


def test_default_resources_let_all_bases_start():
    args = {"models": {name: {"model": "x"} for name in "abc"}}
    laptop = [{"CPU": 2, "GPU": 1}]
    shares = replica_resources(parse_bases(args)["a"], laptop, bases_in(args))
    assert shares == {"num_cpus": 0.66, "num_gpus": 0.33}
    assert why_not_all_start(parse_bases(args), laptop, bases_in(args)) is None
    args["num_gpus"] = 1
    assert "need 3 GPUs" in why_not_all_start(parse_bases(args), laptop, bases_in(args))


def test_a_made_key_works_and_revoking_the_last_one_opens_nothing():
    first, _, entry = CliRunner().invoke(app, ["key", "team"]).stdout.split("\n", 2)
    key = first.split()[-1]
    bases = parse_bases({"model": "x"} | yaml.safe_load(entry))
    keyring = Keyring(bases[""])
    assert keyring.identify(key).name == "team"
    keyring.replace(keys_with_user_config(bases, {"keys": {"team": None}}))
    for given in (key, None):
        with pytest.raises(RequestError, match="missing or wrong"):
            keyring.identify(given)


def test_a_request_is_never_ahead_of_its_key():
    assert [Key(priority=2).granted(each) for each in (None, -5, 7)] == [2, 2, 7]
    assert Key().granted(-5) == -5


def test_check_takes_a_base_by_its_name(tmp_path, base, adapters):
    models = {"plain": {"model": str(base)}, "tuned": {"model": str(adapters["one"])}}
    config = {"applications": [application("llm", {"models": models})]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))

    def check(*names):
        arguments = ["check", *names, "--config", str(tmp_path / "c.yaml"), "--json"]
        return CliRunner().invoke(app, arguments).stdout

    assert json.loads(check("tuned"))["adapters"][0]["name"] == "one"
    assert "Name one of plain, tuned" in check("other")
    assert "takes one base" in check()


@pytest.mark.parametrize("seed", range(20))
def test_no_bulk_request_and_no_key_takes_the_whole_queue(seed):
    draws = random.Random(seed)
    keys = ["a", "b", "c"] if seed % 2 else [""]
    queue = Queue(Limits())
    places = []
    for _ in range(200):
        if places and draws.random() < 0.3:
            places.pop(draws.randrange(len(places))).close()
        if len(places) < 30:
            with suppress(RequestError):  # a key that has more than its share
                places.append(queue.enter(draws.choice(keys), rows=2048))
        while places and places[-1].take():
            pass
        assert queue.rows == sum(each.held for each in places)
        queue.enter("d" if seed % 2 else "").close()
    if seed % 2:
        with pytest.raises(RequestError, match="queue is full"):
            places += [queue.enter("a") for _ in range(512)]
        queue.enter("d")


def test_a_full_disk_loses_no_record_and_leaves_no_half_line(tmp_path, caplog):
    reports = []
    log = UsageLog(str(tmp_path), reports.append)
    facts = {"key": "k", "base": "", "outcome": "ok", "seconds": 1, "prompt_tokens": 3}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        for number in range(5):
            log.add(Record(request_id=str(number), start=Start("m", 3, None), **facts))
        wait_for(lambda: any(reports), "the report")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    log.close()
    [file] = tmp_path.iterdir()
    assert [json.loads(each)["request_id"] for each in file.read_text().splitlines()] == [*"01234"]
    assert reports[-1] == 0
    assert "cannot be written" in caplog.text
