"""Object storage, against rclone's S3 server on this machine."""

import logging
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from dataclasses import asdict

import pytest
import s3fs

from serve_app.errors import Fault, LoadError, RequestError, SettingsError
from serve_app.files import adapter_sources, buckets, download_cache
from serve_app.files.locate import locate
from serve_app.files.versions import content_version
from serve_app.messages import Load
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import hosting, request, tokens
from tests.support.ray_server import BIN, free_port, wait_for
from tests.support.replicas import Cluster, answer, load

RCLONE = shutil.which("rclone", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(not (RCLONE or os.environ.get("CI")), reason="needs rclone")
KEY, SECRET = "key-of-the-test", "secret-of-the-test"
PROMPT = tiny.PROMPTS[0]


@pytest.fixture
def store(tmp_path, base, adapters, monkeypatch):
    """Its `folder` is the bucket `models`."""
    folder = tmp_path / "store" / "models"
    shutil.copytree(base, folder / base.name)
    for name, source in adapters.items():
        shutil.copytree(source, folder / "adapters" / name)
    port = free_port()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache")
    )
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    options = ["--addr", f"127.0.0.1:{port}", "--auth-key", f"{KEY},{SECRET}"]
    command = [RCLONE, "serve", "s3", folder.parent, *options, "--dir-cache-time", "0"]

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        server.folder = folder
        wait_for(is_up, "the S3 server")
        yield server
        server.kill()


def test_every_setting_takes_a_bucket_and_an_outage_spares_what_is_loaded(
    store, base, adapters, references, caplog
):
    caplog.set_level(logging.INFO)
    settings = {
        "base_model": f"s3://models/{base.name}",
        "adapters": {"named": "s3://models/adapters/two/"},
        "adapter_dir": "s3://models/adapters",
        "load_roots": "s3://models/adapters",
    }
    with hosting("s3://models/adapters/one", **settings) as host:
        version = host.changes.load(Load("policy", "s3://models/adapters/two", True))
        assert version == content_version(locate(str(adapters["two"])))
        for outside in ("s3://models/adapters/../adapters/two", "s3://models/adapters-2/two"):
            with pytest.raises(RequestError, match="load_roots"):
                host.changes.load(Load("policy", outside, True))
        with pytest.raises(RequestError, match="no adapter named"):
            tokens(host, request(PROMPT, "absent"))
        served = {None: "one", "named": "two", "dora": "dora", "policy": "two"}
        for is_down in (False, True):
            if is_down:
                store.kill()
                store.wait()
            for name, source in served.items():
                assert tokens(host, request(PROMPT, name)) == [references[source].tokens(PROMPT)]
        with pytest.raises(RequestError) as on_demand:
            tokens(host, request(PROMPT, "two"))
        with pytest.raises(RequestError) as by_request:
            host.changes.load(Load("policy", "s3://models/adapters/one", True))
        shown = str([asdict(host.info()), on_demand.value, by_request.value]) + caplog.text
    assert on_demand.value.fault is by_request.value.fault is Fault.UNAVAILABLE
    assert KEY not in shown
    assert SECRET not in shown


def test_a_folder_that_is_overwritten_is_served_anew(store, base, adapters, references):
    with hosting(base, adapter_dir="s3://models/adapters") as host:
        assert tokens(host, request(PROMPT, "one")) == [references["one"].tokens(PROMPT)]
        shutil.copytree(adapters["two"], store.folder / "adapters" / "one", dirs_exist_ok=True)
        expected = [references["two"].tokens(PROMPT)]
        wait_for(lambda: tokens(host, request(PROMPT, "one")) == expected, "the new weights")


def test_after_an_idle_time_the_first_answer_is_already_current(
    store, base, adapters, references, monkeypatch
):
    monkeypatch.setattr(adapter_sources, "_RELISTED_AFTER_S", 0)
    monkeypatch.setattr(adapter_sources, "_STALE_AFTER_S", 0)
    monkeypatch.setattr(adapter_sources, "_LISTING_AWAITED_S", 60)
    folder = store.folder / "adapters" / "one"
    with hosting(base, adapter_dir="s3://models/adapters") as host:
        tokens(host, request(PROMPT, "one"))
        (folder / "events.log").write_text("step 1")
        assert tokens(host, request(PROMPT, "one")) == [references["one"].tokens(PROMPT)]
        assert host.catalog.loads == 1

        shutil.copytree(adapters["two"], folder, dirs_exist_ok=True)
        assert tokens(host, request(PROMPT, "one")) == [references["two"].tokens(PROMPT)]
        shutil.rmtree(folder)
        with pytest.raises(RequestError, match="no adapter named"):
            tokens(host, request(PROMPT, "one"))


def test_a_file_that_changes_meanwhile_is_not_kept(store, tmp_path):
    listed = buckets.list_folder("s3://models/adapters/one")
    file = store.folder / "adapters" / "one" / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[::-1] + b"more")
    with pytest.raises(LoadError, match="changed while"):
        listed.download([file.name])
    assert not [each for each in (tmp_path / "cache").rglob("*") if each.is_file()]


def test_the_cache_is_bounded(store, tmp_path, monkeypatch):
    first = locate("s3://models/adapters/one")
    size = sum(file.stat().st_size for file in first.folder.iterdir())
    monkeypatch.setenv(download_cache.CACHE_VARIABLE, str(1.05 * size / 1e9))
    with pytest.raises(LoadError, match="no room"):  # the first may still be being read
        locate("s3://models/adapters/two")
    for entry in first.folder.parent.parent.iterdir():
        os.utime(entry, (0, 0))
    assert locate("s3://models/adapters/two").weight_files[0].exists()
    assert not first.weight_files[0].exists()


def test_a_new_log_or_checkpoint_does_not_fetch_the_weights_again(store):
    first = locate("s3://models/adapters/one")
    folder = store.folder / "adapters" / "one"
    (folder / "events.out.tfevents").write_text("step 1")
    shutil.copytree(store.folder / "adapters" / "two", folder / "checkpoint-1")
    second = locate("s3://models/adapters/one")
    assert second.weight_files[0].resolve() == first.weight_files[0].resolve()


def test_a_download_survives_a_passing_error(store, monkeypatch):
    errors = [ConnectionResetError(), OSError("SlowDown")]
    get_file = s3fs.S3FileSystem._get_file

    async def flaky(*arguments, **options):
        if errors:
            raise errors.pop()
        await get_file(*arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_file", flaky)
    s3fs.S3FileSystem.clear_instance_cache()
    assert locate("s3://models/adapters/one").weight_files[0].exists()
    assert not errors
    s3fs.S3FileSystem.clear_instance_cache()


def test_credentials(store, monkeypatch):
    with pytest.raises(SettingsError) as refused:
        parse_settings({"model": f"s3://{KEY}:{SECRET}@models/one"})
    assert SECRET not in str(refused.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(LoadError, match="Check the credentials"):
        locate("s3://models/adapters/one")


def test_state_dir_may_be_in_a_bucket(store, base, references):
    cluster = Cluster("s3://models/state")
    settings = {"load_roots": "s3://models/adapters"}
    try:
        host = cluster.deploy(base, **settings)()
        for name in ("one", "two"):
            load(host, "policy", f"s3://models/adapters/{name}")
        cluster.stop()
        shutil.rmtree(store.folder / "adapters")
        assert len(list(store.folder.glob("state/adapters/*"))) == 1
        host = cluster.deploy(base, **settings)()
        assert answer(host, "policy") == references["two"].tokens(PROMPT)
    finally:
        cluster.stop()


def test_a_newer_server_takes_over_a_state_dir_and_nothing_is_lost(store, base, references):
    older, newer = Cluster("s3://models/state"), Cluster("s3://models/state")
    settings = {"load_roots": "s3://models/adapters"}
    try:
        old = older.deploy(base, **settings)()
        load(old, "before", "s3://models/adapters/one")
        new = newer.deploy(base, **settings)()
        load(new, "after", "s3://models/adapters/two")
        with pytest.raises(RequestError, match="taken over"):
            load(old, "late", "s3://models/adapters/dora")
        assert answer(old, "before") == answer(new, "before") == references["one"].tokens(PROMPT)
        assert len(list(store.folder.glob("state/adapters/*"))) == 2
    finally:
        older.stop()
        newer.stop()
