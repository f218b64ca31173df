"""The ingress's end of the wire: send groups, deliver their events, and notice lost rows."""

import asyncio
import contextvars
import logging
import uuid
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from serve_app.errors import Fault, RequestError, for_the_log
from serve_app.events import Event, Failure, is_last
from serve_app.messages import RowSpec
from serve_app.serving.wire.messages import Accepted, Declined, Group

logger = logging.getLogger(__name__)

REPLICA_ERRORS = (RayError, RayServeException)
RETRY_AFTER_S = 0.5
_GATHER_CANCELS_S = 0.02
_REMEMBERED_WITHDRAWALS = 10_000


def replica_lost() -> RequestError:
    return RequestError("The model replica that ran this request was lost.", Fault.UNAVAILABLE)


def _fault_in_replica(error: Exception) -> RequestError | None:
    """The error for a call that raised in a replica that is still there, or else None."""
    gone = (*REPLICA_ERRORS, asyncio.CancelledError)
    if not isinstance(error, RayTaskError) or isinstance(error.cause, gone):
        return None
    logger.error("A call to the model raised %s", for_the_log(error.cause))
    message = f"The model raised {type(error.cause).__name__}; the server's log has more."
    return RequestError(message, Fault.GENERATION)


class Lost(Enum):
    """A row's end when no more of its events can come."""

    BEFORE_IT_RAN = auto()
    WHILE_IT_RAN = auto()
    WITH_A_WITHDRAWN_CALL = auto()
    """It had joined a call that this ingress was cancelling. Nothing is wrong with the replica."""
    DECLINED = auto()


@dataclass
class _Awaited:
    receive: Callable[[Event | Lost], None]
    call: str | None = None
    """The call that is to bring its events."""


class ModelLink:
    def __init__(self, model: DeploymentHandle[Any]) -> None:
        self._model = model
        self._streaming = model.options(method_name="generate", stream=True)
        self._stream_key = uuid.uuid4().hex
        self._rows: dict[str, _Awaited] = {}
        self._calls: set[str] = set()
        self._unanswered: dict[str, asyncio.Task[None]] = {}
        self._withdrawn = deque[str](maxlen=_REMEMBERED_WITHDRAWALS)
        self._to_cancel: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, spec: RowSpec, receive: Callable[[Event | Lost], None]) -> None:
        """`receive` gets the row's events, and exactly one end unless the row is abandoned."""
        self._rows[spec.id] = _Awaited(receive)

    def send(self, specs: list[RowSpec], replica: str | None = None) -> None:
        wanted = [spec for spec in specs if spec.id in self._rows]
        group = Group(uuid.uuid4().hex, self._stream_key, wanted, replica)
        if group.rows:
            self._assign(group, group.id)
            self._calls.add(group.id)
            self._unanswered[group.id] = self.spawn(self._call(group))

    def abandon(self, row_ids: Iterable[str]) -> None:
        for row_id in row_ids:
            row = self._rows.pop(row_id, None)
            if row is None or row.call is None:
                continue
            self._cancel(row_id)
            # Or calls would pile up in Ray's queue for as long as there is no replica.
            if row.call in self._unanswered and not self._rows_of(row.call):
                self._unanswered.pop(row.call).cancel()
                self._calls.discard(row.call)
                self._withdrawn.append(row.call)
                self._start_a_new_stream()

    async def ask(self, method: str, arguments: tuple[object, ...], retries: int) -> Any:
        """Call `Model.ask` on any replica, and again if that one is lost."""
        for _ in range(1 + retries):
            try:
                call: Any = self._model.options(method_name="ask").remote(method, *arguments)
                answer = await call
            except REPLICA_ERRORS as error:
                fault = _fault_in_replica(error)
                if fault:
                    raise fault from None
                await asyncio.sleep(RETRY_AFTER_S)
                continue
            except asyncio.CancelledError:
                call.cancel()
                raise
            if isinstance(answer, RequestError):
                raise answer
            return answer
        raise replica_lost()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` to its end, whatever becomes of the request that started it."""
        # Ray cancels the calls that are made in a cancelled request's context.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _call(self, group: Group) -> None:
        replies: Any = None
        end: Lost | RequestError = Lost.BEFORE_IT_RAN
        try:
            replies = self._streaming.remote(group)
            async for reply in replies:
                if isinstance(reply, Accepted):
                    end = self._accept(group, reply.stream_id)
                    continue
                if isinstance(reply, Declined):
                    end = Lost.DECLINED
                    continue
                has_strays = self._deliver(reply)
                is_awaited = self._unanswered or self._rows_of(group.id)
                if has_strays and not is_awaited:
                    # Only abandoned rows are left, and no broadcast reaches a draining replica.
                    self._start_a_new_stream()
                    replies.cancel()
                    break
        except REPLICA_ERRORS as error:
            logger.warning("A call to the model ended with %s.", type(error).__name__)
            end = _fault_in_replica(error) or end
        except asyncio.CancelledError:
            replies.cancel()
            raise
        finally:
            self._unanswered.pop(group.id, None)
            self._calls.discard(group.id)
            for row_id in self._rows_of(group.id):
                last = Failure(row_id, end) if isinstance(end, RequestError) else end
                row = self._rows.pop(row_id, None)
                if row:
                    row.receive(last)

    def _accept(self, group: Group, stream_id: str) -> Lost:
        """Returns the end that its rows have if they are left when its own call ends."""
        self._unanswered.pop(group.id, None)
        if stream_id in self._calls:
            self._assign(group, stream_id)
        elif stream_id in self._withdrawn:
            return Lost.WITH_A_WITHDRAWN_CALL
        return Lost.WHILE_IT_RAN

    def _start_a_new_stream(self) -> None:
        """So that later groups cannot join a call that is being cancelled."""
        self._stream_key = uuid.uuid4().hex

    def _assign(self, group: Group, call: str) -> None:
        for spec in group.rows:
            row = self._rows.get(spec.id)
            if row:
                row.call = call

    def _rows_of(self, call: str) -> list[str]:
        return [row_id for row_id, row in self._rows.items() if row.call == call]

    def _deliver(self, events: list[Event]) -> bool:
        """Returns whether the replica still runs a row that nobody waits for."""
        has_strays = False
        for event in events:
            find = self._rows.pop if is_last(event) else self._rows.get
            row = find(event.row_id, None)
            if row:
                row.receive(event)
            elif not is_last(event):  # its cancellation overtook it
                self._cancel(event.row_id)
                has_strays = True
        return has_strays

    def _cancel(self, row_id: str) -> None:
        if not self._to_cancel:
            self.spawn(self._send_cancels())
        self._to_cancel.add(row_id)

    async def _send_cancels(self) -> None:
        await asyncio.sleep(_GATHER_CANCELS_S)
        row_ids = list(self._to_cancel)
        self._to_cancel.clear()
        with suppress(*REPLICA_ERRORS):  # a replica that is gone has no rows to free
            await self._model.broadcast("cancel", row_ids).results_async()
