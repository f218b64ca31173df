"""The manual's steps for a cluster, with a real `ray start`.

A Ray that is bound to loopback takes no second node that way, so the head has the GPU.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml

from serve_app.serving.replica.overrides import POLICY
from tests.support import ROOT
from tests.support.http import payload
from tests.support.ray_server import (
    BIN,
    free_port,
    loopback_environment,
    running,
    short_temporary_folder,
    wait_for,
)

pytestmark = pytest.mark.ray

PROMPT = "the river"
KEY = {"PEFT_SERVE_API_KEY": "sesame"}
MANUAL = (ROOT / "docs" / "operations.md").read_text()
STEPS = re.search(r"```sh\n(.*?)```", MANUAL, re.DOTALL)[1].splitlines()
TOKEN, HEAD, _, DEPLOY, STATUS = (shlex.split(line, comments=True) for line in STEPS)


def on_free_ports():
    """So that it can run beside other tests."""
    names = ("dashboard-agent-listen-port", "metrics-export-port")
    ports = [f"--{name}={free_port()}" for name in names]
    anywhere = ["--min-worker-port=0", "--max-worker-port=0", "--node-ip-address=127.0.0.1"]
    sizes = ["--num-gpus=1", "--num-cpus=2", "--object-store-memory=100000000"]
    return ["--block", *ports, *anywhere, *sizes]


class Cluster:
    def __init__(self, env, config):
        self.env = env
        self.config = config
        self.application = config["applications"][0]
        self.http = httpx2.Client(
            base_url=f"http://127.0.0.1:{config['http_options']['port']}",
            headers={"authorization": "Bearer sesame"},
            timeout=120,
        )

    def run(self, command):
        command = [BIN / command[0], *command[1:]]
        env = os.environ | self.env
        return subprocess.run(command, env=env, cwd=env["HOME"], capture_output=True, text=True)

    def release(self, **entry):
        """Deploy with this entry for the model. Returns how `peft-serve status` ended."""
        self.application["deployments"] = [{"name": "Model", **entry}]
        Path(self.env["HOME"], DEPLOY[-1]).write_text(yaml.safe_dump(self.config))
        deployed = self.run(DEPLOY)
        assert deployed.returncode == 0, deployed.stderr
        return self.run(STATUS)

    def replica_log(self):
        files = Path(self.env["HOME"]).glob("ray/session_latest/logs/serve/replica_llm_Model*")
        return "".join(file.read_text() for file in files)


@pytest.fixture(scope="module")
def cluster(base, adapters):
    config = yaml.safe_load((ROOT / DEPLOY[-1]).read_text())
    config["proxy_location"] = "HeadOnly"
    config["http_options"] |= {"host": "127.0.0.1", "port": free_port()}
    args = config["applications"][0]["args"]
    args |= {"model": str(base), "adapter_dir": str(base.parent), "require_gpu": False}
    args |= {"ingress_replicas": 1, "autoscaling": {}, "tuning": False}
    address = f"127.0.0.1:{free_port()}"
    dashboard = free_port()
    with short_temporary_folder() as home:
        Path(home, DEPLOY[-1]).parent.mkdir()
        env = loopback_environment(home) | {
            "RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{dashboard}"
        }
        cluster = Cluster(env, config)
        assert cluster.run(TOKEN).returncode == 0
        ports = [f"--port={address.partition(':')[2]}", f"--dashboard-port={dashboard}"]
        ports.append(f"--ray-client-server-port={free_port()}")
        with running([BIN / "ray", *HEAD[1:], *ports, *on_free_ports()], 0, env | KEY) as head:
            wait_for(lambda: "--block" in head.log or head.process.poll() is not None, "the head")
            assert "Ray runtime started" in head.log
            cluster.env["RAY_ADDRESS"] = address
            yield cluster


def test_the_steps_end_with_a_served_model(cluster, references):
    status = cluster.release()
    assert status.returncode == 0, status.stderr
    reply = cluster.http.post("/", json=payload(PROMPT, "one"))
    assert reply.json() == [{"generated_text": references["one"].text(PROMPT)}]
    assert cluster.http.post("/", headers={"authorization": ""}).status_code == 401


def test_the_status_tells_whether_a_release_took_effect(cluster):
    assert cluster.release(user_config={"aliases": {"prod": "one"}}).returncode == 0
    refused = cluster.release(user_config={"aliases": {"prod": "deleted"}})
    assert refused.returncode == 1
    assert "no adapter named 'deleted'" in refused.stderr
    assert cluster.release(user_config={"aliases": {"prod": "two"}}).returncode == 0
    assert cluster.http.post("/", json=payload(PROMPT, "prod")).headers["x-adapter"] == "two"


def test_an_entry_that_drops_the_scaling_policy_is_noticed(cluster):
    manual = (ROOT / "docs" / "releases.md").read_text()
    [entry] = yaml.safe_load(
        re.search(r"```yaml\n( *- name: Model\n *autoscaling.*?)```", manual, re.S)[1]
    )
    scaling = entry["autoscaling_config"] | {"max_replicas": 1}
    assert scaling["policy"] == {"policy_function": POLICY}
    assert cluster.release(autoscaling_config=scaling).returncode == 0
    assert "dropped the policy" not in cluster.replica_log()
    del scaling["policy"]
    assert cluster.release(autoscaling_config=scaling).returncode == 0
    wait_for(lambda: "dropped the policy" in cluster.replica_log(), "the replica to say so")
