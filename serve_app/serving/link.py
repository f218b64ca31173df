"""The ingress's end of the wire: send groups, deliver their events, and notice lost rows."""

import asyncio
import contextvars
import logging
import uuid
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.errors import Fault, RequestError
from serve_app.messages import Event, Failure, Request, is_last
from serve_app.serving.wire import Accepted, Group

logger = logging.getLogger(__name__)

REPLICA_ERRORS = (RayError, RayServeException)
_GATHER_CANCELS_S = 0.02


def replica_lost() -> RequestError:
    return RequestError("The model replica that ran this request was lost.", Fault.UNAVAILABLE)


@dataclass
class _Row:
    receive: Callable[[Event], None]
    call: str | None = None
    """The call that is to bring its events."""


class ModelLink:
    def __init__(self, model: DeploymentHandle[Any]) -> None:
        self._model = model
        self._streaming = model.options(method_name="generate", stream=True)
        self._id = uuid.uuid4().hex
        self._rows: dict[str, _Row] = {}
        self._calls: set[str] = set()
        self._unanswered: dict[str, asyncio.Task[None]] = {}
        self._to_cancel: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, request: Request, receive: Callable[[Event], None]) -> None:
        """`receive` gets the row's events, up to a last one, unless it is abandoned first."""
        self._rows[request.id] = _Row(receive)

    def send(self, requests: list[Request]) -> None:
        group = Group(uuid.uuid4().hex, self._id, [r for r in requests if r.id in self._rows])
        if group.requests:
            self._assign(group, group.id)
            self._calls.add(group.id)
            self._unanswered[group.id] = self.spawn(self._call(group))

    def abandon(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            row = self._rows.pop(request_id, None)
            if row is None or row.call is None:
                continue
            self._cancel(request_id)
            # Or calls would pile up in Ray's queue for as long as there is no replica.
            if row.call in self._unanswered and not self._rows_of(row.call):
                self._unanswered.pop(row.call).cancel()
                self._calls.discard(row.call)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` to its end, whatever becomes of the request that started it."""
        # Ray cancels the calls that are made in a cancelled request's context.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _call(self, group: Group) -> None:
        replies: Any = None
        try:
            replies = self._streaming.remote(group)
            async for reply in replies:
                if isinstance(reply, Accepted):
                    self._unanswered.pop(group.id, None)
                    if reply.carrier in self._calls:
                        self._assign(group, reply.carrier)
                else:
                    self._deliver(reply)
        except REPLICA_ERRORS as error:
            logger.warning("A call to the model ended with %s.", type(error).__name__)
        except asyncio.CancelledError:
            replies.cancel()
            raise
        finally:
            self._unanswered.pop(group.id, None)
            self._calls.discard(group.id)
            self._deliver([Failure(row, replica_lost()) for row in self._rows_of(group.id)])

    def _assign(self, group: Group, call: str) -> None:
        for request in group.requests:
            if row := self._rows.get(request.id):
                row.call = call

    def _rows_of(self, call: str) -> list[str]:
        return [request_id for request_id, row in self._rows.items() if row.call == call]

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            find = self._rows.pop if is_last(event) else self._rows.get
            if row := find(event.request_id, None):
                row.receive(event)
            elif not is_last(event):  # its cancellation overtook it
                self._cancel(event.request_id)

    def _cancel(self, request_id: str) -> None:
        if not self._to_cancel:
            self.spawn(self._send_cancels())
        self._to_cancel.add(request_id)

    async def _send_cancels(self) -> None:
        await asyncio.sleep(_GATHER_CANCELS_S)
        request_ids, self._to_cancel = list(self._to_cancel), set()
        with suppress(*REPLICA_ERRORS):  # a replica that is gone has no rows to free
            await self._model.broadcast("cancel", request_ids).results_async()
