"""The servers that are timed beside each other."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from benchmarks import clients, servers
from benchmarks.fixtures import compared_adapters
from benchmarks.workloads import WORKLOADS, loras
from tests.support.ray_server import Server


class Peer(Protocol):
    workloads: Sequence[str]
    most_requests: int | None
    """For one that would take many minutes otherwise."""
    send: Callable[..., Any]

    def serving(self, model: str, adapters: Sequence[str]) -> AbstractContextManager[Server]: ...


@dataclass(frozen=True, kw_only=True)
class PeftServe:
    workloads: Sequence[str]
    most_requests: int | None = None
    send: Callable[..., Any] = clients.stream_completion
    settings: dict[str, Any] = field(default_factory=dict)
    launch: dict[str, Any] = field(default_factory=dict)
    """More arguments of `servers.peft_serve`."""

    def serving(self, model: str, adapters: Sequence[str]) -> AbstractContextManager[Server]:
        settings = servers.our_settings(model, compared_adapters(model, adapters), **self.settings)
        return servers.peft_serve(servers.with_named_adapters(settings, adapters), **self.launch)


@dataclass(frozen=True, kw_only=True)
class Handler:
    """A handler.py, behind our own HTTP layer."""

    workloads: Sequence[str] = ("mixed",)
    most_requests: int | None = 4
    send: Callable[..., Any] = clients.call_handler

    def serving(self, model: str, adapters: Sequence[str]) -> AbstractContextManager[Server]:
        folder = compared_adapters(model, adapters)
        handler = str(Path(__file__).with_name("plain_handler.py"))
        return servers.peft_serve(servers.our_settings(str(folder), folder, handler=handler))


@dataclass(frozen=True, kw_only=True)
class LlamaCpp:
    binary: Path
    weights: str
    workloads: Sequence[str]
    most_requests: int | None = None
    send: Callable[..., Any] = clients.stream_from_llama_cpp

    def serving(self, model: str, adapters: Sequence[str]) -> AbstractContextManager[Server]:
        folder = compared_adapters(model, loras(8))
        return servers.llama_cpp(self.binary, model, folder, self.weights)


def available_peers(llama_server: Path | None, checkout: Path | None) -> dict[str, Peer]:
    of_loras = ("solo", "single", "mixed", "sampled")
    haproxy = {"variables": {"RAY_SERVE_ENABLE_HA_PROXY": "1"}}
    peers: dict[str, Peer] = {
        "peft-serve": PeftServe(workloads=list(WORKLOADS)),
        "int4": PeftServe(workloads=("solo", "mixed"), settings={"quantization": "int4"}),
        "int8": PeftServe(workloads=("solo", "mixed"), settings={"quantization": "int8"}),
        "4-bit": PeftServe(workloads=("solo", "mixed"), settings={"quantization": "4bit"}),
        "8-bit": PeftServe(workloads=("mixed",), settings={"quantization": "8bit"}),
        "padded": PeftServe(workloads=("mixed",), settings={"engine": "padded"}, most_requests=16),
        "haproxy": PeftServe(workloads=("solo", "mixed"), launch=haproxy),
        "handler": Handler(),
    }
    if llama_server:
        peers["llama.cpp"] = LlamaCpp(binary=llama_server, weights="BF16", workloads=of_loras)
        peers["llama.cpp Q4_0"] = LlamaCpp(
            binary=llama_server, weights="Q4_0", workloads=("solo", "mixed")
        )
    if checkout:
        peers["checkout"] = PeftServe(workloads=("solo", "mixed"), launch={"checkout": checkout})
    return peers
