"""What scheduling a step costs, as requests queue up behind a full batch. It needs no model."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.record import Figures
from serve_app.adapters.adapter import LoweredAdapter
from serve_app.engine.cache.manager import CacheManager
from serve_app.engine.cache.storage import CacheSizes
from serve_app.engine.continuous.scheduler import Scheduler
from serve_app.engine.continuous.sequence import Sequence

_RUNNING = 16
_ADAPTERS = [LoweredAdapter(digest=str(index), vocabulary_size=9) for index in range(2)]


def schedule_seconds(waiting: int, max_rows: int) -> float:
    """With rows to spare, the waiting ones are held back by their adapter."""
    caches = CacheManager(CacheSizes(blocks=4096), prefix_cache=True, window=0, step_tokens=4096)
    scheduler = Scheduler(caches, max_rows, 4096, lambda each: len(each) == 1)
    for index in range(_RUNNING + waiting):
        scheduler.waiting.append(Sequence(_ADAPTERS[index >= _RUNNING], [1] * 100, str(index)))
    times = []
    for _ in range(50):
        began = time.perf_counter()
        work = scheduler.schedule()
        times.append(time.perf_counter() - began)
        for sequence, chunk in work.items():
            scheduler.commit(sequence, chunk, [3] * chunk.outputs)
    return statistics.median(times)


def scheduling() -> Iterator[Figures]:
    for waiting in (0, 112, 496, 4960):
        yield {
            "waiting": waiting,
            "for_a_row_ms": 1000 * schedule_seconds(waiting, _RUNNING),
            "for_an_adapter_ms": 1000 * schedule_seconds(waiting, 64),
        }
