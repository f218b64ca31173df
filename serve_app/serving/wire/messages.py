"""What travels between the two deployments.

Ray's cost is per message, and rows of many groups run in the same step. So a replica keeps one
stream open to each ingress: the first call carries the events of every group that arrives while
it lasts, and the later calls only say which call that is.
"""

from dataclasses import dataclass

from serve_app.events import Event
from serve_app.messages import RowSpec

INGRESS = "Ingress"
MODEL = "Model"

ROWS = "rows"
ADAPTERS = "adapters"
"""The keys under which a replica reports its load, and the adapters that it holds."""


def model_deployment(base: str) -> str:
    """The deployment's name. `base` is empty unless there are several."""
    return f"{MODEL}-{base}" if base else MODEL


def is_model_deployment(name: str) -> bool:
    return name.partition("-")[0] == MODEL


@dataclass(frozen=True)
class Group:
    id: str
    stream_key: str
    """Groups with the same one share a stream. Each ingress has its own."""
    rows: list[RowSpec]
    replica: str | None = None
    """Where it should go, if that replica is still there."""


@dataclass(frozen=True)
class Accepted:
    """A call's first message."""

    stream_id: str
    """The group whose call brings this group's events."""


@dataclass(frozen=True)
class Declined:
    """The only message of a replica that has failed, and that Serve has yet to replace."""


Reply = Accepted | Declined | list[Event]
