"""The process of each rank but the first: it makes the calls that rank 0 sends."""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Hashable
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from serve_app.errors import summary
from serve_app.ranks.group import Ranks
from serve_app.ranks.protocol import BEAT_S, Broadcast, Call, Done


class Follower:
    def __init__(self, connection: Connection, ranks: Ranks) -> None:
        self._connection = connection
        self._ranks = ranks
        self._kept: dict[Hashable, object] = {}
        self._sending = threading.Lock()

    def serve(self) -> None:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        with suppress(EOFError, OSError):  # rank 0 has ended
            while True:
                self._send(self._answer(self._connection.recv_bytes()))

    @torch.no_grad()
    def _answer(self, message: bytes) -> Done:
        try:
            self._make(self._ranks.twins.loads(message))
        except Exception as error:
            return Done(self._ranks.collectives, summary(error))
        return Done(self._ranks.collectives)

    def _make(self, call: Call) -> None:
        for key in call.freed:
            self._kept.pop(key, None)
        self._ranks.twins.take_freed()  # only rank 0 passes those on
        result = call.function(*map(self._received, call.args))
        if call.key is not None:
            self._kept[call.key] = result
            self._ranks.twins.add(result, call.key)

    def _received(self, argument: object) -> object:
        if not isinstance(argument, Broadcast):
            return argument
        room = torch.empty(argument.shape, dtype=argument.dtype, device=self._ranks.device)
        return self._ranks.broadcast(room)

    def _send(self, message: Done | None) -> None:
        with self._sending:
            self._connection.send(message)

    def _beat(self) -> None:
        """It also ends this process after rank 0's, even while a collective waits for that."""
        with suppress(OSError):
            while True:
                self._send(None)
                time.sleep(BEAT_S)
        os._exit(0)


if __name__ == "__main__":
    descriptor, rank, size = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 decides when to end
    logging.disable(logging.WARNING)  # and says the same things
    warnings.simplefilter("ignore")
    Follower(Connection(descriptor), Ranks(rank, size)).serve()
    os._exit(0)
