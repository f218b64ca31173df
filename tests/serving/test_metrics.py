from serve_app.events import Start
from serve_app.serving.observe.metrics import RequestMetrics, exposition
from serve_app.serving.observe.record import Record
from tests.support.metrics import parse


def ended(outcome, start):
    return Record(request_id="", key="", base="", outcome=outcome, seconds=1, start=start)


def test_labels_are_bounded_and_a_crowd_does_not_hide_a_canary():
    metrics = RequestMetrics()
    for index in range(300):
        metrics.record(ended("ok", Start(f"a{index}", 1, None, version="v")))
    canary = Start('new "one"\n', 1, None, version="w", is_aliased=True)
    metrics.record(ended("generation", canary))
    values = parse(exposition({("Ingress", ""): [("r", metrics.collect())]}).decode())
    assert len(values("requests_total")) == 102
    assert values("requests_total", adapter="other") == [200]
    assert values("requests_total", adapter='new "one"\n', version="w", replica="r") == [1]
