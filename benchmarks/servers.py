"""Start each server that is timed. Only one runs at a time, since an idle Ray is not free."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from benchmarks.fixtures import apart
from tests.support.ray_server import Server, application, free_port, running, serve_run

_ROOT = Path(__file__).parent.parent


def our_settings(model: str, adapters: Path, **settings: Any) -> dict[str, Any]:
    """The defaults, in bfloat16 on one replica. Random prompts would flatter speculation."""
    fixed = {"dtype": "bfloat16", "speculation": False, "autoscaling": {"max_replicas": 1}}
    return {"model": model, "adapter_dir": str(adapters), **fixed, **settings}


def with_named_adapters(settings: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """These adapters of `adapter_dir`, named under `adapters` instead."""
    named = {name: f"{settings['adapter_dir']}/{name}" for name in names}
    return settings | {"adapters": named, "adapter_dir": None}


@contextmanager
def peft_serve(
    settings: dict[str, Any], variables: dict[str, str] | None = None, checkout: Path = _ROOT
) -> Iterator[Server]:
    """With the `controller_options` of that checkout's serve_config.yaml, and these variables."""
    options = yaml.safe_load((checkout / "serve_config.yaml").read_text())["controller_options"]
    options["runtime_env"]["env_vars"] |= variables or {}
    app = application("llm", settings, "/") | (options if variables else {})
    config = {"applications": [app], "controller_options": options}
    with serve_run(config, env={"PYTHONPATH": str(checkout)}, cwd=checkout) as server:
        server.wait_until_healthy()
        yield server


def model_memory_mb(server: Server) -> float:
    [replica] = server.replicas("ServeReplica:llm:Model")
    return replica.memory_info().rss / 1e6


@contextmanager
def llama_cpp(binary: Path, model: str, adapters: Path, weights: str) -> Iterator[Server]:
    """`weights` is the name of a GGUF type."""
    file = adapters / f"model-{weights}.gguf"
    if not file.exists():
        apart(_export, model, file, weights)
    port = free_port()
    loras = ",".join(sorted(map(str, adapters.glob("a*.gguf"))))
    command = [
        *(binary, "--model", file, "--host", "127.0.0.1", "--port", port),
        *("--lora", loras, "--lora-init-without-apply"),
        *("--threads", os.cpu_count()),
        *("--parallel", 16, "--ctx-size", 20480, "--kv-unified", "--cache-ram", 0),
    ]
    with running(command, port) as server:
        server.wait_until_healthy()
        yield server


def _export(model: str, file: Path, weights: str) -> None:
    from benchmarks.gguf_export import export

    export(model, file, weights)
