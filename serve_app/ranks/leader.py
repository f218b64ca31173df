"""Rank 0: it starts the other ranks, passes its calls on to them, and notices when one fails."""

import itertools
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from serve_app.errors import summary
from serve_app.ranks.group import RankError, Ranks, Returned
from serve_app.ranks.protocol import BEAT_S, Broadcast, Call, Done

_IMPORT_S = 300  # a follower is silent while it imports torch
_GRACE_S = 20
"""After one rank's error, the others have so long to end the same call."""


class Leader(Ranks):
    """Any thread may use it. Calls take turns, so all ranks make them in the same order."""

    def __init__(self, patience_s: float) -> None:
        """A rank that is silent for `patience_s` has failed."""
        super().__init__()
        self.failure: str | None = None
        self._patience_s = patience_s
        self._followers: list[_FollowerLink] = []
        self._turn = threading.Lock()
        self._caller: int | None = None
        self._keys = itertools.count()
        self._cleanup = ExitStack()

    def start(self, size: int, device: torch.device) -> None:
        """Each rank gets a card of its own, or an equal part of the CPU's threads."""
        self.size = size
        threads = torch.get_num_threads()
        share = max(1, threads // size)
        torch.set_num_threads(share)
        self._cleanup.callback(torch.set_num_threads, threads)
        for rank in range(1, size):
            environment = _environment(rank, size, device, share)
            link = _FollowerLink(rank, size, environment, self._patience_s, self._fail)
            self._followers.append(link)
        self.call(os.getpid)  # connecting would wait in vain for one that could not start
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        self.call(self.connect, f"{folder}/ranks", device)

    @property
    def pids(self) -> list[int]:
        return [os.getpid(), *(follower.process.pid for follower in self._followers)]

    @property
    def is_commanding(self) -> bool:
        return self.size > 1 and self._caller != threading.get_ident()

    def call(self, function: Callable[..., Returned], *args: Any) -> Returned:
        return self._command(function, args, None) if self.is_commanding else function(*args)

    def mirror(self, make: Callable[..., Returned], *args: Any) -> Returned:
        if not self.is_commanding:
            return make(*args)
        key = next(self._keys)
        twin = self._command(make, args, key)
        self.twins.add(twin, key)
        return twin

    def close(self) -> None:
        self._fail("The ranks have been stopped.")
        for follower in self._followers:
            follower.process.wait()
        self._cleanup.close()

    def _command(
        self, function: Callable[..., Returned], args: tuple[Any, ...], key: Hashable | None
    ) -> Returned:
        with self._turn:
            if self.failure:
                raise RankError(self.failure)
            call = Call(function, list(map(_as_sent, args)), key, self.twins.take_freed())
            message = self.twins.dumps(call)
            for follower in self._followers:
                follower.send(message)
            self._caller = threading.get_ident()
            try:
                for tensor in filter(torch.is_tensor, args):
                    self.broadcast(tensor.clone(memory_format=torch.contiguous_format))
                result = function(*args)
            except Exception as error:
                self._wait_for_the_others(summary(error))
                raise
            finally:
                self._caller = None
            error_of_another = self._wait_for_the_others(None)
            if error_of_another:
                raise RuntimeError(error_of_another)
            return result

    def _wait_for_the_others(self, own_error: str | None) -> str | None:
        """Returns an error of theirs. After an error the ranks go on, if they are in step."""
        errors = []
        is_in_step = True
        for follower in self._followers:
            done = follower.reply(_GRACE_S if own_error else None)
            is_in_step &= done is not None and done.collectives == self.collectives
            if done and done.error:
                errors.append(f"Rank {follower.rank} raised {done.error}")
        if not is_in_step:
            if own_error:
                errors.append(f"Rank 0 raised {own_error}")
            self._fail(errors[0] if errors else "The ranks have fallen out of step.")
        if self.failure:
            raise RankError(self.failure)
        return errors[0] if errors else None

    def _fail(self, cause: str) -> None:
        """Ending the others also ends a collective that waits for them."""
        self.failure = self.failure or cause
        for follower in self._followers:
            follower.process.kill()


class _FollowerLink:
    """One follower's process, and a thread that listens to it."""

    def __init__(
        self,
        rank: int,
        size: int,
        environment: dict[str, str],
        patience_s: float,
        fail: Callable[[str], None],
    ) -> None:
        self.rank = rank
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (theirs.fileno(), rank, size))
            self.process = subprocess.Popen(
                [sys.executable, "-m", "serve_app.ranks.follower", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())
        self._replies: queue.SimpleQueue[Done | None] = queue.SimpleQueue()
        self._patience_s = patience_s
        self._fail = fail
        threading.Thread(target=self._listen, name=f"rank {rank}", daemon=True).start()

    def send(self, message: bytes) -> None:
        with suppress(OSError):  # the listening thread says why
            self._connection.send_bytes(message)

    def reply(self, timeout_s: float | None) -> Done | None:
        """None if none came."""
        try:
            return self._replies.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _listen(self) -> None:
        try:
            cause = self._pass_on_replies()
        except (EOFError, OSError):
            cause = f"has ended with the status {self.process.wait()}."
        self._fail(f"Rank {self.rank} (process {self.process.pid}) {cause}")
        self._replies.put(None)

    def _pass_on_replies(self) -> str:
        """Until it fails. Beats are counted, not timed, so a pause of the machine is no failure."""
        patience_s: float = _IMPORT_S
        missed = 0
        since_its_reply = 0
        error = None
        while missed * BEAT_S < patience_s:
            if not self._connection.poll(BEAT_S):
                missed += 1
                continue
            missed = 0
            patience_s = self._patience_s
            done = self._connection.recv()
            since_its_reply = 0 if done else since_its_reply + 1
            if done:
                error = done.error
                self._replies.put(done)
            # Rank 0 has not ended the call, so it waits in a collective that will never be joined.
            if error and not self._replies.empty() and since_its_reply * BEAT_S > _GRACE_S:
                return f"raised {error}"
        return f"has been silent for {patience_s:.0f} s."


def _as_sent(argument: object) -> object:
    if isinstance(argument, Tensor):
        return Broadcast(tuple(argument.shape), argument.dtype)
    return argument


def _environment(rank: int, size: int, device: torch.device, threads: int) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(threads),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if device.type == "cuda":
        # Each rank calls its own card 0. The others stay visible, so that NCCL reaches them.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(size)))
        cards = visible.split(",")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards[rank:] + cards[:rank])
    return environment
