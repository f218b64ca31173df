"""RL against a real server with two replicas: TRL's own client, and the manual's GRPO loop."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import httpx2
import pytest
from accelerate import PartialState
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import select_adapter_sync
from typer.testing import CliRunner

from scripts import grpo
from serve_app.cli import app
from serve_app.serving.driver.controller import CONTROLLER_ENVIRONMENT
from tests.support import tiny
from tests.support.metrics import scrape
from tests.support.ray_server import BIN, application, free_port, running, serve_run, wait_for

pytestmark = pytest.mark.ray

PROMPT = tiny.make_tokenizer().encode(tiny.PROMPTS[0])
REPLICA = "ServeReplica:llm:Model"


@pytest.fixture(scope="module")
def root(tmp_path_factory, adapters):
    root = tmp_path_factory.mktemp("policies")
    for name, folder in adapters.items():
        shutil.copytree(folder, root / name)
    return root


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(base, root, state_dir):
    args = {
        "model": str(base),
        "num_cpus": 0,
        "load_roots": str(root),
        "state_dir": str(state_dir),
        "logprobs_mode": "processed",
        "adapter_affinity": False,
        "autoscaling": {"min_replicas": 2, "max_replicas": 2},
    }
    config = {"applications": [application("llm", args, "/")], "controller_options": None}
    with serve_run(config, env=CONTROLLER_ENVIRONMENT) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=server.url, timeout=200) as client:
        yield client


def complete(http, model, **more):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0, **more}
    return http.post("/v1/completions", json=body | {"return_token_ids": True})


def answer(http, model):
    return complete(http, model).raise_for_status().json()["choices"][0]["token_ids"]


def load(http, name, folder, route="/load_lora_adapter"):
    return http.post(route, json={"lora_name": name, "lora_path": str(folder)})


def test_trls_client(server, http, root, references):
    PartialState(cpu=True)  # its log needs one
    client = AsyncVLLMClient(server.url)
    client.wait_for_server_ready()
    assert client.get_max_model_len() == 512
    assert client.get_dtype() == "torch.float32"
    arguments = type("Arguments", (), {"max_staleness": 4})
    assert select_adapter_sync(client.get_server_info(), references["one"].model, arguments)
    client.pause()
    client.load_lora_adapter("trl-policy-v1", str(root / "one"))
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(answer, http, "trl-policy-v1")
        wait_for(lambda: http.get("/info").json()["pending_rows"], "the request")
        assert wait([held], timeout=0.5).not_done
        client.resume()
        assert held.result() == references["one"].tokens(PROMPT)
    with pytest.raises(Exception, match="already been loaded"):
        client.load_lora_adapter("trl-policy-v1", str(root / "two"))
    by_id = {"logprobs": 2, "return_tokens_as_token_ids": True, "cache_salt": "v1"}
    [choice] = complete(http, "trl-policy-v1", **by_id).json()["choices"]
    assert f"token_id:{choice['token_ids'][0]}" in choice["logprobs"]["top_logprobs"][0]
    client.unload_lora_adapter("trl-policy-v1")
    assert complete(http, "trl-policy-v1").status_code == 404


def test_the_grpo_loop_raises_its_reward(server, base, root, capsys):
    options = {"prompt": "the river", "word": "e", "tokens": 2, "group": 32, "steps": 8}
    grpo.train(root / "policy", server.url, str(base), learning_rate=0.03, **options)
    steps = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert max(step["largest_difference"] for step in steps) < 1e-3
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.3


def test_a_pause_shows_and_keeps_nothing_of_clients_that_left(server, http):
    def pending_rows():
        return http.get("/info").json()["pending_rows"]

    sent_before = scrape(http)("group_rows_sum")
    http.post("/pause").raise_for_status()
    assert http.get("/info").json()["paused"] is True
    assert scrape(http)("paused") == [1]
    wait_for(lambda: "Serving is paused" in server.log, "the log")
    with pytest.raises(httpx2.ReadTimeout):
        http.post("/", json={"inputs": "one"}, timeout=0.3)
    wait_for(lambda: pending_rows() == 0, "the request to be dropped")
    http.post("/resume").raise_for_status()
    assert http.get("/info").json()["paused"] is False
    assert scrape(http)("group_rows_sum") == sent_before


def test_the_alias_command_moves_a_canary(server, http, root, references):
    def alias(*arguments):
        return CliRunner().invoke(app, ["alias", *arguments, "--url", server.url])

    def sides():
        replies = [complete(http, "prod", user=f"user {i}", max_tokens=1) for i in range(12)]
        return {reply.headers["x-adapter"] for reply in replies}

    for name in ("one", "two"):
        load(http, name, root / name).raise_for_status()
    assert alias("prod", "one=1", "two=1").exit_code == 0
    assert sides() == {"one", "two"}
    assert alias("prod", "two").exit_code == 0
    assert sides() == {"two"}
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "two"}).status_code == 400
    for wrong, cause in [("twoo", "Did you mean 'two'"), ("two=much", "adapters.two")]:
        refused = alias("prod", wrong)
        assert (refused.exit_code, cause in refused.output) == (1, True)
    assert alias("prod", "--delete").exit_code == 0
    assert complete(http, "prod").status_code == 404


def test_loaded_adapters_answer_while_the_registry_is_frozen_or_killed(
    server, http, root, references
):
    load(http, "steady", root / "one").raise_for_status()
    for _ in range(8):  # so that both replicas have it
        answer(http, "steady")
    [registry] = server.replicas("RegistryActor")
    registry.suspend()
    for _ in range(8):
        assert answer(http, "steady") == references["one"].tokens(PROMPT)
    registry.kill()
    load(http, "steady", root / "two").raise_for_status()
    for _ in range(8):
        assert answer(http, "steady") == references["two"].tokens(PROMPT)


def test_a_load_reaches_every_replica_and_outlives_them(server, http, root, references):
    wait_for(lambda: http.get("/health").json()["replicas"] == 2, "both replicas")
    for name in ("one", "two", "one", "dora"):
        load(http, "policy", root / name).raise_for_status()
        for _ in range(4):
            assert answer(http, "policy") == references[name].tokens(PROMPT)
    assert load(http, "policy", root / "absent").status_code == 404
    assert load(http, "policy", root / "..").status_code == 403
    assert load(http, "policy", root / "one", "/v1/load_lora_adapter").status_code == 400
    shutil.rmtree(root / "dora")
    for process in [*server.replicas(REPLICA), *server.replicas("ServeReplica:llm:Ingress")]:
        process.kill()
    wait_for(lambda: complete(http, "policy").is_success, "new replicas")
    assert answer(http, "policy") == references["dora"].tokens(PROMPT)


def test_a_new_server_has_what_a_killed_one_acknowledged(
    server, http, base, root, state_dir, references
):
    """It ends the module's server, so it comes last."""
    folder = shutil.copytree(root / "two", root / "deleted")
    load(http, "kept", folder).raise_for_status()
    http.put("/v1/aliases/live", json={"adapters": "kept"}).raise_for_status()
    shutil.rmtree(folder)
    server.kill()
    port = free_port()
    command = [BIN / "peft-serve", "run", base, "--port", port, "--name", "llm"]
    command += [f"--set=load_roots={root}", f"--set=state_dir={state_dir}"]
    with running(command, port) as new:
        new.wait_until_healthy()
        with httpx2.Client(base_url=new.url, timeout=200) as client, ThreadPoolExecutor(1) as pool:
            assert answer(client, "live") == references["two"].tokens(PROMPT)

            client.post("/pause").raise_for_status()
            held = pool.submit(complete, client, "live")
            wait_for(lambda: client.get("/info").json()["pending_rows"], "the request")
            new.process.terminate()
            assert held.result().status_code == 503
            assert new.process.wait(120) == 0
