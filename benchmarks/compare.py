"""Time peft-serve beside its peers, taking turns, and print the median of the rounds."""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks import clients, servers
from benchmarks.fixtures import DEFAULT_MODEL, OUTPUT, adapter_folder, apart, methods_folder
from benchmarks.workloads import WORKLOADS, Workload

Figures = dict[str, float]
Plan = list[tuple[str, Workload, int]]

_SETTINGS: dict[str, dict[str, Any]] = {
    "4-bit": {"quantization": "4bit"},
    "8-bit": {"quantization": "8bit"},
    "padded": {"engine": "padded"},
}
_BESIDE_LLAMA_CPP = ["solo", "single", "solo-of-8", "mixed", "sampled"]
_TAKES = {
    "peft-serve": list(WORKLOADS),
    "4-bit": ["mixed"],
    "llama.cpp": _BESIDE_LLAMA_CPP,
    "engine": ["solo-of-8", "mixed"],
    "8-bit": ["mixed"],
    "haproxy": ["solo-of-8", "mixed"],
    "padded": ["mixed"],
    "handler": ["mixed"],
}
PEERS = tuple(_TAKES)
_EVERY_ROUND = ("peft-serve", "4-bit", "llama.cpp")
# They would take many minutes otherwise.
_MOST_REQUESTS = {"8-bit": 16, "padded": 16, "handler": 4}


def run_peer(peer: str, plan: Plan, arguments: argparse.Namespace) -> Iterator[Figures]:
    model = arguments.model
    if peer == "llama.cpp":
        with servers.llama_cpp(arguments.llama_server, model, adapter_folder(model)) as server:
            for _, workload, seed in plan:
                yield clients.over_http(server.url, workload, seed, clients.stream_from_llama_cpp)
        return
    for deployment, part in groupby(plan, lambda run: run[1].deployment):
        folder = methods_folder(model) if deployment == "methods" else adapter_folder(model)
        settings = servers.our_settings(model, folder, **_SETTINGS.get(peer, {}))
        if peer == "handler":
            handler = str(Path(__file__).with_name("plain_handler.py"))
            settings |= {"model": str(folder), "handler": handler}
        else:
            settings = servers.with_named_adapters(settings, 1 if deployment == "one" else 8)
        if peer == "engine":
            yield from apart(_engine_alone, settings, list(part))
        else:
            yield from _served(peer, settings, list(part))


def _served(peer: str, settings: dict[str, Any], plan: Plan) -> Iterator[Figures]:
    send = clients.call_handler if peer == "handler" else clients.stream_completion
    with servers.peft_serve(settings, haproxy=peer == "haproxy") as server:
        for _, workload, seed in plan:
            figures = clients.over_http(server.url, workload, seed, send)
            yield figures | {"replica_mb": servers.model_memory_mb(server)}


def _engine_alone(settings: dict[str, Any], plan: Plan) -> list[Figures]:
    from serve_app import EndpointHandler

    with EndpointHandler(settings.pop("model"), **settings) as handler:
        return [clients.in_process(handler.host, workload, seed) for _, workload, seed in plan]


def _machine(model: str, requests: int) -> dict[str, object]:
    from benchmarks.machine import describe

    cut = {name: replace(w, requests=min(w.requests, requests)) for name, w in WORKLOADS.items()}
    return describe(model, cut) | {"most_requests": requests}


def _plan(peer: str, names: list[str], round_number: int, most_requests: int) -> Plan:
    if round_number and peer not in _EVERY_ROUND:
        return []
    plan = []
    for index, name in enumerate(names):
        workload = WORKLOADS[name]
        requests = min(workload.requests, most_requests, _MOST_REQUESTS.get(peer, most_requests))
        if name in _TAKES[peer]:
            # New words each time, or a prefix cache would do the prefill.
            plan.append((name, replace(workload, requests=requests), 100 * round_number + index))
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-server", type=Path, help="a native build; skipped if not given")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=64, help="the most in one workload")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--output", type=Path, default=OUTPUT / "results.json")
    arguments = parser.parse_args()

    runs: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for round_number in range(arguments.rounds):
        for peer in arguments.peers:
            plan = _plan(peer, arguments.workloads, round_number, arguments.requests)
            if not plan or (peer == "llama.cpp" and not arguments.llama_server):
                continue
            for figures, (name, _, _) in zip(run_peer(peer, plan, arguments), plan, strict=True):
                runs[name][peer].append(figures)
                print(f"round {round_number + 1}", _line(name, peer, figures), flush=True)

    machine = apart(_machine, arguments.model, arguments.requests)
    print(f"\n{arguments.model} on {machine}")
    medians: dict[str, dict[str, Figures]] = defaultdict(dict)
    for name, peers in runs.items():
        for peer, rounds in peers.items():
            medians[name][peer] = {k: statistics.median(r[k] for r in rounds) for k in rounds[0]}
            print(f"median of {len(rounds)}", _line(name, peer, medians[name][peer]))
    report = {"model": arguments.model, "machine": machine, "medians": medians, "runs": runs}
    arguments.output.write_text(json.dumps(report, indent=1))


def _line(workload: str, peer: str, figures: Figures) -> str:
    return f"{workload:10}{peer:11}" + "  ".join(f"{k} {v:.2f}" for k, v in figures.items())


if __name__ == "__main__":
    main()
