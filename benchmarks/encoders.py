"""Time embeddings beside sentence-transformers, both in this process and in float32."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import peft
import transformers
from sentence_transformers import SentenceTransformer

from benchmarks.fixtures import OUTPUT
from benchmarks.record import Figures
from benchmarks.workloads import WORDS, loras
from serve_app import EndpointHandler
from tests.support import tiny

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 32
_CLIENTS = 64

Request = tuple[str, str]
"""An adapter and a text."""


def _saved(name: str, seed: int) -> Path:
    folder = OUTPUT / "minilm" / name
    if not folder.exists():
        config = peft.LoraConfig(r=16, target_modules=["query", "key", "value", "dense"])
        base = transformers.AutoModel.from_pretrained(_MODEL)
        tiny.trained(base, config, seed, 0.02, "FEATURE_EXTRACTION").save_pretrained(folder)
    return folder


def _requests(count: int, adapters: list[str], seed: int) -> list[Request]:
    """Texts of 8 to 200 words, most of them short."""
    draws = random.Random(seed)
    lengths = (round(8 * 25 ** draws.random()) for _ in range(count))
    return [(draws.choice(adapters), " ".join(draws.choices(WORDS, k=n))) for n in lengths]


def _ours(handler: EndpointHandler, requests: list[Request]) -> Any:
    def ask(request: Request) -> Any:
        return handler({"model": request[0], "inputs": request[1]}, "/embed")[0]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        return np.array(list(clients.map(ask, requests)))


def _theirs(model: SentenceTransformer, requests: list[Request], waiting: int) -> Any:
    """Of the `waiting` texts at a time, each adapter's go to `encode`, which sorts them."""
    vectors = {}
    for start in range(0, len(requests), waiting):
        now = requests[start : start + waiting]
        for adapter in {name for name, _ in now}:
            own = [request for request in now if request[0] == adapter]
            model.set_adapter(adapter)
            found = model.encode([text for _, text in own], batch_size=_BATCH)
            vectors |= dict(zip(own, found, strict=True))
    return np.array([vectors[request] for request in requests])


def _timed(function: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def embeddings(texts: int = 256, rounds: int = 3) -> Iterator[Figures]:
    """With eight adapters, both sides see 64 texts at a time. With one, `encode` sees all."""
    folders = {name: _saved(name, seed) for seed, name in enumerate(loras(8))}
    model = SentenceTransformer(_MODEL, device="cpu")
    for name, folder in folders.items():
        model.load_adapter(str(folder), adapter_name=name)
    with EndpointHandler(_MODEL, adapters=folders, dtype="float32") as handler:
        for count, waiting in ((8, _CLIENTS), (1, texts)):
            ours = []
            theirs = []
            for seed in range(rounds):
                requests = _requests(texts, loras(count), seed)
                our_seconds, found = _timed(_ours, handler, requests)
                their_seconds, expected = _timed(_theirs, model, requests, waiting)
                np.testing.assert_allclose(found, expected, atol=1e-4)
                ours.append(texts / our_seconds)
                theirs.append(texts / their_seconds)
            yield {
                "adapters": count,
                "texts_per_s": statistics.median(ours),
                "their_texts_per_s": statistics.median(theirs),
            }
