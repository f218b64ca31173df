"""docs/recipes.md, from training to a release. The tests follow one team's week, in order."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager

import httpx2
import pytest
import yaml
from typer.testing import CliRunner

from serve_app import EndpointHandler
from serve_app.cli import app
from serve_app.files.locate import locate
from serve_app.files.versions import content_version
from tests.support import tiny
from tests.support.http import events, payload
from tests.support.metrics import scrape
from tests.support.ray_server import BIN, free_port, loopback_environment, running, wait_for
from tests.support.recipes import blocks

pytestmark = pytest.mark.ray

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING, PICKING, CANARY = (
    "From TRL or Unsloth to an endpoint",
    "Pick a checkpoint",
    "Release a canary",
)
PROMPT = "the river"


def save_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def peft_serve(line, folder):
    with chdir(folder):
        result = CliRunner().invoke(app, [*shlex.split(line)[1:], "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def work(tmp_path_factory, base):
    """The folder in which TRL has trained."""
    folder = tmp_path_factory.mktemp("work")
    chats = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "one"}]}
        for text in [*tiny.PROMPTS, "green", "yellow", "light", "water", "letter", "doctor"]
    ]
    save_rows(folder / "train.jsonl", chats[:8])
    save_rows(folder / "held-out.jsonl", chats[8:])
    [code] = blocks(TRAINING, "python", {SMOLLM2: base})
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", code], cwd=folder, env=env, check=True)
    return folder


def test_trls_output_is_served_as_peft_answers(work, base):
    check, run = blocks(TRAINING, "sh")[0].splitlines()
    report = peft_serve(check, work)
    [adapter] = report["adapters"]
    reference = tiny.Reference(base, work / "run" / "checkpoint-3")
    chat = [{"role": "user", "content": report["prompt"]}]
    ids = reference.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert (report["checkpoint"], adapter["answer"]) == ("checkpoint-3", reference.text(ids, 40))
    assert adapter["logit_difference"] > 0.01

    port = free_port()
    with running([BIN / "peft-serve", *run.split()[1:], "--port", port], port, cwd=work) as server:
        curl = wait_for(lambda: re.search(r"curl .*\n", server.log), "the curl line")[0]
        [reply] = json.loads(subprocess.check_output(curl, shell=True))
    asked = json.loads(shlex.split(curl)[-1])["inputs"]
    ids = reference.tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert reply["generated_text"] == reference.text(ids, 40)


@pytest.fixture(scope="module")
def picked(work):
    evaluate, copy = blocks(PICKING, "sh")
    scores = peft_serve(evaluate, work)["results"]
    subprocess.run(copy, shell=True, cwd=work, check=True)
    return scores


def test_the_checkpoint_that_is_copied_is_the_best(work, picked):
    assert [each["name"] for each in picked] == ["base", *(f"checkpoint-{n}" for n in (1, 2, 3))]
    assert [each["is_best"] for each in picked] == [False, False, False, True]
    assert version(work / "support-v3") == version(work / "run" / "checkpoint-3")


def version(folder):
    return content_version(locate(str(folder)))


class Site:
    """`serve run` on the canary's config, with two replicas."""

    def __init__(self, server, file, config):
        self.server, self.file, self.config = server, file, config
        self.http = httpx2.Client(base_url=server.url, timeout=120)
        self.env = os.environ | loopback_environment(server.home)

    def deploy(self, user_config, deployment="Model"):
        entries = self.config["applications"][0]["deployments"]
        entries[:] = [each for each in entries if each["name"] != deployment]
        entries.append({"name": deployment, "user_config": user_config})
        self.file.write_text(yaml.safe_dump(self.config))
        dashboard = re.search(r"dashboard at \S*?(127\.0\.0\.1:\d+)", self.server.log)[1]
        command = [BIN / "serve", "deploy", self.file, "--address", f"http://{dashboard}"]
        subprocess.run(command, env=self.env, check=True)

    def wait_for_both_replicas(self, text):
        before = self.seen
        wait_for(lambda: self.server.log[before:].count(text) >= 2, f"both to say: {text}")

    def ask(self, user=None):
        return self.http.post("/", json=payload(PROMPT, "prod", 4, user=user))

    def python(self, code):
        """Run it as a driver of this Ray."""
        [raylet] = self.server.replicas("raylet/raylet ")
        address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
        env = self.env | {"RAY_ADDRESS": address}
        run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[-5000:]
        return run.stdout

    @contextmanager
    def updating(self):
        """Yields the replies of clients that never pause. No replica may restart."""
        stop, replies, self.seen = threading.Event(), [], len(self.server.log)
        processes = self.server.replicas("ServeReplica:llm")

        def client():
            while not stop.is_set():
                replies.append(self.ask().raise_for_status())
                self.http.get("/health").raise_for_status()

        with ThreadPoolExecutor(2) as pool:
            clients = [pool.submit(client) for _ in range(2)]
            try:
                yield replies
            finally:
                stop.set()
        assert [each.exception() for each in clients] == [None, None]
        assert {*self.server.replicas("ServeReplica:llm")} == {*processes}


@pytest.fixture(scope="module")
def site(work, picked, slow_base, adapters):
    shutil.copytree(adapters["one"], work / "support-v2")
    port, file = free_port(), work / "llm.yaml"
    [command] = blocks(CANARY, "sh", {SMOLLM2: slow_base, " > llm.yaml": f" --port {port}"})
    written = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).stdout
    config = yaml.safe_load(written + blocks(CANARY, "yaml", {"/models": work})[0])
    assert config["applications"][0]["args"].pop("text_as_chat")  # the references read plain text
    config["applications"][0]["args"] |= {
        "trust_remote_code": True,
        "num_gpus": 0,
        "num_cpus": 0,
        "autoscaling": {"min_replicas": 2, "max_replicas": 2},
    }
    file.write_text(yaml.safe_dump(config))
    command = [BIN / "serve", "run", file, "--address", "local"]
    with running(command, port, {"RAY_DEDUP_LOGS": "0"}) as server:
        server.wait_until_healthy()
        site = Site(server, file, config)
        wait_for(lambda: site.http.get("/health").json() == {"replicas": 2}, "both replicas")
        yield site


@pytest.fixture(scope="module")
def canary(work):
    return yaml.safe_load(blocks(CANARY, "yaml", {"/models": work})[1])["user_config"]


@pytest.fixture(scope="module")
def answers(work, base, picked, site):
    return {name: tiny.Reference(base, work / name) for name in ("support-v2", "support-v3")}


def assert_each_is_its_adapters(replies, work, answers):
    assert replies
    expected = {
        (name, version(work / name), reference.text(PROMPT, 4))
        for name, reference in answers.items()
    }
    assert expected >= {
        (r.headers["x-adapter"], r.headers["x-adapter-version"], r.json()[0]["generated_text"])
        for r in replies
    }


def test_a_canary_reaches_every_replica_and_drops_nothing(site, canary, work, answers, capsys):
    assert site.ask().headers["x-adapter"] == "support-v2"
    endless = payload(PROMPT, "prod", 90_000, ignore_eos=True)
    with site.http.stream("POST", "/generate_stream", json=endless) as stream:
        with site.updating() as replies:
            site.deploy(canary)
            site.wait_for_both_replicas("`user_config` is applied")
        tokens = (event["token"]["id"] for event in events(stream))
        expected = answers["support-v2"].tokens(PROMPT, 200, eos_token_id=-1)
        assert [next(tokens) for _ in expected] == expected

    users = [f"user {index}" for index in range(60)]
    with ThreadPoolExecutor(16) as pool:
        asked = list(pool.map(site.ask, users * 2))
    sides = [reply.headers["x-adapter"] for reply in asked]
    assert sides[:60] == sides[60:]
    assert 2 <= Counter(sides[:60])["support-v3"] <= 12
    assert_each_is_its_adapters(replies + asked, work, answers)
    counted = scrape(site.http)("request_seconds_count", version=version(work / "support-v3"))
    assert counted[0] >= Counter(sides)["support-v3"]

    exec(blocks(CANARY, "python", {":8000": f":{site.server.port}"})[0], {})
    name, printed = capsys.readouterr().out.split()
    assert printed == version(work / name)


def test_a_wrong_update_is_reported_and_costs_nothing(site, canary, work, answers):
    with site.updating() as replies:
        site.deploy(canary | {"aliases": {"prod": "support-v4"}})
        site.wait_for_both_replicas("`user_config` is refused")
        site.deploy(canary, "Ingress")
        wait_for(lambda: "under the deployment `Model`" in site.server.log, "the hint")
    assert_each_is_its_adapters(replies, work, answers)
    info = site.http.get("/info").json()
    assert "no adapter named 'support-v4'" in info["update_error"]
    assert info["aliases"] == {"prod": {"support-v2": 0.9, "support-v3": 0.1}}
    wait_for(lambda: scrape(site.http)("update_failed") == [1, 1], "both to show it")


def test_the_canary_is_promoted_and_the_old_adapter_removed(site, work, answers):
    with site.updating() as replies:
        last = {"support-v3": str(work / "support-v3")}
        site.deploy({"adapters": last, "aliases": {"prod": "support-v3"}})
        site.wait_for_both_replicas("`user_config` is applied")
    assert_each_is_its_adapters(replies, work, answers)
    assert {site.ask(str(user)).headers["x-adapter"] for user in range(10)} == {"support-v3"}
    assert site.http.post("/", json=payload(PROMPT, "support-v2")).status_code == 422
    assert site.http.get("/v1/models/prod").json()["version"] == version(work / "support-v3")
    wait_for(lambda: scrape(site.http)("update_failed") == [0, 0], "both to recover")


CALLS = """
import json
from serve_app.errors import RequestError

found = {"whole": helpdesk.answer.remote("the river").result(), "errors": []}
found["pieces"] = list(helpdesk.options(stream=True).answer_in_pieces.remote("hi"))
llm = serve.get_app_handle("llm")
for extra, route in [({"model": "nope"}, "/"), ({}, "/nope"), ({"stream": True}, "/")]:
    try:
        llm.post.remote({"inputs": "hi", **extra}, route).result()
    except RequestError as error:
        found["errors"].append(error.fault.value)
endless = {"inputs": "hi", "ignore_eos": True, "max_new_tokens": 90_000}
stream = llm.options(stream=True).stream.remote(endless)
found["first"] = next(stream)["index"]
found["who"] = llm.post.remote({"inputs": "hi", "model": "prod", "max_tokens": 1}).result()[0]
stream.cancel()
serve.delete("helpdesk")
print(json.dumps(found))
"""


def test_another_deployment_calls_through_a_handle(site, work, answers):
    [code] = blocks("Call it from another deployment", "python")
    found = json.loads(site.python(code + CALLS).splitlines()[-1])
    assert found["whole"] == answers["support-v3"].text(PROMPT, 128)
    who = found["who"]
    assert (who["adapter"], who["version"]) == ("support-v3", version(work / "support-v3"))
    assert len(found["pieces"]) > 1
    assert all(isinstance(piece, str) for piece in found["pieces"])
    assert (found["errors"], found["first"]) == (["unknown_model", "no_route", "invalid"], 1)
    wait_for(lambda: scrape(site.http)("rows_running") == [0, 0], "the cancelled row to be freed")


def test_ray_data_answers_every_row_and_a_bad_one_fails_alone(site, work, answers):
    texts = [*tiny.PROMPTS, "Z" * 600, ""]
    save_rows(work / "prompts.jsonl", [{"id": i, "text": text} for i, text in enumerate(texts)])
    small = {"= 2, 1, 1": "= 2, 0.25, 0", "=512": "=3", "/models": work, "/data": work}
    site.python(blocks("Answer a dataset on many machines", "python", small)[0])
    lines = [line for file in (work / "answers").iterdir() for line in file.read_text().split("\n")]
    *good, long, empty = sorted(map(json.loads, filter(None, lines)), key=lambda row: row["id"])
    expected = [(answers["support-v3"].text(text, 64), "") for text in tiny.PROMPTS]
    assert [(row["answer"], row["error"]) for row in good] == expected
    assert ("too long: 601 tokens" in long["error"], "inputs" in empty["error"]) == (True, True)


def test_a_user_config_that_is_left_empty_undoes_everything(site):
    site.seen = len(site.server.log)
    site.deploy(None)
    site.wait_for_both_replicas("`user_config` is applied")
    assert site.ask().status_code == 422
    assert site.http.get("/info").json()["adapter_names"] == []


@pytest.mark.parametrize("keeps_head", [{"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"]}])
def test_trls_reward_model_scores_as_it_did_in_training(tmp_path, base, keeps_head):
    import datasets  # here, so that only one worker pays for them
    import trl

    turns = [
        [{"role": "user", "content": "hi"}, {"role": "assistant", "content": text}]
        for text in tiny.PROMPTS
    ]
    pairs = datasets.Dataset.from_dict({"chosen": turns[:2], "rejected": turns[2:]})
    options = trl.RewardConfig(str(tmp_path), learning_rate=0.01, bf16=False, num_train_epochs=3)
    trainer = trl.RewardTrainer(
        str(base), options, train_dataset=pairs, peft_config=tiny.lora(**keeps_head)
    )
    trainer.train()
    expected = tiny.class_logits(trainer.model.eval(), list(trainer.train_dataset[0]["chosen_ids"]))
    with EndpointHandler(tmp_path, num_gpus=0) as handler:
        [[reward]] = handler({"inputs": turns[0], "function_to_apply": "none"})
    assert reward["score"] == pytest.approx(expected.item(), abs=1e-3)
