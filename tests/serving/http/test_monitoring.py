"""Who answered, `GET /metrics`, and the dashboard and alerts that read it."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import quote, unquote

import pytest
import yaml

from serve_app.files.locate import locate
from serve_app.files.versions import content_version
from tests.serving.http.conftest import HOSTILE_NAME
from tests.support import ROOT
from tests.support.http import payload
from tests.support.metrics import scrape
from tests.support.ray_server import BIN, wait_for

PROMTOOL = shutil.which("promtool", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")
needs_promtool = pytest.mark.skipif(not (PROMTOOL or os.environ.get("CI")), reason="needs promtool")
ALERTS = ROOT / "monitoring" / "alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "monitoring" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
BODIES = {
    "/": {"inputs": ["hi", "ho"]},
    "/generate_stream": {"inputs": "hi"},
    "/v1/completions": {"prompt": "hi", "stream": True},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hi"}]},
}


@pytest.mark.parametrize("path", BODIES)
def test_every_answer_names_its_adapter_and_version(server, http, adapters, base, path):
    for asked, name, folder in (("dora", "dora", adapters["dora"]), ("base", "tiny-llama", base)):
        version = content_version(locate(str(folder)))
        headers = http.post(path, json=BODIES[path] | {"model": asked}).headers
        assert (headers["x-adapter"], headers["x-adapter-version"]) == (name, version)
        assert http.get(f"/v1/models/{name}").json()["version"] == version
        assert version in http.get("/info").text
        line = f"Request {headers['x-request-id']}: ok, {name!r}, version {version}"
        wait_for(lambda line=line: line in server.log, "the log line")
        assert scrape(http)("requests_total", adapter=name, version=version, outcome="ok")


def test_any_name_stays_text_and_a_folder_has_a_version_before_it_loads(guarded, adapters):
    version = content_version(locate(str(adapters["two"])))
    assert guarded.get(f"/v1/models/{quote(HOSTILE_NAME)}").json()["version"] == version
    headers = guarded.post("/", json=payload("hi", HOSTILE_NAME, 2)).headers
    assert (unquote(headers["x-adapter"]), headers["x-adapter-version"]) == (HOSTILE_NAME, version)
    assert scrape(guarded)("first_token_seconds_count", adapter=HOSTILE_NAME)


def test_metrics_count_what_was_asked(http):
    before = scrape(http)
    http.post("/", json=payload(["one", "the river"], "two", 5, ignore_eos=True))
    http.post("/", json=payload("hi", "no-such-adapter"))
    after = scrape(http)

    def growth(name, **labels):
        return sum(after(name, **labels)) - sum(before(name, **labels))

    assert growth("requests_total", adapter="two", outcome="ok") == 1
    assert growth("requests_total", adapter="none", outcome="unknown_model") == 1
    assert growth("tokens_total", adapter="two", kind="generated") == 10
    for name in ("first_token", "token", "request"):
        assert growth(f"{name}_seconds_count", adapter="two") == 1
    assert (after("replicas"), len(after("kv_tokens_total"))) == ([1, 1], 1)


def test_a_handler_has_metrics_too(http):
    http.post("/bridge/", json={"inputs": "hi"})
    assert scrape(http, "/bridge/metrics")("requests_total", outcome="ok")[0] >= 1


def test_the_dashboard_and_the_alerts_read_what_is_exported(http):
    http.post("/", json=payload("hi"))
    text, used = http.get("/metrics").text, "\n".join([*QUERIES, *(r["expr"] for r in RULES)])
    assert {*re.findall(r"peft_serve_\w+", used)} <= {*re.findall(r"^(\w+){", text, re.MULTILINE)}
    labels = {
        *re.findall(r"(\w+)[=!]", used),
        *re.findall(r"\w+", " ".join(re.findall(r"by \(.*?\)", used))),
    }
    of_teams = {"base", "key"}  # test_company.py has these
    assert labels - {"job", "by", *of_teams} <= {*re.findall(r'(\w+)="', text)}


@needs_promtool
def test_prometheus_takes_the_dashboards_queries(tmp_path):
    rules = [{"record": "q", "expr": each.replace("$__rate_interval", "1m")} for each in QUERIES]
    (tmp_path / "rules").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run([PROMTOOL, "check", "rules", "--lint=none", tmp_path / "rules"], check=True)


FAULTS = {  # each series' values when all is well, and when the alert is due
    "PeftServeDown": {"up{": ("1+0", "0+0")},
    "PeftServeNoModelReplica": {
        "peft_serve_pending_rows{": ("0+0", "3+0"),
        'peft_serve_replicas{deployment="Model",': ("0+0", "0+0"),
    },
    "PeftServeErrors": {
        'peft_serve_requests_total{adapter="a",outcome="ok",': ("0+100", "0+100"),
        'peft_serve_requests_total{adapter="a",outcome="generation",': ("0+1", "0+10"),
    },
    "PeftServeOverloaded": {'peft_serve_requests_total{outcome="overloaded",': ("5+0", "5+1")},
    "PeftServeSlowFirstToken": {
        'peft_serve_first_token_seconds_bucket{le="5.0",': ("0+99", "0+50"),
        'peft_serve_first_token_seconds_bucket{le="10.0",': ("0+100", "0+100"),
        'peft_serve_first_token_seconds_bucket{le="+Inf",': ("0+100", "0+100"),
    },
    "PeftServeUpdateRefused": {"peft_serve_update_failed{": ("0+0", "1+0")},
    "PeftServeUsageUnwritten": {"peft_serve_usage_unwritten{": ("0+0", "4+0")},
    "PeftServeGpuMissing": {"peft_serve_gpus_missing{": ("0+0", "1+0")},
}


@needs_promtool
@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_an_alert_fires_on_its_fault_and_not_before(tmp_path, alert):
    def case(is_due):
        series = [
            {"series": f'{name}job="peft-serve"}}', "values": f"{values[is_due]}x20"}
            for name, values in FAULTS[alert].items()
        ]
        firing = {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": "20m",
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * is_due,
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}

    tests = {"rule_files": [str(ALERTS)], "tests": [case(False), case(True)]}
    (tmp_path / "tests").write_text(yaml.safe_dump(tests))
    subprocess.run([PROMTOOL, "test", "rules", tmp_path / "tests"], check=True)


def test_a_handlers_failures_are_counted(http):
    def failures():
        return sum(scrape(http, "/bridge/metrics")("requests_total", outcome="generation"))

    before = failures()
    assert http.post("/bridge/", json={"inputs": "fail"}).status_code == 424
    wait_for(lambda: failures() == before + 1, "it to be counted")


def test_running_totals_are_counters(http):
    text = http.get("/metrics").text
    for name in ("adapter_loads", "prefix_tokens_reused", "draft_tokens", "draft_tokens_accepted"):
        assert f"# TYPE peft_serve_{name}_total counter" in text
