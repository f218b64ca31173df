"""Start each server that is timed. Only one runs at a time, since an idle Ray is not free."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.fixtures import apart
from serve_app.serving.driver.controller import controller_options
from tests.support.ray_server import Server, application, free_port, running, serve_run


def our_settings(model: str, adapters: Path, **settings: Any) -> dict[str, Any]:
    """The defaults, in bfloat16 on one replica. Random prompts would flatter speculation."""
    fixed = {"dtype": "bfloat16", "speculation": False, "autoscaling": {"max_replicas": 1}}
    return {"model": model, "adapter_dir": str(adapters), **fixed, **settings}


def with_named_adapters(settings: dict[str, Any], count: int) -> dict[str, Any]:
    """The first `count` adapters of `adapter_dir`, named under `adapters` instead."""
    named = {f"a{index}": f"{settings['adapter_dir']}/a{index}" for index in range(count)}
    return settings | {"adapters": named, "adapter_dir": None}


@contextmanager
def peft_serve(settings: dict[str, Any], haproxy: bool = False) -> Iterator[Server]:
    app = application("llm", settings, "/")
    config = {"applications": [app]}
    if haproxy:
        options = controller_options(RAY_SERVE_ENABLE_HA_PROXY="1")
        config = {"applications": [app | options], "controller_options": options}
    with serve_run(config) as server:
        server.wait_until_healthy()
        yield server


def model_memory_mb(server: Server) -> float:
    [replica] = server.replicas("ServeReplica:llm:Model")
    return replica.memory_info().rss / 1e6


@contextmanager
def llama_cpp(binary: Path, model: str, adapters: Path) -> Iterator[Server]:
    if not (adapters / "model.gguf").exists():
        apart(_export, model, adapters)
    port = free_port()
    loras = ",".join(sorted(map(str, adapters.glob("a*.gguf"))))
    command = [
        *(binary, "--model", adapters / "model.gguf", "--host", "127.0.0.1", "--port", port),
        *("--lora", loras, "--lora-init-without-apply"),
        *("--threads", os.cpu_count()),
        *("--parallel", 16, "--ctx-size", 20480, "--kv-unified", "--cache-ram", 0),
    ]
    with running(command, port) as server:
        server.wait_until_healthy()
        yield server


def _export(model: str, adapters: Path) -> None:
    from benchmarks.gguf_export import export

    export(model, adapters)
