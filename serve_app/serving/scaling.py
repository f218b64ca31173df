"""Scale and route on rows. Ray counts calls, and one call stands for any number of rows."""

import random
from typing import Any

from ray.serve.config import AutoscalingContext
from ray.serve.request_router import (
    FIFOMixin,
    PendingRequest,
    ReplicaID,
    RequestRouter,
    RunningReplica,
)

from serve_app.serving.wire import ROWS, Group


def scale_on_rows(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """The replicas wanted. Serve applies its bounds, its delays and the cold start."""
    if not context.current_num_replicas or context.config is None:
        return context.target_num_replicas, {}
    reported = (context.aggregated_metrics or {}).get(ROWS, {})
    rows = sum(reported.get(replica, 0) for replica in context.running_replicas)
    return (rows + context.total_queued_requests) / context.config.target_ongoing_requests, {}


class FewestRowsRouter(FIFOMixin, RequestRouter):
    """A replica's load is its last report, plus the rows sent to it since."""

    def initialize_state(self, **kwargs: object) -> None:
        self._loads: dict[ReplicaID, tuple[dict[str, Any], int]] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        self._loads = loads = {r.replica_id: self._load(r) for r in candidate_replicas}
        ranked = sorted(candidate_replicas, key=lambda r: (loads[r.replica_id][1], random.random()))
        if pending_request and ranked:
            pending_request.routing_context.should_backoff = True
            sent = sum(len(arg.requests) for arg in pending_request.args if isinstance(arg, Group))
            report, rows = loads[ranked[0].replica_id]
            loads[ranked[0].replica_id] = report, rows + sent
        return [[replica] for replica in ranked]

    def _load(self, replica: RunningReplica) -> tuple[dict[str, Any], int]:
        report, known = replica.routing_stats or {}, self._loads.get(replica.replica_id)
        return known if known and known[0] == report else (report, report.get(ROWS, 0))
