"""configs/company.yaml on tiny models: three bases and two teams, asked by real clients."""

import json
import os
import re
import shutil
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx2
import openai
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import expect
from sentence_transformers import SentenceTransformer

from serve_app.protocols.exchanges import ROW_ROUTES
from serve_app.serving.keys import digest_of
from tests.support import ROOT, encoders, speech
from tests.support.browser import launched, needs_chromium, phones_page
from tests.support.encoders import TEXTS
from tests.support.http import at_once
from tests.support.metrics import scrape
from tests.support.ray_server import BIN, free_port, loopback_environment, running, wait_for

pytestmark = pytest.mark.ray

HOOKS = """
from serve_app.errors import RequestError

def before(text):
    if "forbidden" in text:
        raise RequestError("That word is refused.")
    return text.replace("ana@example.com", "one")
"""
HIDDEN = ["chat:support-ticket", "support-ticket", "chat:support-dir", "chat:support-prod"]
HIDDEN += ["rerank", "rerank:base", "chat", "chat:base", "broken"]
"""From the key `sales`."""
CHAT = [{"role": "user", "content": "the river"}]


def secret(name):
    return f"secret-of-{name}"


@pytest.fixture(scope="module")
def collector():
    """Receives traces as OpenTelemetry's collector does."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", spans=spans)
        server.shutdown()


@pytest.fixture(scope="module")
def site(tmp_path_factory, base, adapters, collector):
    root = tmp_path_factory.mktemp("company")
    bert = encoders.save_encoder(root / "bert")
    embedder = encoders.train(SentenceTransformer(str(bert), device="cpu"), root / "embedder")
    ranker = encoders.save_classifier(root / "ranker", bert, labels=["score"])
    shutil.copytree(adapters["dora"], root / "adapters/support-dir")
    shutil.copytree(adapters["dora"], root / "new/third")
    (root / "failing.py").write_text("import what_is_not_there")
    (root / "hooks.py").write_text(HOOKS)

    config = yaml.safe_load((ROOT / "configs/company.yaml").read_text())
    args = config["applications"][0]["args"]
    models = args["models"]
    models["chat"] = {
        "model": base,
        "adapters": {"sales-reply": adapters["one"], "support-ticket": adapters["two"]},
        "adapter_dir": root / "adapters",
        "aliases": {"support-prod": "support-ticket", "sales-trial": "support-ticket"},
        "load_roots": root / "new",
    }
    models["embed"] = {"model": root / "embedder", "hooks": root / "hooks.py"}
    models["rerank"]["model"] = root / "ranker"
    models["broken"] = {"model": base, "hooks": root / "failing.py"}
    models["broken"]["autoscaling"] = {"min_replicas": 0}
    for name, key in args["keys"].items():
        key["sha256"] = digest_of(secret(name).encode())
    args["keys"]["thrifty"] = {"sha256": digest_of(b"secret-of-thrifty"), "tokens_per_minute": 20}
    args |= {"usage_log": root / "usage", "num_gpus": 0, "dtype": "float32"}
    port = free_port()
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    config = json.loads(json.dumps(config, default=str))
    file = root / "company.yaml"
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    tracing = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
    }
    with running([BIN / "serve", "run", file, "--address", "local"], port, tracing) as server:
        server.wait_until_healthy()
        yield SimpleNamespace(**locals())


def client(site, name):
    return openai.OpenAI(base_url=f"{site.server.url}/v1", api_key=secret(name), max_retries=0)


def http(site, name):
    headers = {"authorization": f"Bearer {secret(name)}"}
    return httpx2.Client(base_url=site.server.url, headers=headers, timeout=200)


def complete(site, key, model, prompt="the river", **more):
    asked = {"model": model, "prompt": prompt, "max_tokens": 6, "temperature": 0} | more
    return client(site, key).completions.create(**asked)


def test_listing_wakes_no_base(site):
    def ids(key):
        return {each.id for each in client(site, key).models.list()}

    assert ids("sales") == {"chat:sales-reply", "chat:sales-trial", "embed"}
    ours = {"chat:support-ticket", "chat:support-dir", "chat:support-prod"}
    assert ids("support") == {"chat", "embed", "rerank", *ours}
    assert {"broken", "embed:base", "chat:sales-reply"} < ids("ops")
    assert not site.server.replicas("Model-rerank") + site.server.replicas("Model-broken")


def test_two_teams_use_three_bases(site, references):
    asked = [("sales", "chat:sales-reply"), ("support", "support-ticket"), ("support", "chat")]
    replies = at_once(lambda each: complete(site, *each), asked)
    expected = [references[name].text("the river", 6) for name in ("one", "two", "base")]
    assert [each.choices[0].text for each in replies] == expected
    assert [each.model for each in replies] == ["chat:sales-reply", "chat:support-ticket", "chat"]

    vectors = client(site, "sales").embeddings.create(model="embed", input=TEXTS).data
    wanted = site.embedder.encode(TEXTS, normalize_embeddings=True)
    torch.testing.assert_close(
        torch.tensor([each.embedding for each in vectors]), torch.tensor(wanted), atol=1e-4, rtol=0
    )

    pairs = encoders.make_tokenizer()([TEXTS[0]] * 4, TEXTS, padding=True, return_tensors="pt")
    order = site.ranker(**pairs).logits[:, 0].argsort(descending=True).tolist()
    body = {"model": "rerank", "query": TEXTS[0], "documents": TEXTS}
    results = http(site, "support").post("/rerank", json=body).json()["results"]
    assert [each["index"] for each in results] == order


def test_names_that_are_unclear(site):
    unnamed = http(site, "sales").post("/", json={"inputs": "one"})
    assert "has no default, so name one" in unnamed.json()["error"]
    with pytest.raises(openai.BadRequestError, match="each have 'base'. Write BASE:ADAPTER"):
        complete(site, "ops", "base")
    blend = {"adapters": {"chat:sales-reply": 1, "embed:base": 1}}
    with pytest.raises(openai.BadRequestError, match="takes one base"):
        complete(site, "ops", "chat", extra_body=blend)


def ask_for(session, route, name):
    """The status and the text of a request that names `name` in that route's way."""
    bodies = {
        "inputs": {"inputs": "a"},
        "/v1/completions /tokenize": {"prompt": "a"},
        "/v1/chat/completions": {"messages": CHAT},
        "/v1/messages /v1/messages/count_tokens": {"messages": CHAT, "max_tokens": 2},
        "/v1/responses /v1/embeddings /classify": {"input": "a"},
        "/inference/v1/generate": {"token_ids": [5]},
        "/rerank /v1/rerank /v2/rerank": {"query": "a", "documents": ["b"]},
        "/score /v1/score": {"text_1": "a", "text_2": "b"},
        "/detokenize": {"tokens": [5]},
    }
    body = next((each for paths, each in bodies.items() if route in paths.split()), {"inputs": "a"})
    if route == "blend":
        reply = session.post("/", json=body | {"adapters": {name: 0.5}})
    elif route == "/v1/models/":
        reply = session.get(route + name)
    elif route in ("/tokenizer_info", "/info", "/server_info"):
        reply = session.get(route, params={"model": name})
    elif "audio" in route:
        file = speech.encoded(speech.sound(0.1))
        reply = session.post(route, data={"model": name}, files={"file": file})
    else:
        reply = session.post(route, json=body | {"model": name})
    return reply.status_code, reply.text


ROUTES = [*ROW_ROUTES, "/tokenize", "/detokenize", "/v1/messages/count_tokens", "/tokenizer_info"]
ROUTES += ["/v1/models/", "blend"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_hidden_name_is_like_one_that_is_not_there(site, route):
    session = http(site, "sales")

    @settings(max_examples=12, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(HIDDEN))
    def check(name):
        status, text = ask_for(session, route, name)
        assert status in (404, 422), text
        said = re.sub(r"named '[^']*'", "", text)
        assert not re.search("support|rerank|broken", said)
        if name not in ("chat", "chat:base"):
            absent = name[:-1] + "_"
            assert (status, text.replace(name, absent)) == ask_for(session, route, absent)

    check()


def test_no_route_shows_a_hidden_name_and_only_an_admin_changes_anything(site):
    sales = http(site, "sales")
    assert complete(site, "sales", "chat:sales-trial").model == "chat:sales-trial"
    document = sales.get("/openapi.json").json()["paths"]
    for path, methods in document.items():
        for method in methods:
            route = path.replace("{name}", "chat:sales-trial")
            stranger = httpx2.request(method, site.server.url + route)
            assert stranger.status_code == (200 if path == "/health" else 401), path
            reply = sales.request(method, route, json={"lora_name": "chat:sales-x"})
            assert not re.search('support-|rerank"|broken"', reply.text), path
            changes = re.search("lora_adapter|aliases|pause|resume", path)
            assert (reply.status_code == 403) == bool(changes), path
    for route in ("/info", "/server_info"):
        assert ask_for(sales, route, "rerank")[0] == ask_for(sales, route, "reran_")[0] == 422
    assert not scrape(sales)("requests_total", key="support")
    assert scrape(sales)("requests_total", key="sales", base="chat")
    assert scrape(http(site, "ops"))("requests_total", key="support", adapter="chat:support-ticket")


def test_an_admin_loads_an_adapter_and_moves_an_alias(site, references):
    ops = http(site, "ops")
    load = {"lora_name": "chat:sales-new", "lora_path": str(site.root / "new/third")}
    ops.post("/v1/load_lora_adapter", json=load).raise_for_status()
    ops.put("/v1/aliases/chat:sales-prod", json={"adapters": "sales-new"}).raise_for_status()
    reply = complete(site, "sales", "sales-prod")
    assert (reply.model, reply.choices[0].text) == (
        "chat:sales-new",
        references["dora"].text("the river", 6),
    )
    assert ops.post("/v1/load_lora_adapter", json=load | {"lora_name": "chta:x"}).status_code == 404
    ops.post("/load_lora_adapter?model=chat", json=load | {"lora_name": "x"}).raise_for_status()
    ops.post("/pause?model=embed&mode=wait").raise_for_status()
    assert [ops.get(f"/info?model={each}").json()["paused"] for each in ("chat", "embed")] == [
        False,
        True,
    ]
    complete(site, "sales", "sales-prod")
    ops.post("/resume").raise_for_status()


def test_keys_share_no_prefix(site):
    def cached(key):
        more = {"prompt": "the river " * 40, "extra_body": {"cache_salt": "same"}}
        return complete(site, key, "chat", **more).usage.prompt_tokens_details.cached_tokens

    assert cached("support") == cached("ops") == 0 < cached("support")


def test_a_key_that_has_used_its_tokens_is_told_when_to_return(site):
    complete(site, "thrifty", "chat", max_tokens=30, extra_body={"ignore_eos": True})
    with pytest.raises(openai.RateLimitError) as refused:
        complete(site, "thrifty", "chat")
    headers = refused.value.response.headers
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-remaining-tokens"]) == (
        "20",
        "0",
    )
    assert int(headers["retry-after"]) > 5
    complete(site, "support", "chat")


def test_the_usage_log_adds_up_to_the_replies(site):
    def records():
        lines = "".join(file.read_text() for file in (site.root / "usage").iterdir())
        found = map(json.loads, lines.splitlines())
        return [each for each in found if each["request_id"].startswith("counted")]

    marked = {"extra_headers": {"x-request-id": "counted"}}
    *_, streamed = complete(
        site, "support", "chat", stream=True, stream_options={"include_usage": True}, **marked
    )
    replies = [
        streamed,
        complete(site, "support", "chat", ["one", "the river"], n=3, temperature=1, **marked),
        complete(site, "support", "chat", echo=True, max_tokens=0, **marked),
        complete(site, "support", "chat", n=2, extra_body={"num_beams": 3}, **marked),
        client(site, "support").embeddings.create(model="embed", input=TEXTS, **marked),
    ]
    wait_for(lambda: len(records()) == 5, "the records")
    for record, reply in zip(records(), replies, strict=True):
        assert (record["key"], record["model"]) == ("support", reply.model)
        assert record["prompt_tokens"] == reply.usage.prompt_tokens
        assert record["prompt_tokens"] + record["completion_tokens"] == reply.usage.total_tokens

    endless = {"stream": True, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
    with complete(site, "support", "chat", **endless, **marked) as stream:
        next(stream)
    wait_for(lambda: len(records()) == 6, "the record of a request that was cut off")
    assert records()[-1]["completion_tokens"] > 0
    assert "river" not in str(records())


def test_a_trace_continues_the_callers(site, collector):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    headers = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-01"}
    reply = complete(site, "support", "chat:support-dir", extra_headers=headers)

    def spans():
        return {each.name: each for each in collector.spans if each.trace_id.hex() == trace_id}

    wait_for(lambda: len(spans()) == 5, "the spans")
    phases = spans()
    whole = phases.pop("text_completion chat:support-dir")
    assert whole.parent_span_id.hex() == "00f067aa0ba902b7"
    assert list(phases) == ["load", "queue", "prompt", "generation"]
    assert {each.parent_span_id for each in phases.values()} == {whole.span_id}
    assert phases["load"].end_time_unix_nano > phases["load"].start_time_unix_nano
    counts = {each.key: each.value.int_value for each in whole.attributes}
    assert counts["gen_ai.usage.output_tokens"] == reply.usage.completion_tokens
    assert "river" not in str(collector.spans)


def test_a_hook_changes_or_refuses_a_text(site):
    embed = client(site, "support").embeddings.create
    [found] = embed(model="embed", input="ask ana@example.com").data
    expected = site.embedder.encode("ask one", normalize_embeddings=True)
    assert found.embedding == pytest.approx(expected, abs=1e-4)
    with pytest.raises(openai.BadRequestError, match="That word is refused"):
        embed(model="embed", input="forbidden")


def test_bulk_work_leaves_room_for_a_short_request(site):
    texts = [f"{TEXTS[1]} {n}" for n in range(128)]
    asked = [texts] * 8 + [["one"]] * 8
    session = http(site, "support")
    replies = at_once(
        lambda each: session.post("/v1/embeddings", json={"model": "embed", "input": each}), asked
    )
    assert Counter(each.status_code for each in replies) == {200: 16}


@needs_chromium
def test_the_playground_chooses_among_a_keys_bases(site):
    with launched() as browser, phones_page(browser, site.server.url) as page:
        page.goto(f"{site.server.url}/playground")
        page.get_by_label("API key").fill(secret("sales"))
        page.keyboard.press("Enter")
        expect(page.locator("#base option")).to_have_text(["chat", "embed"])
        expect(page.locator("#models")).to_contain_text("sales-reply")
        page.locator("#base").select_option("embed")
        expect(page.locator("#models")).to_have_text("embedder")
        page.get_by_label("Prompt").fill("one")
        page.locator("#go").click()
        expect(page.locator(".text")).to_contain_text("32 dimensions")


def test_keys_change_without_a_restart(site):
    replicas = {*site.server.replicas("ServeReplica:llm")}
    rotated = site.args["keys"]["support"] | {"sha256": digest_of(b"secret-of-newer")}
    changes = {"name": "Ingress", "user_config": {"keys": {"support": rotated, "thrifty": None}}}
    site.config["applications"][0]["deployments"] = [changes]
    site.file.write_text(yaml.safe_dump(site.config, sort_keys=False))
    dashboard = re.search(r"dashboard at \S*?(127\.0\.0\.1:\d+)", site.server.log)[1]
    command = [BIN / "serve", "deploy", site.file, "--address", f"http://{dashboard}"]
    subprocess.run(command, env=os.environ | loopback_environment(site.server.home), check=True)
    wait_for(lambda: http(site, "newer").get("/v1/models").is_success, "the new key")
    assert [http(site, old).get("/info").status_code for old in ("support", "thrifty")] == [401] * 2
    complete(site, "newer", "chat")
    assert replicas <= {*site.server.replicas("ServeReplica:llm")}
    assert "secret-of" not in site.server.log


def test_a_broken_base_holds_up_no_other(site):
    with pytest.raises(httpx2.TimeoutException):
        http(site, "ops").post("/", json={"inputs": "a", "model": "broken"}, timeout=5)
    wait_for(lambda: "what_is_not_there" in site.server.log, "its failure")
    assert complete(site, "sales", "chat:sales-reply").choices[0].text
    assert httpx2.get(f"{site.server.url}/health").is_success
    assert "broken" in {each.id for each in client(site, "ops").models.list()}
