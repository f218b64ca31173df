"""Time peft-serve beside its peers over HTTP."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import clients
from benchmarks.fixtures import DEFAULT_MODEL, model_folder
from benchmarks.peers import Peer, available_peers
from benchmarks.record import Figures
from benchmarks.workloads import WORKLOADS, check_adapters, loras

_REQUESTS_PER_SOLO_REQUEST = 8


def compare(
    model: Annotated[str, typer.Option(help="A hub id, a folder, or random-1.5B.")] = DEFAULT_MODEL,
    llama_server: Annotated[Path | None, typer.Option(help="A native build.")] = None,
    checkout: Annotated[Path | None, typer.Option(help="Another version of ours.")] = None,
    peers: Annotated[str, typer.Option(help="With commas. By default, all.")] = "",
    workloads: Annotated[str, typer.Option(help="With commas.")] = ",".join(WORKLOADS),
    rounds: int = 2,
    requests: Annotated[int, typer.Option(help="The most in one workload.")] = 64,
) -> Iterator[Figures]:
    """Every other round runs the peers in reverse, so that a drifting machine favours none."""
    available = available_peers(llama_server, checkout)
    order = peers.split(",") if peers else list(available)
    folder = model_folder(model)
    for number in range(rounds):
        for name in order:
            wanted = [each for each in workloads.split(",") if each in available[name].workloads]
            for figures in _time(available[name], folder, wanted, requests, number):
                yield {"model": model.split("/")[-1], "peer": name, "round": number, **figures}
        order.reverse()


def _time(
    peer: Peer, model: str, workloads: Sequence[str], requests: int, round_number: int
) -> Iterator[Figures]:
    if not workloads:
        return
    adapters = {*loras(8), *(name for each in workloads for name in WORKLOADS[each].adapters)}
    with peer.serving(model, sorted(adapters)) as server:
        clients.with_session(server.url, peer.send, check_adapters)
        for name in workloads:
            workload = WORKLOADS[name]
            count = min(workload.requests, requests, peer.most_requests or requests)
            if workload.clients == 1:
                count = min(count, max(1, requests // _REQUESTS_PER_SOLO_REQUEST))
            # New words each time, or a prefix cache would read the prompts.
            seed = 100 * round_number + list(WORKLOADS).index(name)
            figures = clients.over_http(
                server.url, replace(workload, requests=count), seed, peer.send
            )
            yield {"workload": name, "requests": count, **figures}
