import asyncio
from types import SimpleNamespace

import pytest
from ray import serve
from ray.exceptions import ActorUnavailableError
from ray.serve._private.common import ReplicaState

from serve_app.errors import RequestError
from serve_app.serving.application import _max_replicas
from serve_app.serving.observe.health import Health
from serve_app.serving.wire.placement import Placement
from serve_app.settings import Autoscaling


def replicas(monkeypatch, status, routed=None):
    monkeypatch.setattr(serve, "get_replica_context", lambda: SimpleNamespace(app_name="llm"))
    monkeypatch.setattr(serve, "status", status)
    placement = Placement()
    if routed is not None:
        placement.update({name: {} for name in routed})
    return asyncio.run(Health("Model", placement, may_sleep=False).replicas())


def test_a_replica_on_a_draining_node_still_counts(monkeypatch):
    states = {ReplicaState.PENDING_MIGRATION: 1, ReplicaState.STARTING: 1}
    model = SimpleNamespace(replica_states=states, status="HEALTHY")
    status = SimpleNamespace(applications={"llm": SimpleNamespace(deployments={"Model": model})})
    assert replicas(monkeypatch, lambda: status) == 1


def test_while_the_controller_is_down_the_routers_replicas_count(monkeypatch):
    def down():
        raise ActorUnavailableError("it is restarting", None)

    assert replicas(monkeypatch, down, routed=["a", "b"]) == 2
    with pytest.raises(RequestError, match="No model replica"):
        replicas(monkeypatch, down, routed=[])


@pytest.mark.parametrize(
    ("autoscaling", "gpus", "nodes", "most"),
    [
        ({}, 0, [{"CPU": 2}], 1),
        ({}, 1, [{"CPU": 64, "GPU": 1}], 1),
        ({}, 0.5, [{"CPU": 64, "GPU": 1}, {"CPU": 64}], 2),
        ({}, 1, [{"CPU": 64, "GPU": 8}], 4),
        ({"min_replicas": 6}, 1, [{"CPU": 2}], 6),
        ({"max_replicas": 9}, 1, [{"CPU": 2}], 9),
    ],
)
def test_by_default_no_replica_is_wanted_that_has_no_place(autoscaling, gpus, nodes, most):
    assert (
        _max_replicas(Autoscaling(**autoscaling), {"num_gpus": gpus, "num_cpus": 2}, nodes) == most
    )
