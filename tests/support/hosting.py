"""Drive a ModelHost, the whole product less Ray and HTTP."""

import queue
from contextlib import contextmanager
from dataclasses import replace

import torch

from serve_app import EndpointHandler
from serve_app.events import Failure, is_last
from serve_app.messages import Options, RowSpec
from serve_app.protocols.openai import ChatExchange
from serve_app.settings import parse_settings

GPUS = int(torch.cuda.is_available())
DEVICE = "cuda" if GPUS else "cpu"
KERNELS = "Triton kernels" if GPUS else "CPU kernels"


@contextmanager
def hosting(model, **settings):
    """On a card if there is one."""
    with EndpointHandler(model, **{"dtype": "float32", "num_gpus": GPUS, **settings}) as handler:
        yield handler.host


def request(prompt, adapter=None, count=12, **options):
    return RowSpec(prompt, Options(max_new_tokens=count, **options), adapter)


def tokens(host, *requests):
    """Each request's token ids, when all are sent at once."""
    return [[update.token.id for update in result.updates] for result in host.complete(requests)]


def seeded(host, row, generate):
    """What a seeded row must draw. A card has its own noise, so there it is the row alone."""
    if GPUS:
        return tokens(host, replace(row, id=f"{row.id} alone"))[0]
    torch.manual_seed(row.options.seed)
    return generate()


class Watcher:
    """Submits requests, and follows their events one at a time."""

    def __init__(self, host):
        self.host, self.events, self._inbox = host, [], queue.SimpleQueue()

    def submit(self, *requests):
        self.host.submit(requests, self._inbox.put)

    def of(self, request):
        return [event for event in self.events if event.row_id == request.id]

    def wait_for_start(self, request):
        while not self.of(request):
            self.events += self._inbox.get(timeout=120)

    def outcome(self, request):
        """The token ids, or the error."""
        while not any(map(is_last, self.of(request))):
            self.events += self._inbox.get(timeout=120)
        last = self.of(request)[-1]
        return last.error if isinstance(last, Failure) else [e.token.id for e in self.of(request)]


def chat(handler, payload):
    """What /v1/chat/completions replies, less HTTP."""
    exchange = ChatExchange({"temperature": 0, **payload}, parse_settings({"model": "any"}))
    return exchange.reply(handler.host.complete(exchange.requests))
