"""The hub's cache, and commits."""

import shutil
from contextlib import closing
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
import tenacity

from serve_app.errors import Fault, LoadError, RequestError
from serve_app.files import download_cache, hub
from serve_app.files.locate import fetch, locate
from serve_app.files.resolve import resolve
from serve_app.findings import Code, RefusedError
from serve_app.runtime.host import ModelHost
from serve_app.serving.application import _resolve_for_all_replicas
from serve_app.settings import parse_settings
from tests.support.folders import config
from tests.support.hosting import hosting, request, tokens
from tests.support.replicas import PROMPT, Cluster, answer

GPT2 = "distilbert/distilgpt2"


@pytest.fixture(autouse=True)
def no_waits_between_tries(monkeypatch):
    monkeypatch.setattr(hub._ask_the_hub.retry, "wait", tenacity.wait_none())


def fail_with(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", fail)


def outage(status):
    response = httpx2.Response(status, request=httpx2.Request("GET", "http://127.0.0.1"))
    return huggingface_hub.errors.HfHubHTTPError(f"status {status}", response=response)


@pytest.mark.hub
@pytest.mark.parametrize("error", [None, httpx2.ConnectError("down"), outage(503)], ids=str)
def test_a_hub_id_that_was_served_once_needs_no_hub(tmp_path, monkeypatch, error):
    online = locate(GPT2)
    assert not (online.folder / "tf_model.h5").exists()
    if error:
        fail_with(monkeypatch, error)
    else:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    pinned = resolve(parse_settings({"model": GPT2})).model
    assert pinned.commit == online.folder.name
    assert [each.code for each in pinned.findings] == [Code.CACHED_REVISION] * bool(error)
    assert fetch(pinned).weight_files == locate(GPT2).weight_files == online.weight_files


@pytest.fixture
def cached(tmp_path, monkeypatch, base, adapters):
    """Offline, with a function that moves a repository's main branch to a folder's content."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def push(name, folder, commit):
        repository = tmp_path / f"models--team--{name}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(commit * 40)
        return shutil.copytree(folder, repository / "snapshots" / (commit * 40))

    return push


def test_a_later_replica_loads_the_commits_of_the_first(cached, base, adapters, references):
    cached("base", base, "a")
    config(base_model_name_or_path="team/base", revision="unsloth")(
        cached("mine", adapters["one"], "b")
    )
    cached("extra", adapters["two"], "c")
    settings = parse_settings({"model": "team/mine", "adapters": {"x": "team/extra"}})
    resolved = resolve(settings)
    for name in ("base", "mine", "extra"):
        cached(name, adapters["dora"], "d")
    with closing(ModelHost(settings, 0, resolved)) as host:
        assert tokens(host, request("one"), request("one", "x")) == [
            references[name].tokens("one") for name in ("one", "two")
        ]
        assert host.info().model_id == "team/mine"


def test_a_revision_that_is_not_there_is_quoted(cached, base):
    cached("base", base, "a")
    with pytest.raises(LoadError, match="revision 'v2'"):
        locate("team/base@v2")


def test_hub_adapters_load_on_first_use_if_a_pattern_allows_them(
    cached, base, adapters, references, tmp_path, monkeypatch
):
    cached("mine", adapters["one"], "a")
    cached("mine", adapters["two"], "b")
    (cached("broken", adapters["one"], "c") / "adapter_model.safetensors").write_text("")
    cached("full", base, "d")
    # A folder that is spelled like the hub id must not be what a request gets.
    shutil.copytree(adapters["dora"], tmp_path / "team" / "mine")
    monkeypatch.chdir(tmp_path)
    with hosting(base, hub_adapters=["team/*", "team/mine@a*"]) as host:
        assert host.info().adapter_names == []
        assert tokens(
            host, request("one", "team/mine"), request("one", f"team/mine@{'a' * 40}")
        ) == [references[name].tokens("one") for name in ("two", "one")]
        tokens(host, request("one", "team/mine"))
        assert (host.gauges()["adapter_loads"], len(host.info().adapter_names)) == (2, 2)
        for name, cause in (("broken", "is empty"), ("full", "should hold an adapter")):
            with pytest.raises(RequestError, match=cause) as caught:
                tokens(host, request("one", f"team/{name}"))
            assert str(tmp_path) not in caught.value.message
        assert host.info().broken_adapters == {}


@pytest.mark.parametrize("patterns", [[], ["team/*"], ["*/*"]])
def test_a_request_names_no_path_and_no_other_repository(cached, base, adapters, patterns):
    cached("mine", adapters["one"], "a")
    names = [adapters["one"], "team/../team/mine", "team/mine/", "./team/mine", "team/mine\n"]
    names += ["team/mine@main", "team/mine@refs/pr/1", "demo:ticket", "~/mine", "team/..", "../x"]
    names += {0: ["team/mine"], 1: ["other/mine"] * (patterns != ["*/*"])}[len(patterns)]
    with hosting(base, hub_adapters=patterns) as host:
        for name in names:
            with pytest.raises(RequestError, match="There is no adapter named"):
                tokens(host, request("one", str(name)))


def test_a_repository_that_the_hub_lacks_is_an_unknown_model(base, monkeypatch):
    response = outage(404).response
    fail_with(monkeypatch, huggingface_hub.errors.RepositoryNotFoundError("no", response=response))
    with hosting(base, hub_adapters="team/*") as host, pytest.raises(RequestError) as caught:
        tokens(host, request("one", "team/typo"))
    assert caught.value.fault is Fault.UNKNOWN_MODEL


class Mirror:
    """Stands in for the hub's two calls. Like some mirrors, it cannot list a tree."""

    def __init__(self, cache):
        self.commits = {}
        self.errors = []
        self.lookups = 0
        self._cache = cache

    def model_info(self, repository, revision, timeout):
        self.lookups += 1
        if self.errors:
            raise self.errors.pop()
        commit = revision if revision in self.commits else list(self.commits)[-1]
        siblings = [{"rfilename": file.name} for file in self.commits[commit].iterdir()]
        return huggingface_hub.ModelInfo(id=repository, sha=commit, siblings=siblings)

    def download(self, repository, file, revision, cache_dir):
        cache = cache_dir or self._cache
        folder = cache / f"models--{repository.replace('/', '--')}" / "snapshots" / revision
        folder.mkdir(parents=True, exist_ok=True)
        return shutil.copy(self.commits[revision] / file, folder / file)


@pytest.fixture
def mirror(tmp_path, monkeypatch, adapters):
    mirror = Mirror(tmp_path)
    mirror.commits["a" * 40] = Path(adapters["one"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "ours")
    )
    monkeypatch.setattr(hub, "HfApi", lambda: mirror)
    monkeypatch.setattr(hub, "hf_hub_download", mirror.download)
    return mirror


def test_a_busy_hub_is_asked_again_and_a_branch_only_once(mirror):
    mirror.errors = [outage(429), outage(503)]
    assert locate("team/mine").folder.name == "a" * 40
    assert mirror.lookups == 3


def test_a_commit_that_is_here_needs_no_valid_token(mirror):
    first = locate("team/mine")
    mirror.errors = [outage(401)]
    assert locate(f"team/mine@{'a' * 40}") == first
    assert mirror.lookups == 1


def test_an_outage_is_not_blamed_on_a_cache_that_holds_only_configs(mirror):
    locate("team/mine").weight_files[0].unlink()
    mirror.errors = [outage(429)] * 20
    with pytest.raises(hub.HubOutageError, match="429"):
        locate("team/mine")


def test_during_an_outage_a_hub_adapter_is_unavailable_and_not_broken(mirror, base):
    mirror.errors = [outage(503)] * 20
    with hosting(base, hub_adapters="team/*") as host, pytest.raises(RequestError) as caught:
        tokens(host, request("one", "team/mine"))
    assert caught.value.fault is Fault.UNAVAILABLE


def test_replicas_are_not_left_to_choose_a_commit(mirror, base):
    mirror.errors = [outage(503)] * 20
    with pytest.raises(RefusedError, match=r"503.*allow: \[unpinned_revision\]"):
        _resolve_for_all_replicas(parse_settings({"model": "team/mine"}))
    allowed = parse_settings({"model": "team/mine", "allow": "unpinned_revision"})
    assert _resolve_for_all_replicas(allowed) is None


@pytest.mark.parametrize("way", ["user_config", "hub_adapters"])
def test_a_later_replica_ignores_that_a_branch_has_moved(
    tmp_path, mirror, base, adapters, references, way
):
    name = "team/mine" if way == "hub_adapters" else "mine"
    user_config = {"adapters": {name: "team/mine"}} if way == "user_config" else None
    cluster = Cluster(tmp_path / "state")
    start = cluster.deploy(base, hub_adapters="team/*")
    try:
        first = answer(start(user_config), name)
        mirror.commits["b" * 40] = Path(adapters["two"])
        assert answer(start(user_config), name) == first == references["one"].tokens(PROMPT)
        redeployed = cluster.deploy(base, hub_adapters="team/*")(user_config)
        assert answer(redeployed, name) == references["two"].tokens(PROMPT)
    finally:
        cluster.stop()


def test_what_requests_download_is_bounded(tmp_path, mirror, base, adapters, monkeypatch):
    size = sum(file.stat().st_size for file in adapters["one"].glob("adapter_*"))
    monkeypatch.setenv(download_cache.CACHE_VARIABLE, str(2.5 * size / 1e9))
    monkeypatch.setattr(download_cache, "_IN_USE_FOR_S", -1)
    with hosting(base, hub_adapters="team/*") as host:
        answers = [tokens(host, request("one", f"team/a{number}")) for number in range(5)]
    assert answers == answers[:1] * 5
    assert len(list(tmp_path.rglob("adapter_model.safetensors"))) == 2
