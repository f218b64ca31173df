"""Where Ray Serve traces requests itself, our spans become part of its traces."""

import json
import re

import httpx2
import pytest

from tests.support.ray_server import application, serve_run, wait_for

pytestmark = pytest.mark.ray

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER = "00f067aa0ba902b7"


def spans_of(server):
    """Serve's own exporter writes them to files, as indented JSON."""
    files = server.home.glob("ray/session_latest/logs/serve/spans/*")
    texts = re.findall(r"^{.*?^}", "".join(f.read_text() for f in files), re.MULTILINE | re.DOTALL)
    spans = map(json.loads, texts)
    return [span for span in spans if span["context"]["trace_id"] == f"0x{TRACE}"]


def test_our_spans_lie_under_those_of_serve(base):
    config = {
        "tracing_config": {"enabled": True},
        "applications": [application("llm", {"model": str(base), "engine": "padded"}, "/")],
    }
    with serve_run(config) as server:
        server.wait_until_healthy()
        body = {"inputs": "the river", "max_new_tokens": 2}
        headers = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
        httpx2.post(server.url, json=body, headers=headers, timeout=60).raise_for_status()

        def with_their_parents():
            spans = {span["context"]["span_id"]: span for span in spans_of(server)}
            known = {*spans, f"0x{CALLER}"}
            ours = [span for span in spans.values() if span["name"] == "generation"]
            is_whole = ours and all(span["parent_id"] in known for span in spans.values())
            return is_whole and (ours[0], spans)

        span, spans = wait_for(with_their_parents, "the spans", 60)
    names = []
    while span := spans.get(span["parent_id"]):
        names.append(span["name"])
    assert names[0].startswith("text_completion")
    assert names[-1] == "POST /"  # the proxy's
    assert "river" not in str(spans)
