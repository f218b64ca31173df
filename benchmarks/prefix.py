"""What each setting of `prefix_cache` reuses, over HTTP, for clients that send no key."""

import random
import statistics
import time
from collections.abc import Iterator

import httpx2

from benchmarks import servers
from benchmarks.fixtures import DEFAULT_MODEL, adapter_folder
from benchmarks.record import Figures
from benchmarks.workloads import WORDS

_TURNS = 6


def _ask(client: httpx2.Client, messages: list[dict[str, str]]) -> tuple[str, int, float]:
    """The answer, the prompt's length, and the time to the first token."""
    body = {"model": "a0", "messages": messages, "max_tokens": 16, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    times = []
    chunks = []
    with client.sse("/v1/chat/completions", method="POST", json=body) as events:
        for event in events:
            times.append(time.perf_counter() - began)
            if event.data != "[DONE]":
                chunks.append(event.json())
    answer = "".join(choice["delta"]["content"] for each in chunks for choice in each["choices"])
    return answer, chunks[-1]["usage"]["prompt_tokens"], times[0]


def _measure(client: httpx2.Client, is_one_conversation: bool) -> Figures:
    """A text of 768 tokens, and then questions on it: turn after turn, or each from a stranger."""
    words = random.Random(is_one_conversation)
    opening = [{"role": "user", "content": " ".join(words.choices(WORDS, k=768))}]
    messages = [*opening, {"role": "assistant", "content": _ask(client, opening)[0]}]
    before = client.get("/info").json()["load"]["prefix_tokens_reused"]
    prompt_tokens = 0
    waits = []
    for _ in range(_TURNS):
        question = " ".join(words.choices(WORDS, k=24))
        if is_one_conversation:
            messages.append({"role": "user", "content": question})
        else:
            messages = [{"role": "user", "content": f"{opening[0]['content']} {question}"}]
        answer, tokens, wait = _ask(client, messages)
        messages.append({"role": "assistant", "content": answer})
        prompt_tokens += tokens
        waits.append(wait)
    reused = client.get("/info").json()["load"]["prefix_tokens_reused"] - before
    return {"reused": reused / prompt_tokens, "first_token_median_s": statistics.median(waits)}


def prefix() -> Iterator[Figures]:
    for mode in ("scoped", True, False):
        settings = servers.our_settings(DEFAULT_MODEL, adapter_folder(DEFAULT_MODEL))
        with (
            servers.peft_serve(settings | {"prefix_cache": mode}) as server,
            httpx2.Client(base_url=server.url, timeout=300) as client,
        ):
            for name, is_one in (("a conversation", True), ("strangers", False)):
                yield {"prefix_cache": mode, "traffic": name, **_measure(client, is_one)}
