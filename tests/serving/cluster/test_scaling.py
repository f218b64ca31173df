"""A real Ray cluster on one machine, with made-up GPUs.

Each test first brings the deployment to the state that it needs. In order, that costs no time.
"""

import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import httpx2
import psutil
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster
from ray.serve.context import _get_global_client

from serve_app import build
from serve_app.errors import SettingsError
from serve_app.serving.driver.controller import CONTROLLER_ENVIRONMENT
from serve_app.serving.wire.placement import adapter_key, placement_of
from tests.support import tiny
from tests.support.http import at_once, events, payload
from tests.support.metrics import scrape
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
SCALING = {
    "min_replicas": 0,
    "max_replicas": 2,
    "target_ongoing_requests": 6,  # only open streams exceed it
    "upscale_delay_s": 0,
    "downscale_delay_s": 5,
    "metrics_interval_s": 0.5,
    "look_back_period_s": 1,
}


class Site:
    def __init__(self, cluster, port, args, expected):
        self.cluster, self.args, self.expected = cluster, args, expected
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=200)
        self.nodes = {}
        self.streams = []
        self.scaling = None

    def deploy(self, **changes):
        # Serve would wait for every replica that is wanted, and some may have no GPU to go to.
        target = serve.RunTarget(build(self.args | changes), name="llm")
        serve.run_many([target], wait_for_applications_running=False)
        self.scaling = (self.args | changes)["autoscaling"]

    def with_gpus(self, count):
        """Nodes without a replica go first."""
        used = {each.get("node_id") for each in self.replicas(None)} if self.scaling else ()
        for node in sorted(self.nodes, key=lambda node: node not in used)[count:]:
            self.cluster.remove_node(self.nodes.pop(node), allow_graceful=False)
        while len(self.nodes) < count:
            self.add_gpu_node()

    def deployed(self):
        if self.scaling is None:
            self.deploy()
            wait_for(lambda: self.http.get("/health").status_code == 200, "the ingress")

    def asleep(self):
        self.deployed()
        self.close_streams()
        wait_for(lambda: self.replicas(state=None) == [], "the last replica to stop")

    def with_one_replica(self, gpus):
        self.deployed()
        self.close_streams()
        self.with_gpus(gpus)

        def is_alone():
            return self.ask().is_success and len(self.replicas(state=None)) == 1

        wait_for(is_alone, "a single replica")

    def with_two_replicas(self):
        """The older has eight streams."""
        if self.streams and len(self.replicas()) == 2:
            return
        self.with_one_replica(gpus=1)
        for _ in range(8):
            self.open_stream()
        self.add_gpu_node()
        wait_for(lambda: self.rows_by_replica() == [0, 8], "a second replica")

    def with_two_busy_replicas(self):
        self.with_two_replicas()
        while len(self.streams) < 15:
            self.open_stream()

    def is_known_to_every_ingress(self, names):
        """And that their rows have ended. Until then they make their replica look busy."""

        def reported(_):
            replicas = placement_of("llm", "Model")._replicas.values()
            adapters = {key for replica in replicas for key in replica.adapters}
            return adapters, sum(replica.rows for replica in replicas)

        actors = [
            ray.get_actor(each["actor_name"], namespace="serve")
            for each in self.replicas(deployment="Ingress")
        ]
        views = ray.get([actor.__ray_call__.remote(reported) for actor in actors])
        wanted = set(map(adapter_key, names))
        return all(held >= wanted and rows == len(self.streams) for held, rows in views)

    def add_gpu_node(self):
        node = self.cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=10**8)
        self.nodes[node.node_id] = node

    def replicas(self, state="RUNNING", deployment="Model"):
        details = _get_global_client().get_serve_details()["applications"]["llm"]
        replicas = details["deployments"][deployment]["replicas"]
        return [replica for replica in replicas if state in (None, replica["state"])]

    def ids(self):
        return {replica["replica_id"] for replica in self.replicas()}

    def rows_by_replica(self):
        infos = serve.get_deployment_handle("Model", "llm").broadcast("info").results()
        return sorted(info.load["rows_running"] + info.load["rows_waiting"] for info in infos)

    def open_stream(self, count=90_000):
        body = payload(PROMPT, "one", count, ignore_eos=True)
        request = self.http.build_request("POST", "/generate_stream", json=body)
        self.streams.append(self.http.send(request, stream=True))
        return self.streams[-1]

    def close_streams(self):
        while self.streams:
            self.streams.pop().close()

    def ask(self):
        return self.http.post("/", json=payload(PROMPT, "one"))

    def default_length(self):
        return int(self.http.post("/", json={"inputs": PROMPT}).headers["x-generated-tokens"])

    def attached(self, *arguments):
        command = [BIN / "peft-serve", "run", *arguments, "--address", self.cluster.address]
        command += ["--route-prefix", "/extra", "--set=num_gpus=0", "--set=num_cpus=0"]
        return running(command, 0, {"HOME": os.environ["HOME"]})  # where the token is

    @contextmanager
    def under_load(self, clients=2):
        """No request may fail or change, whatever happens inside the block."""
        stop, replies = threading.Event(), []

        def client():
            while not stop.is_set():
                replies.append(self.ask().json())

        with ThreadPoolExecutor(clients) as pool:
            futures = [pool.submit(client) for _ in range(clients)]
            try:
                wait_for(lambda: len(replies) >= clients, "the load to start")
                yield
                before = len(replies)
                wait_for(lambda: len(replies) >= before + 2 * clients, "the load to go on")
            finally:
                stop.set()
        assert [future.exception() for future in futures] == [None] * clients
        assert replies == [self.expected] * len(replies)


@pytest.fixture(scope="module")
def site(tmp_path_factory, slow_base, adapters, references):
    args = {
        "model": slow_base,
        "trust_remote_code": True,
        "adapter_dir": tmp_path_factory.mktemp("adapters"),
        "num_gpus": 1,
        "ingress_replicas": 2,
        "autoscaling": SCALING,
        "limits": {"stuck_after_s": 20},
    }
    shutil.copytree(adapters["one"], args["adapter_dir"] / "one")
    with short_temporary_folder() as home, pytest.MonkeyPatch.context() as patch:
        for name, value in (loopback_environment(home) | CONTROLLER_ENVIRONMENT).items():
            patch.setenv(name, value)
        head = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 10**8}
        cluster, port = Cluster(initialize_head=True, head_node_args=head), free_port()
        try:
            ray.init(cluster.address, log_to_driver=False)
            serve.start("HeadOnly", {"host": "127.0.0.1", "port": port})
            yield Site(cluster, port, args, [{"generated_text": references["one"].text(PROMPT)}])
        finally:
            serve.shutdown()  # or its handles' threads connect again
            ray.shutdown()
            cluster.shutdown()


def test_an_unmet_gpu_is_explained_and_health_does_not_wake_the_model(site, caplog):
    site.asleep()
    site.with_gpus(0)
    with caplog.at_level(logging.WARNING):
        build(site.args)
    assert "`num_gpus` is 1, and no node of this cluster has more than 0" in caplog.text
    wait_for(lambda: serve.status().applications["llm"].status == "RUNNING", "the ingress")
    wait_for(lambda: site.http.get("/health").status_code == 200, "its route")
    for _ in range(5):
        assert site.http.get("/health").json() == {"replicas": 0}
        assert scrape(site.http)("replicas", deployment="Model") == [0]
    assert site.replicas(state=None) == []


def test_a_request_is_held_through_the_cold_start(site):
    site.asleep()
    site.with_gpus(0)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(site.ask)
        wait_for(lambda: site.replicas("STARTING"), "a replica to be asked for")
        site.add_gpu_node()
        assert reply.result().json() == site.expected
    assert len(site.replicas()) == 1


def test_rows_add_one_replica_for_each_gpu_and_go_to_the_emptier(site):
    site.with_one_replica(gpus=1)
    for _ in range(8):  # they all ride on a call or two, which Ray's own count would not scale on
        site.open_stream()
    [wanted] = wait_for(lambda: site.replicas("STARTING"), "a second replica to be wanted")
    assert (wanted.get("node_id"), ray.available_resources().get("GPU", 0)) == (None, 0)
    site.add_gpu_node()
    wait_for(lambda: site.rows_by_replica() == [0, 8], "a second replica")
    assert wanted["replica_id"] in site.ids()
    assert {replica["node_id"] for replica in site.replicas()} == site.nodes.keys()
    for _ in range(7):
        site.open_stream()
    assert site.rows_by_replica() == [7, 8]


def test_metrics_cover_every_replica(site):
    site.with_two_busy_replicas()
    values = scrape(site.http)
    assert (values("replicas"), sorted(values("rows_running"))) == ([2, 2], [7, 8])
    assert (len(values("pending_rows")), sum(values("pending_rows"))) == (2, 15)


def test_rows_go_to_the_replica_that_holds_their_adapter(site, adapters, references):
    site.with_two_busy_replicas()
    names = [f"copy-{index}" for index in range(6)]
    for name in names:
        shutil.copytree(adapters["two"], site.args["adapter_dir"] / name)

    def ask(name):
        return site.http.post("/", json=payload(PROMPT, name, 2)).json()

    before = sum(scrape(site.http)("adapter_loads_total"))
    for _ in range(8):
        expected = [{"generated_text": references["two"].text(PROMPT, 2)}]
        assert at_once(ask, names) == [expected] * len(names)
        # One ingress hears of the other's rows only from the replicas' reports.
        wait_for(lambda: site.is_known_to_every_ingress(names), "the reports")
    assert sum(scrape(site.http)("adapter_loads_total")) - before == 6


def test_a_killed_replica_costs_only_the_streams_it_had_begun(site):
    site.with_two_busy_replicas()
    with site.under_load():
        # The newer is the emptier, so the load's requests are on it.
        spared, killed = sorted(site.replicas(), key=lambda replica: replica["start_time_s"])
        os.kill(killed["pid"], signal.SIGKILL)
        for stream in site.streams[8:]:
            assert list(events(stream))[-1]["error_type"] == "incomplete_generation"
        wait_for(lambda: killed["replica_id"] not in site.ids(), "the loss to be noticed")
        assert site.http.get("/health").status_code == 200
        wait_for(lambda: len(site.ids()) == 2, "its replacement")
    del site.streams[8:]
    assert spared["replica_id"] in site.ids()
    wait_for(lambda: site.rows_by_replica() == [0, 8], "only the spared streams to be left")


def test_a_replica_goes_when_the_load_falls(site):
    site.with_two_replicas()
    with site.under_load(clients=1):
        site.close_streams()
        wait_for(lambda: len(site.replicas(state=None)) == 1, "a replica to stop")


def test_a_lost_node_loses_no_request_and_its_replica_moves(site):
    """The ingresses began on the head node, before there was any other."""
    site.with_one_replica(gpus=2)
    with site.under_load():
        stream, [lost] = site.open_stream(), site.replicas()
        site.cluster.remove_node(site.nodes.pop(lost["node_id"]), allow_graceful=False)
        wait_for(lambda: site.http.get("/health").status_code == 503, "health to tell the truth")
        assert list(events(stream))[-1]["error_type"] == "incomplete_generation"
        wait_for(site.replicas, "a replica on the other node")
    assert [replica["node_id"] for replica in site.replicas()] == list(site.nodes)
    assert site.http.get("/health").status_code == 200


def test_a_frozen_replica_is_killed_and_replaced(site):
    site.with_one_replica(gpus=1)
    [frozen] = site.replicas()
    process = psutil.Process(frozen["pid"])
    process.suspend()
    wait_for(lambda: not process.is_running() or process.status() == "zombie", "it to be killed")
    assert site.ask().json() == site.expected
    wait_for(lambda: site.ids() and frozen["replica_id"] not in site.ids(), "its replacement")


def test_a_redeploy_drains_streams_and_loses_no_request(site):
    """One GPU is left, so requests are held until the old replica has given it up."""
    site.with_one_replica(gpus=1)
    before = site.ids()
    with site.under_load():
        stream = site.open_stream(150)
        site.deploy(generation={"max_new_tokens": 3})
        assert list(events(stream))[-1]["index"] == 150
        wait_for(lambda: site.ids() - before, "a new replica")
        wait_for(lambda: serve.status().applications["llm"].status == "RUNNING", "the ingresses")
    assert site.default_length() == 3


def test_old_and_new_replicas_serve_side_by_side_in_a_redeploy(site):
    """Serve replaces one at a time, so the second old replica serves on while the first drains."""
    site.with_two_busy_replicas()
    site.add_gpu_node()
    old = site.ids()
    with site.under_load():
        site.deploy(generation={"max_new_tokens": 2})
        wait_for(lambda: site.ids() - old, "a new replica")
        wait_for(lambda: site.default_length() == 2, "its answers")
        draining = {replica["replica_id"] for replica in site.replicas("STOPPING")}
        assert draining
        assert old == draining | (old & site.ids())
        for stream in (site.streams[0], site.streams[-1]):  # one on each old replica
            assert all("token" in event for event in islice(events(stream), 500))
        site.close_streams()
        wait_for(lambda: not old & {each["replica_id"] for each in site.replicas(None)}, "both")
    wait_for(lambda: serve.status().applications["llm"].status == "RUNNING", "the ingresses")


def test_the_command_attaches_and_removes_only_its_own_application(site, base, references):
    site.deployed()
    with site.attached(base) as run:
        wait_for(lambda: "Serving at" in run.log or run.process.poll() is not None, "its start")
        assert f"Serving at {site.http.base_url}/extra/" in run.log
        reply = site.http.post("/extra/", json=payload(PROMPT))
        assert reply.json() == [{"generated_text": references["base"].text(PROMPT)}]
        run.process.send_signal(signal.SIGINT)
        assert run.process.wait(120) == 0
    assert list(serve.status().applications) == ["llm"]


def test_the_command_exits_with_the_cause_when_loading_fails(site, tmp_path, adapters):
    site.deployed()
    with site.attached(adapters["one"], "--base-model", tiny.save_model(tmp_path, "gpt2")) as run:
        assert run.process.wait(180) == 1
        assert "trained on another base" in run.log
        assert "Traceback" not in run.log
    assert list(serve.status().applications) == ["llm"]


def test_listening_beyond_loopback_needs_a_key_or_a_decision(site, monkeypatch):
    monkeypatch.setenv("PEFT_SERVE_API_KEY", "")
    monkeypatch.setattr(_get_global_client().http_config, "host", "0.0.0.0")  # nothing binds to it
    with pytest.raises(SettingsError, match="0.0.0.0 with no API key.*auth: none"):
        build(site.args)
    assert isinstance(build(site.args | {"auth": "none"}), serve.Application)
    monkeypatch.setenv("PEFT_SERVE_API_KEY", "sesame")
    assert isinstance(build(site.args), serve.Application)


def test_it_scales_back_to_zero(site):
    site.with_one_replica(gpus=1)
    # Prometheus never stops scraping, and that must not keep a replica up.
    wait_for(lambda: scrape(site.http)("replicas", deployment="Model") == [0], "no replica")
    wait_for(lambda: site.replicas(state=None) == [], "the last replica to stop")
    wait_for(lambda: site.http.get("/health").json() == {"replicas": 0}, "health to be good")
