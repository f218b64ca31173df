"""Time chats about images beside what a handler.py does, both in this process and in bfloat16."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.fixtures import OUTPUT
from benchmarks.record import Figures
from benchmarks.workloads import loras
from serve_app import EndpointHandler
from tests.support import sight, tiny

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FOLDER = OUTPUT / "smolvlm"
_CLIENTS = 16
_ANSWER = 64


def _save() -> dict[str, Path]:
    """The base reads each image as one tile. The LoRAs are on its language model and projector."""
    if not (_FOLDER / "a7").exists():
        AutoModelForImageTextToText.from_pretrained(_MODEL).save_pretrained(_FOLDER / "base")
        processor = AutoProcessor.from_pretrained(_MODEL)
        processor.image_processor.do_image_splitting = False
        processor.save_pretrained(_FOLDER / "base")
        for seed, name in enumerate(loras(8)):
            config = peft.LoraConfig(r=16, target_modules=r".*(text_model|connector).*proj")
            base = AutoModelForImageTextToText.from_pretrained(_FOLDER / "base")
            tiny.trained(base, config, seed, 0.02).save_pretrained(_FOLDER / name)
    return {name: _FOLDER / name for name in loras(8)}


def _chat(index: int) -> list[dict[str, Any]]:
    return sight.question(sight.picture(index, (640, 480)), "Describe this picture.")


def _ask(handler: EndpointHandler, index: int) -> None:
    body = {"model": f"a{index % 8}", "messages": _chat(index), "temperature": 0}
    handler(body | {"max_tokens": _ANSWER, "ignore_eos": True}, "/v1/chat/completions")


def _handlers_seconds(folders: dict[str, Path], requests: int) -> float:
    """For one request. A handler.py takes them one at a time, however many wait."""
    processor = AutoProcessor.from_pretrained(_FOLDER / "base")
    base = AutoModelForImageTextToText.from_pretrained(_FOLDER / "base", dtype=torch.bfloat16)
    model = peft.PeftModel.from_pretrained(base, folders["a0"], "a0")
    for name in loras(8)[1:]:
        model.load_adapter(folders[name], name)
    began = time.perf_counter()
    for index in range(requests):
        model.set_adapter(f"a{index % 8}")
        inputs = sight.inputs_for(processor, _chat(index))
        model.generate(**inputs, max_new_tokens=_ANSWER, min_new_tokens=_ANSWER, do_sample=False)
    return (time.perf_counter() - began) / requests


def _longest_gap_s(handler: EndpointHandler, images: int) -> float:
    """In a stream of text, while so many chats with an image arrive beside it."""
    body = {"inputs": "Count:", "model": "a0", "max_new_tokens": 4000, "ignore_eos": True}
    stream = handler.stream(body)
    next(stream)
    times = [time.perf_counter()]
    with ThreadPoolExecutor(images) as clients:
        chats = [clients.submit(_ask, handler, 1000 + index) for index in range(images)]
        for _ in stream:
            times.append(time.perf_counter())
            if all(chat.done() for chat in chats):
                break
        for chat in chats:
            chat.result()
    return max(later - earlier for earlier, later in pairwise(times))


def images(requests: int = 16, their_requests: int = 2) -> Iterator[Figures]:
    folders = _save()
    with EndpointHandler(_FOLDER / "base", adapters=folders, speculation=False) as handler:
        _ask(handler, requests)
        began = time.perf_counter()
        with ThreadPoolExecutor(_CLIENTS) as clients:
            list(clients.map(lambda index: _ask(handler, index), range(requests)))
        seconds = (time.perf_counter() - began) / requests
        gap = _longest_gap_s(handler, 2)
    yield {
        "seconds_a_request": seconds,
        "handlers_seconds_a_request": _handlers_seconds(folders, their_requests),
        "longest_gap_s": gap,
    }
