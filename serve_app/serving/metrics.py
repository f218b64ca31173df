"""Prometheus metrics. Ray exports each with the prefix `ray_`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray.serve.metrics import Counter, Gauge, Histogram

from serve_app.messages import Result

_MAX_ADAPTER_LABELS = 100
_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_LOAD = {
    "rows_running": "Rows in the running batch.",
    "rows_waiting": "Rows that wait inside a replica.",
    "adapters_in_use": "Adapters with a row in flight.",
    "gpus_missing": "GPUs that Ray granted the replica, and that torch does not see.",
    "kv_tokens_used": "KV cache held by rows, in tokens.",
    "kv_tokens_total": "The KV budget, in tokens.",
    "prefix_tokens_reused": "Prompt tokens served from the prefix cache since the replica started.",
    "adapter_bytes_used": "The adapters that the continuous engine holds on the device.",
    "draft_tokens": "Tokens that speculation has guessed since the replica started.",
    "draft_tokens_accepted": "How many of those were right.",
}


class RequestMetrics:
    """Only names that a replica has answered to become labels, and only the first hundred."""

    def __init__(self) -> None:
        self._labels: set[str] = set()
        counter: Any = Counter  # Ray annotates tag_keys as a single key
        self._requests = counter("peft_serve_requests", "Requests.", ("adapter", "outcome"))
        self._tokens = counter("peft_serve_tokens", "Tokens.", ("adapter", "kind"))
        self._first_token = Histogram(
            "peft_serve_first_token_seconds", "Time to a request's first token.", _SECONDS
        )
        self._per_token = Histogram(
            "peft_serve_token_seconds", "A request's mean time for each later token.", _SECONDS
        )
        self.group_rows = Histogram(
            "peft_serve_group_rows", "Rows in a @serve.batch group.", [1, 2, 4, 8, 16, 32, 64]
        )
        self.pending_rows = Gauge("peft_serve_pending_rows", "Rows that an ingress has admitted.")

    def record(self, outcome: str, results: Sequence[Result], first_s: float, all_s: float) -> None:
        adapter = self._label(results[0].start.model) if results else "none"
        self._requests.inc(tags={"adapter": adapter, "outcome": outcome})
        if not results:
            return
        lengths = [len(result.updates) for result in results]
        prompts = sum(result.start.prompt_tokens for result in results)
        self._tokens.inc(prompts, {"adapter": adapter, "kind": "prompt"})
        self._tokens.inc(sum(lengths), {"adapter": adapter, "kind": "generated"})
        self._first_token.observe(first_s)
        if max(lengths) > 1:
            self._per_token.observe((all_s - first_s) / (max(lengths) - 1))

    def _label(self, name: str) -> str:
        if len(self._labels) < _MAX_ADAPTER_LABELS:
            self._labels.add(name)
        return name if name in self._labels else "other"


class LoadMetrics:
    def __init__(self) -> None:
        self._gauges = {name: Gauge(f"peft_serve_{name}", text) for name, text in _LOAD.items()}

    def record(self, load: Mapping[str, int]) -> None:
        for name, value in load.items():
            self._gauges[name].set(value)
