"""From `serve run serve_config.yaml` to the first answer, and from zero replicas to one."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import httpx2
import typer
import yaml

from benchmarks.record import Figures
from tests.support import ROOT
from tests.support.ray_server import Server, serve_run


def _answer(server: Server) -> None:
    body = {"inputs": "Hello", "model": "ticket", "max_new_tokens": 4}
    httpx2.post(server.url, json=body, timeout=300).raise_for_status()


def _seconds(checkout: Path, from_zero: bool) -> float:
    config = yaml.safe_load((checkout / "serve_config.yaml").read_text())
    if from_zero:
        config["applications"][0]["args"]["autoscaling"]["min_replicas"] = 0
    began = time.perf_counter()
    with serve_run(config, env={"PYTHONPATH": str(checkout)}, cwd=checkout) as server:
        server.wait_until_healthy()
        if from_zero:
            began = time.perf_counter()
        _answer(server)
        return time.perf_counter() - began


def start_up(
    checkout: Annotated[Path | None, typer.Option(help="Another version of ours.")] = None,
    rounds: int = 2,
) -> Iterator[Figures]:
    """The weights and the compiled kernels must be cached already."""
    peers = [("peft-serve", ROOT), *([("checkout", checkout)] if checkout else [])]
    for number in range(rounds):
        for name, folder in peers:
            times = {"start_s": _seconds(folder, False), "from_zero_s": _seconds(folder, True)}
            yield {"peer": name, "round": number, **times}
        peers.reverse()
