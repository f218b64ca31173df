"""What is measured. Each figure goes to `GET /metrics`, and to Ray's exporter with `ray_` added."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace

import prometheus_client as prometheus
from prometheus_client.core import Metric
from ray.serve import metrics as ray_metrics

from serve_app.events import Start
from serve_app.serving.observe.record import Record

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]

_PREFIX = "peft_serve_"
_MAX_ADAPTER_LABELS = 100
_SECONDS = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300]
_BASE = ("base",)
_WHO = ("base", "key", "adapter", "version")
_LOAD = {
    "rows_running": "Rows in the running batch.",
    "rows_waiting": "Rows that wait inside a replica.",
    "adapters_in_use": "Adapters with a row in flight.",
    "adapter_loads": "Adapters loaded on first use.",
    "update_failed": "1 if the replica refused the latest user_config.",
    "gpus_missing": "GPUs that Ray granted the replica, and that torch does not see.",
    "kv_tokens_used": "KV cache held by rows, in tokens.",
    "kv_tokens_total": "The KV budget, in tokens.",
    "prefix_tokens_reused": "Prompt tokens served from the prefix cache.",
    "adapter_bytes_used": "The adapters that the continuous engine holds on the device.",
    "draft_tokens": "Tokens that speculation has guessed.",
    "draft_tokens_accepted": "How many of those were right.",
}
_TOTALS = ("adapter_loads", "prefix_tokens_reused", "draft_tokens", "draft_tokens_accepted")
_METHODS = {"Counter": "inc", "Gauge": "set", "Histogram": "observe"}


class _Instrument:
    """One metric in both libraries, whose classes and methods have the same names."""

    def __init__(
        self,
        registry: prometheus.CollectorRegistry | None,
        kind: str,
        name: str,
        text: str,
        labels: tuple[str, ...] = (),
        buckets: Sequence[float] = (),
    ) -> None:
        self._method = _METHODS[kind]
        self._labels = labels
        name = _PREFIX + name
        ours = {"buckets": buckets} if buckets else {}
        rays = {"boundaries": buckets} if buckets else {}
        self.exported = getattr(prometheus, kind)(name, text, labels, registry=registry, **ours)
        self._rays = getattr(ray_metrics, kind)(name, text, tag_keys=labels, **rays)

    def record(self, value: float, *labels: str) -> None:
        getattr(self.exported.labels(*labels) if labels else self.exported, self._method)(value)
        getattr(self._rays, self._method)(value, dict(zip(self._labels, labels, strict=True)))


class RequestMetrics:
    """One ingress replica's. Only names that a replica has answered to become labels."""

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        add = partial(_Instrument, self._registry)
        # Aliases have a hundred of their own, so that no crowd of adapters hides a canary.
        self._labelled: dict[bool, set[tuple[str, str]]] = {False: set(), True: set()}
        self._requests = add("Counter", "requests", "Requests.", (*_WHO, "outcome"))
        self._tokens = add("Counter", "tokens", "Tokens.", (*_WHO, "kind"))
        self._first_token, self._per_token, self._whole = (
            add("Histogram", name, text, _WHO, _SECONDS)
            for name, text in (
                ("first_token_seconds", "Time to a request's first token."),
                ("token_seconds", "A request's mean time for each later token."),
                ("request_seconds", "Time to the end of a request that succeeded."),
            )
        )
        sizes = [1, 2, 4, 8, 16, 32, 64]
        self.group_rows = add("Histogram", "group_rows", "Rows in a group.", _BASE, sizes)
        self._pending = add("Gauge", "pending_rows", "Rows that an ingress has admitted.", _BASE)
        self.paused = add("Gauge", "paused", "1 while a trainer has paused serving.", _BASE)
        self.usage_unwritten = add("Gauge", "usage_unwritten", "Records that `usage_log` lacks.")

    def record_pending(self, base: str, rows: int) -> None:
        self._pending.record(rows, base)

    def record(self, record: Record) -> None:
        adapter = self._label(record.start) if record.start else ("none", "none")
        who = (record.base, record.key, *adapter)
        self._requests.record(1, *who, record.outcome)
        used = {"prompt": record.prompt_tokens, "generated": record.completion_tokens}
        for kind, count in used.items():
            if count:  # Ray refuses to add 0
                self._tokens.record(count, *who, kind)
        if not record.results:
            return
        self._first_token.record(record.first_token_s, *who)
        if record.outcome == "ok":
            self._whole.record(record.seconds, *who)
        longest = max(len(result.updates) for result in record.results)
        if longest > 1:
            self._per_token.record((record.seconds - record.first_token_s) / (longest - 1), *who)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())

    def _label(self, start: Start) -> tuple[str, str]:
        who = (start.model, start.version)
        if len(self._labelled[start.is_aliased]) < _MAX_ADAPTER_LABELS:
            self._labelled[start.is_aliased].add(who)
        is_known = any(who in labelled for labelled in self._labelled.values())
        return who if is_known else ("other", "other")


class LoadMetrics:
    """One model replica's."""

    def __init__(self) -> None:
        self._instruments = {
            name: _Instrument(None, "Counter" if name in _TOTALS else "Gauge", name, text)
            for name, text in _LOAD.items()
        }
        self._last: Mapping[str, int] = {}

    def record(self, load: Mapping[str, int]) -> None:
        for name, value in load.items():
            if name not in _TOTALS:
                self._instruments[name].record(value)
            elif value > self._last.get(name, 0):  # Ray refuses to add 0
                self._instruments[name].record(value - self._last.get(name, 0))
        self._last = load

    def collect(self) -> list[Metric]:
        recorded = (self._instruments[name] for name in self._last)
        return [family for each in recorded for family in each.exported.collect()]


Snapshot = tuple[str, list[Metric]]
"""A replica's id, and its metrics."""


Labels = Mapping[str, str]


def exposition(
    deployments: Mapping[tuple[str, str], Sequence[Snapshot]],
    is_shown: Callable[[Labels], bool] = lambda _: True,
) -> bytes:
    """Prometheus' text. `deployments` are by their kind and their base.

    Replicas stay apart, since a sum would fall whenever one of them ends.
    """
    counts = Metric(f"{_PREFIX}replicas", "Replicas that answered this scrape.", "gauge")
    merged = {counts.name: counts}
    for (deployment, base), snapshots in deployments.items():
        counts.add_sample(
            counts.name, _set({"deployment": deployment, "base": base}), len(snapshots)
        )
        for replica, families in snapshots:
            for each in families:
                if each.name not in merged:
                    merged[each.name] = Metric(each.name, each.documentation, each.type)
                merged[each.name].samples += (
                    sample._replace(
                        labels=_set({"base": base, **sample.labels, "replica": replica})
                    )
                    for sample in each.samples
                    if is_shown(sample.labels)
                )
    return prometheus.generate_latest(SimpleNamespace(collect=merged.values))


def _set(labels: Labels) -> dict[str, str]:
    """Prometheus takes an empty label for none."""
    return {name: value for name, value in labels.items() if value}
