"""The README's examples, run from an empty folder against a wheel that is built here."""

import json
import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest

from serve_app.serving.driver.controller import CONTROLLER_ENVIRONMENT
from tests.support import ROOT, tiny
from tests.support.ray_server import BIN, free_port, running, wait_for

pytestmark = pytest.mark.ray

README = (ROOT / "README.md").read_text()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which `serve_app` is the wheel's copy, and not this checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
        names = archive.namelist()
    assert "serve_app/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)
    env = {"PYTHONPATH": str(folder / "site")}
    where = [sys.executable, "-c", "import serve_app; print(serve_app.__file__)"]
    found = subprocess.check_output(where, env=os.environ | env, cwd=folder, text=True)
    assert found.startswith(env["PYTHONPATH"])
    return env


@pytest.fixture(scope="module")
def server(installed, tmp_path_factory):
    """The shipped config on a free port, as an editor on Windows would save it."""
    port, empty = free_port(), tmp_path_factory.mktemp("empty")
    config = (ROOT / "serve_config.yaml").read_text().replace("port: 8000", f"port: {port}")
    (empty / "serve_config.yaml").write_bytes(config.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [BIN / "serve", "run", "serve_config.yaml", "--address", "local"]
    with running(command, port, installed, empty) as server:
        server.wait_until_healthy()
        yield server


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def assert_is_nearly_greedy(command, answer):
    """Plain transformers finds each of the base's tokens about as likely as its best."""
    body = json.loads(shlex.split(command)[-1])
    base = tiny.Reference("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    chat = [{"role": "user", "content": body["inputs"]}]
    prompt = base.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    ids = base.tokenizer.encode(answer)
    logprobs = base.logprobs(prompt + ids)[-len(ids) :]
    assert len(ids) > 10
    assert (logprobs.amax(1) - logprobs[range(len(ids)), ids]).max() < 0.5


def test_the_curl_examples(server):
    examples = re.findall(
        r"^\$ (curl (?:.*\\\n)*.*)\n(.*)", "".join(blocks("console")), re.MULTILINE
    )
    assert len(examples) == 3
    answers = []
    for command, shown in examples:
        command = command.replace(":8000", f":{server.port}")
        answers.append(subprocess.check_output(command, shell=True, text=True))
        if "adapter_id" in command:
            assert answers[-1] == shown
        else:  # the base is unsure of its words, and each kind of CPU rounds in its own way
            assert_is_nearly_greedy(command, json.loads(answers[-1])[0]["generated_text"])
            assert_is_nearly_greedy(command, json.loads(shown)[0]["generated_text"])


def test_serves_processes_keep_the_pace_that_the_benchmark_gives_them(server):
    for title in ("ServeController", "ProxyActor", "llm:Ingress", "llm:Model"):
        [process] = server.replicas(f"::{title}") or server.replicas(title)
        assert process.environ().items() >= CONTROLLER_ENVIRONMENT.items(), title


def test_the_start_is_quiet_and_ends_with_a_line_that_runs(server):
    wait_for(lambda: "or open" in server.log, "the announcement")
    start = server.log.partition("or open")[0]
    of_serve = re.findall(r"\((?:ServeController|ProxyActor).*", start)
    of_serve = [line for line in of_serve if " INFO " in line or "WARN" in line.upper()]
    of_serve = [line for line in of_serve if "taken more than 30s" not in line]  # a busy machine
    assert len(of_serve) <= 3
    assert all(" INFO " in line for line in of_serve)
    assert f"or open {server.url}/playground" in server.log
    command = re.search(r"curl .*'", start)[0]
    assert json.loads(subprocess.check_output(command, shell=True))[0]["generated_text"]


def test_the_python_example(server, capsys):
    [code] = blocks("python")
    exec(code.replace(":8000", f":{server.port}"), {})
    assert capsys.readouterr().out.strip() == re.search(r"# (Dear .*)", code)[1]
