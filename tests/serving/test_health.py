import asyncio
from types import SimpleNamespace

import pytest
from ray import serve
from ray.exceptions import ActorUnavailableError
from ray.serve._private.common import ReplicaState

from serve_app.errors import RequestError
from serve_app.serving.observe.health import Health
from serve_app.serving.wire.placement import Placement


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
    application = SimpleNamespace(deployments={"Model": model}, status="RUNNING")
    status = SimpleNamespace(applications={"llm": application})
    assert replicas(monkeypatch, lambda: status) == 1


def test_while_the_controller_is_down_the_routers_replicas_count(monkeypatch):
    def down():
        raise ActorUnavailableError("it is restarting", None)

    assert replicas(monkeypatch, down, routed=["a", "b"]) == 2
    with pytest.raises(RequestError, match="No model replica"):
        replicas(monkeypatch, down, routed=[])
