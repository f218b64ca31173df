"""Files may be written over at any time. Each answer is that of the version that it names."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path

import pytest

from serve_app.errors import RequestError
from serve_app.files.locate import locate
from serve_app.files.versions import content_version
from serve_app.runtime.catalog import folders as folder_adapters
from tests.support import tiny
from tests.support.folders import WEIGHTS
from tests.support.hosting import hosting, request, tokens
from tests.support.ray_server import wait_for

PROMPT = "the river"


@pytest.mark.parametrize(
    "settings", [{}, {"tuning": False}, {"engine": "padded"}, {"quantization": "4bit"}], ids=str
)
def test_a_loaded_model_no_longer_needs_its_files(tmp_path, base, adapters, settings):
    folder = shutil.copytree(base, tmp_path / base.name)
    late = shutil.copytree(adapters["dora"], tmp_path / "adapters" / "late")
    asked = [request(PROMPT), request(PROMPT, "late")]
    with hosting(base, adapters={"late": late}, **settings) as host:
        expected = tokens(host, *asked)
    with hosting(folder, adapter_dir=late.parent, **settings) as host:
        assert str(folder) not in Path("/proc/self/maps").read_text()
        weights = folder / "model.safetensors"
        weights.write_bytes(bytes(weights.stat().st_size))
        assert tokens(host, *asked) == expected


def test_while_a_folder_is_half_written_its_last_good_version_answers(
    tmp_path, base, adapters, references, monkeypatch
):
    weights = shutil.copytree(adapters["one"], tmp_path / "live") / WEIGHTS
    with hosting(base, adapter_dir=tmp_path) as host:
        [first] = host.complete([request(PROMPT, "live")])
        weights.write_bytes(weights.read_bytes()[:-100])
        assert "live" in host.info().broken_adapters
        [meanwhile] = host.complete([request(PROMPT, "live")])
        assert meanwhile.text == references["one"].text(PROMPT)
        assert meanwhile.start.version == first.start.version

        monkeypatch.setattr(folder_adapters, "_HALF_WRITTEN_FOR_S", 0)
        with pytest.raises(RequestError, match="partly copied"):
            tokens(host, request(PROMPT, "live"))


def test_sixteen_clients_while_an_adapter_is_overwritten_again_and_again(tmp_path, base):
    folders = [tiny.save_adapter(tmp_path / str(seed), base, seed=seed) for seed in range(3)]
    expected = {
        content_version(locate(str(folder))): tiny.Reference(base, folder).text(PROMPT)
        for folder in folders
    }
    live = shutil.copytree(folders[0], tmp_path / "adapters" / "live")
    answers = []
    stop = threading.Event()

    def client():
        while not stop.is_set():
            [result] = host.complete([request(PROMPT, "live")])
            answers.append((result.start.version, result.text))

    def has_answered(version):
        return any(each.done() for each in clients) or answers[-1:] == [
            (version, expected[version])
        ]

    with hosting(base, adapter_dir=live.parent) as host, ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client) for _ in range(16)]
        try:
            wait_for(lambda: answers, "the first answer")
            for _, folder, version in zip(range(7), cycle(folders), cycle(expected)):
                for source in [*folders * 10, folder]:
                    shutil.copyfile(source / WEIGHTS, live / WEIGHTS)
                wait_for(lambda version=version: has_answered(version), "the new version")
        finally:
            stop.set()
    assert [each.exception() for each in clients] == [None] * 16
    assert set(answers) == set(expected.items())
