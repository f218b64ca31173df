"""Time one client over HTTP, with speculation and without, on text that people might send."""

import ast
import random
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2

from benchmarks import servers
from benchmarks.fixtures import DEFAULT_MODEL
from benchmarks.record import Figures
from scripts.train_demo_adapters import make_case

_CHAT = """Why is the sky blue?|Suggest a name for a bakery.|How do I get better at chess?
Tell me a short story about a fox.|What should I cook tonight?|Explain inflation to a child.
Write a poem about rain.|Is it hard to learn Japanese?|Plan a weekend in Lisbon.|What is a comet?
How can I sleep better?|Tell me a joke about cats.""".replace("\n", "|").split("|")
_MODULES = "heapq sched pickletools trace cmd timeit shelve mimetypes wave smtplib pdb nturl2path"


def _prompts() -> dict[str, tuple[str, list[str]]]:
    """For each kind of traffic, its adapter and its messages. None is sent twice."""
    unseen = random.Random(1)  # the demo was trained on the messages of seed 0
    tickets = list(dict.fromkeys(make_case(unseen).message for _ in range(30)))
    library = Path(sysconfig.get_path("stdlib"))
    summaries = []
    for name in _MODULES.split():  # prose that every machine has: Python's own module docstrings
        text = ast.get_docstring(ast.parse((library / f"{name}.py").read_bytes())) or ""
        summaries.append(f"Summarize this text.\n\n{' '.join(text.split()[:150])}")
    return {"ticket": ("ticket", tickets), "summary": ("base", summaries), "chat": ("base", _CHAT)}


def _measure(speculation: bool) -> dict[str, tuple[float, list[str]]]:
    """A new server each time, so that it has no earlier answers to begin with."""
    settings = {"model": DEFAULT_MODEL, "adapters": {"ticket": "demo:ticket"}}
    settings |= {"speculation": speculation, "autoscaling": {"max_replicas": 1}}
    figures = {}
    with servers.peft_serve(settings) as server, httpx2.Client(timeout=300) as client:
        client.post(server.url, json={"inputs": "warm up", "max_new_tokens": 4})
        for kind, (adapter, prompts) in _prompts().items():
            began = time.perf_counter()
            replies = []
            for prompt in prompts:
                body = {"model": adapter, "max_tokens": 128, "temperature": 0, "user": "one client"}
                body["messages"] = [{"role": "user", "content": prompt}]
                reply = client.post(f"{server.url}/v1/chat/completions", json=body)
                replies.append(reply.raise_for_status().json())
            tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
            texts = [reply["choices"][0]["message"]["content"] for reply in replies]
            figures[kind] = tokens / (time.perf_counter() - began), texts
    return figures


def speculation(rounds: int = 2) -> Iterator[Figures]:
    order = [True, False]
    for number in range(rounds):
        runs = {is_on: _measure(is_on) for is_on in order}
        order.reverse()
        for kind, (speed, texts) in runs[True].items():
            plain_speed, plain_texts = runs[False][kind]
            speeds = {"tokens_per_s": speed, "tokens_per_s_without": plain_speed}
            yield {"traffic": kind, "round": number, **speeds, "same_text": texts == plain_texts}
