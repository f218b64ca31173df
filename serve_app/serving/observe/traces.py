"""A request's spans, under OpenTelemetry's GenAI conventions. They are made once it has ended."""

import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from serve_app import __version__
from serve_app.events import Embedded
from serve_app.serving.observe.record import Record

logger = logging.getLogger(__name__)

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_CHAT_ROUTES = ("/chat/completions", "/responses", "/messages")


class Traces:
    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("peft-serve", __version__)

    def add(self, record: Record, route: str, headers: Mapping[str, str]) -> None:
        # Where Ray Serve traces too, its own span has already continued the caller's.
        has_a_parent = trace.get_current_span().get_span_context().is_valid
        ended = time.time_ns()

        def at(seconds: float) -> int:
            return ended - round((record.seconds - seconds) * 1e9)

        operation = _operation(record, route)
        whole = self._tracer.start_span(
            f"{operation} {record.start.model}" if record.start else operation,
            context=None if has_a_parent else propagate.extract(headers),
            kind=trace.SpanKind.SERVER,
            attributes=_attributes(record, operation),
            start_time=at(0),
        )
        if record.outcome != "ok":
            whole.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(whole)
        for name, (begin, end) in _phases(record).items():
            self._tracer.start_span(name, inside, start_time=at(begin)).end(at(end))
        whole.end(ended)

    def close(self) -> None:
        self._provider.force_flush()


def configured_traces() -> Traces | None:
    """By the process's own provider, such as Ray Serve's, or else by the OTEL_ variables."""
    if isinstance(trace.get_tracer_provider(), TracerProvider):
        return Traces(trace.get_tracer_provider())
    usual = "otlp" if any(map(os.environ.get, _ENDPOINTS)) else "none"
    names = {each.strip() for each in (os.environ.get("OTEL_TRACES_EXPORTER") or usual).split(",")}
    if names == {"none"}:
        return None
    provider = TracerProvider()
    for name in names - {"none"}:
        exporter = _exporter(name)
        if exporter:
            provider.add_span_processor(BatchSpanProcessor(exporter))
    return Traces(provider)


def _exporter(name: str) -> Any:
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "grpc")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    # A platform may set those variables for every program, so this must not stop the server.
    logger.warning("No traces are sent, since %s is missing. Install `peft-serve[traces]`.", name)
    return None


def _operation(record: Record, route: str) -> str:
    if record.results and isinstance(record.results[0].pooled, Embedded):
        return "embeddings"
    return "chat" if route.endswith(_CHAT_ROUTES) else "text_completion"


def _attributes(record: Record, operation: str) -> dict[str, Any]:
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "peft_serve",
        "gen_ai.response.id": record.request_id,
        "gen_ai.response.model": record.start and record.start.model,
        "gen_ai.response.finish_reasons": [each.finish for each in record.results if each.finish],
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens,
        "error.type": None if record.outcome == "ok" else record.outcome,
        "peft_serve.key": record.key,
        "peft_serve.version": record.start and record.start.version,
    }
    return {name: value for name, value in attributes.items() if value}


def _phases(record: Record) -> dict[str, tuple[float, float]]:
    """In seconds from its arrival. The replica gives lengths, since its clock is another."""
    if not record.results:
        return {}
    start = record.results[0].start
    first_token = record.first_token_s
    running = max(0, first_token - start.prompt_s)
    loaded = min(start.load_s, running)
    phases = {"load": (0.0, loaded), "queue": (loaded, running), "prompt": (running, first_token)}
    if record.completion_tokens:
        phases["generation"] = (first_token, record.seconds)
    return phases
