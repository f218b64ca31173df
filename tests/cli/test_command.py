import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import httpx2
import pytest
import yaml
from typer.testing import CliRunner

from serve_app import __version__
from serve_app.cli import app
from serve_app.cli.options import gather
from serve_app.serving.driver.controller import CONTROLLER_OPTIONS
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.http import events, payload
from tests.support.ray_server import BIN, free_port, running, wait_for


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_help_imports_nothing_slow():
    code = "import sys, serve_app.cli; print(*{'torch', 'ray', 'pydantic'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
    assert all(word in invoke("--help").output for word in ("run", "check", "config"))


def test_version():
    assert invoke("--version").output == f"peft-serve {__version__}\n"


@pytest.mark.parametrize("as_chat", [True, False])
def test_check_proves_that_adapters_act(adapters, references, as_chat):
    flags = ["--json", "--prompt", "hi", *(["--set=text_as_chat=true"] if as_chat else [])]
    result = invoke("check", adapters["one"], "--adapter", f"d={adapters['dora']}", *flags)
    report = json.loads(result.stdout)
    one, dora = report["adapters"]
    assert (result.exit_code, report["kind"], report["model"]["base_model"]) == (
        0,
        "adapter",
        "tiny-llama",
    )
    assert (one["method"], one["rank"], one["tensors_applied"], one["engine"]) == (
        "LORA",
        4,
        28,
        "continuous",
    )
    assert (dora["method"], dora["engine"]) == ("DORA", "continuous")
    answers = [report["base_answer"], one["answer"], dora["answer"]]
    tokenizer, chat = references["base"].tokenizer, [{"role": "user", "content": "hi"}]
    inputs = tokenizer("hi", return_tensors="pt")
    other = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    if as_chat:
        inputs, other = other, inputs
    ids = inputs["input_ids"][0].tolist()
    assert answers == [references[name].text(ids, 40) for name in ("base", "one", "dora")]
    assert one["other_answer"] == references["one"].text(other["input_ids"][0].tolist(), 40)
    assert report["findings"] == []
    assert report["sent_as_chat"] == as_chat
    plain, adapted = (references[n].model(**inputs).logits[0, -1] for n in ("base", "one"))
    assert one["logit_difference"] == pytest.approx((plain - adapted).abs().max().item(), rel=1e-3)


def test_check_shows_a_classifiers_label(tmp_path, base):
    model = tiny.save_classifier(tmp_path, base)
    [report] = json.loads(invoke("check", tmp_path, "--json", "--prompt", "hi").stdout)["adapters"]
    assert report["labels"] == ["bad", "fine", "good"]
    assert report["answer"] == report["labels"][tiny.class_logits(model, "hi").argmax()]


def test_an_alias_on_the_command_line_keeps_its_name(base):
    result = invoke("config", base, "--set=aliases.prod-1.5={base: 9, default: 1}")
    args = yaml.safe_load(result.stdout)["applications"][0]["args"]
    assert args["aliases"] == {"prod-1.5": {"base": 9, "default": 1}}


def test_check_refuses_what_the_server_would(tmp_path, base):
    fresh = tiny.save_adapter(tmp_path / "[bold]fresh", base, strength=0)
    refused = invoke("check", fresh, "--json")
    report = json.loads(refused.stdout)
    assert refused.exit_code == 1
    assert report["ok"] is False
    assert [finding["code"] for finding in report["findings"]] == ["no_effect"]

    allowed = invoke("check", fresh, "--set=allow=no_effect")
    assert allowed.exit_code == 0
    assert "28 applied of 28 saved" in allowed.stdout
    assert "'[bold]fresh' changes nothing" in allowed.stdout


@pytest.mark.parametrize(
    ("setting", "key", "value"),
    [
        ("aliases.prod=1.10", "aliases", {"prod": {"1.10": 1}}),
        ("aliases.prod={1.10: 3, no: 1}", "aliases", {"prod": {"1.10": 3, "no": 1}}),
        ("checkpoint=010", "checkpoint", "010"),
        ("revision=1e3", "revision", "1e3"),
        (r"tokenizer=C:\new", "tokenizer", r"C:\new"),
        (r"system_prompt=See C:\\new\nthen", "system_prompt", "See C:\\new\nthen"),
        ("num_gpus=0.5", "num_gpus", 0.5),
        ("prefix_cache=true", "prefix_cache", True),
        ("max_total_tokens=null", "max_total_tokens", None),
    ],
)
def test_a_setting_is_read_by_its_own_type(setting, key, value):
    settings = parse_settings(gather("any", None, [setting], None, None, None))
    assert getattr(settings, key) == value


def test_a_key_that_is_given_twice_is_refused(base):
    result = invoke("config", base, "--dtype=float16", "--set=dtype=float32")
    assert "`dtype` is given twice" in result.stderr


def test_run_refuses_a_public_address_without_a_key(base, monkeypatch):
    monkeypatch.delenv("PEFT_SERVE_API_KEY", raising=False)
    result = invoke("run", base, "--host", "0.0.0.0")
    assert result.exit_code == 1
    assert "with no API key" in result.stderr


@pytest.mark.parametrize("command", ["check", "config", "run"])
def test_a_folder_that_cannot_be_served(tmp_path, command):
    result = invoke(command, tmp_path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "holds no weights" in result.stderr


def test_errors_as_json(tmp_path):
    result = invoke("check", tmp_path, "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)


def test_config_holds_the_settings_with_absolute_paths(adapters, monkeypatch):
    monkeypatch.chdir(adapters["one"].parent)
    settings = ["--set", r"prompt_template=Q: {inputs}\nA:", "--set", "generation.stop=[a, b]"]
    result = invoke("config", "one", "--adapter", "x=./two", "--port", 81, *settings)
    config = yaml.safe_load(result.stdout)
    assert config["http_options"] == {"host": "127.0.0.1", "port": 81}
    assert config["controller_options"] == CONTROLLER_OPTIONS
    assert parse_settings(config["applications"][0]["args"]) == parse_settings(
        {
            "model": adapters["one"],
            "adapters": {"x": adapters["two"]},
            "prompt_template": "Q: {inputs}\nA:",
            "generation": {"stop": ["a", "b"]},
        }
    )


def test_a_config_files_adapters_become_absolute_too(adapters, tmp_path, monkeypatch):
    monkeypatch.chdir(adapters["one"].parent)
    application = {"import_path": "serve_app:build"}
    application["args"] = {"model": "one", "adapters": {"x": "./two"}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    config = yaml.safe_load(invoke("config", "--config", tmp_path / "a.yaml").stdout)
    assert config["applications"][0]["args"]["adapters"] == {"x": str(adapters["two"])}


@pytest.mark.parametrize("text", ["###", "User:", "42"])
def test_text_settings_stay_text(base, text):
    result = invoke("config", base, f"--set=generation.stop={text}", f"--set=system-prompt={text}")
    args = yaml.safe_load(result.stdout)["applications"][0]["args"]
    assert (args["generation"]["stop"], args["system_prompt"]) == ([text], text)


@pytest.mark.ray
def test_run_refuses_more_than_this_machine_has(base):
    port = free_port()
    with running(
        [BIN / "peft-serve", "run", base, "--set=num_gpus=64", "--port", port], port
    ) as run:
        assert exit_code(run) == 1
        assert "`num_gpus` is 64, and this machine has" in run.log


def test_run_refuses_a_port_in_use(base):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = invoke("run", base, "--port", taken.getsockname()[1])
    assert result.exit_code == 1
    assert "already in use" in result.stderr


@pytest.mark.ray
def test_run_prints_a_curl_line_that_works_and_drains_on_sigterm(tmp_path, slow_base, adapters):
    port, folder = free_port(), shutil.copytree(adapters["one"], tmp_path / "mine")
    command = [BIN / "peft-serve", "run", folder, "--base-model", slow_base, "--port", port]
    command += ["--set=trust_remote_code=true"]
    key = {"PEFT_SERVE_API_KEY": "sesame"}
    with running(command, port, key) as server:
        curl = wait_for(lambda: re.search(r"curl .*\n", server.log), "the curl line")[0]
        stages = "Starting Ray.*Loading the weights.*Engine: continuous"
        wait_for(lambda: re.search(stages, server.log, re.DOTALL), "what it did while it started")
        assert b"generated_text" in subprocess.check_output(curl, shell=True, env=os.environ | key)
        assert httpx2.post(server.url, json=payload("hi")).status_code == 401
        logged = r"Request \S+: ok, 'mine', version [0-9a-f]{16}, \d+ tokens"
        wait_for(lambda: re.search(logged, server.log), "the request's line")
        assert "ServeReplica" not in server.log

        body = payload("hi", count=300, ignore_eos=True)
        headers = {"authorization": "Bearer sesame"}
        with httpx2.stream(
            "POST", f"{server.url}/generate_stream", json=body, headers=headers, timeout=120
        ) as stream:
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: httpx2.get(f"{server.url}/health").status_code == 503, "the drain")
            late = httpx2.post(server.url, json=payload("hi"), headers=headers)
            assert (late.status_code, late.headers["retry-after"]) == (503, "5")
            assert list(events(stream))[-1]["index"] == 300
        assert exit_code(server) == 0


def exit_code(server):
    """Also checks that it leaves no process behind."""
    seen = set()
    wait_for(
        lambda: seen.update(server.processes()) or server.process.poll() is not None, "its exit"
    )
    assert seen
    assert server.processes() == []
    assert len(list(server.home.glob("ray/session_2*"))) == 1, "it started a second Ray"
    return server.process.returncode


def test_a_config_file_gives_the_settings_and_options_win(adapters, tmp_path):
    flags = ["--adapter", f"d={adapters['dora']}", "--set=generation.top_p=0.5", "--port=9001"]
    printed = invoke("config", adapters["one"], *flags).stdout
    file = tmp_path / "serve_config.yaml"
    file.write_bytes(printed.replace("\n", "\r\n").encode("utf-8-sig"))
    assert invoke("config", "--config", file).stdout == printed
    changed = yaml.safe_load(invoke("config", "--config", file, "--set=generation.top_k=3").stdout)
    generation = parse_settings(changed["applications"][0]["args"]).generation
    assert (generation.top_p, generation.top_k) == (0.5, 3)
    report = json.loads(invoke("check", "--config", file, "--json").stdout)
    assert [each["name"] for each in report["adapters"]] == ["one", "d"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: mine", "is no Serve config"),
        ("[", "is no Serve config"),
        ("applications: [{import_path: other:app}]", "Give --name"),
        (None, "No such file"),
    ],
)
def test_a_config_file_that_cannot_be_used(tmp_path, text, cause):
    if text:
        (tmp_path / "a.yaml").write_text(text)
    result = invoke("check", "--config", tmp_path / "a.yaml")
    assert result.exit_code == 1
    assert cause in " ".join(result.output.split())
