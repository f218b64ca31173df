"""Scale and route on rows. Ray counts calls, and one call stands for any number of rows."""

from typing import Any

from ray.serve.config import AutoscalingContext
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from serve_app.serving.ray_private import deployment_of
from serve_app.serving.wire.messages import ROWS, Group
from serve_app.serving.wire.placement import placement_of


def scale_on_rows(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """The replicas wanted. Serve applies its bounds, its delays and the cold start."""
    if not context.current_num_replicas or context.config is None:
        return context.target_num_replicas, {}
    reported = (context.aggregated_metrics or {}).get(ROWS, {})
    rows = sum(reported.get(replica, 0) for replica in context.running_replicas)
    return (rows + context.total_queued_requests) / context.config.target_ongoing_requests, {}


class PlacementRouter(RequestRouter):
    """Passes the replicas' reports to the Placement, and sends each call where that says."""

    # Serve would pass over a replica that takes 0.1 s to report its queue, as a busy one does.
    queue_len_response_deadline_s = 2
    max_queue_len_response_deadline_s = 2

    def initialize_state(self, **kwargs: object) -> None:
        self._placement = placement_of(*deployment_of(self))

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        self._placement.update({r.replica_id.unique_id: r.routing_stats or {} for r in replicas})
        super().update_replicas(replicas)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        group = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            group = next((arg for arg in pending_request.args if isinstance(arg, Group)), None)
        if group:
            ranked = self._placement.rank(group.replica, group.rows)
        else:
            ranked = self._placement.rank(None, ())
        places = {name: place for place, name in enumerate(ranked)}
        replicas = sorted(
            candidate_replicas, key=lambda r: places.get(r.replica_id.unique_id, len(places))
        )
        return [[replica] for replica in replicas]
