"""A replica of two ranks under `serve run`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from tests.support import tiny
from tests.support.http import payload
from tests.support.ray_server import application, serve_run, wait_for

pytestmark = pytest.mark.ray


def test_a_killed_rank_costs_no_request_and_leaves_no_process(slow_base, adapters, references):
    args = {
        "model": str(slow_base),
        "adapters": {"one": str(adapters["one"])},
        "allow": ["other_base"],
        "trust_remote_code": True,
        "dtype": "float32",
        "num_gpus": 0,
        "tensor_parallel_size": 2,
    }
    with serve_run({"applications": [application("llm", args, "/")]}) as server:
        server.wait_until_healthy()
        http = httpx2.Client(base_url=server.url, timeout=300)
        before = [rank["pid"] for rank in http.get("/info").json()["ranks"]]
        assert len(before) == 2
        server.processes()
        with ThreadPoolExecutor(1) as client:
            body = payload(tiny.PROMPTS[0], "one", 60)
            reply = client.submit(http.post, "/generate", json=body)
            wait_for(lambda: http.get("/info").json()["load"]["rows_running"], "the row to run")
            os.kill(before[1], signal.SIGKILL)
            answer = reply.result().json()
        assert "generated_text" in answer, answer
        assert answer["generated_text"] == references["one"].text(tiny.PROMPTS[0], 60)
        assert f"Rank 1 (process {before[1]}) has ended with the status -9" in server.log
        wait_for(lambda: not any(map(psutil.pid_exists, before)), "the old ranks to end")

        leader, follower = (rank["pid"] for rank in http.get("/info").json()["ranks"])
        orphan = psutil.Process(follower)
        os.kill(leader, signal.SIGKILL)
        wait_for(lambda: orphan not in server.processes(), "the follower to end with its leader")
