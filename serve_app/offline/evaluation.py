"""Score models on held-out examples, and say how sure their differences are."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from serve_app.errors import RequestError
from serve_app.events import Result
from serve_app.messages import Chat, Options, RowSpec, images_in
from serve_app.offline.bulk import complete_in_order
from serve_app.offline.examples import Example
from serve_app.runtime.host import ModelHost
from serve_app.text.truncation import shared_length

_Z_95 = 1.96
_SPARE_TOKENS = 8  # an answer may be spelled in more tokens than the tokenizer would use


@dataclass(frozen=True)
class Score:
    name: str
    loss: float
    perplexity: float
    tokens: int
    is_best: bool
    loss_over_best: float
    loss_margin: float | None
    """Half the 95% interval of `loss_over_best`. None if there is only one example."""
    exact_match: float | None
    exact_match_margin: float | None
    """The same for its difference from the highest exact match."""


@dataclass
class Mean:
    """A ratio of two sums over the examples."""

    totals: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def add(self, total: float, count: int) -> None:
        self.totals.append(total)
        self.counts.append(count)

    @property
    def value(self) -> float:
        return sum(self.totals) / sum(self.counts)

    def margin(self, other: "Mean") -> float | None:
        """Paired by example, since one that is hard for one model is hard for all."""
        size = len(self.counts)
        if size < 2:
            return None
        spread = math.dist(self._residuals(), other._residuals())
        return _Z_95 * spread * math.sqrt(size / (size - 1))

    def _residuals(self) -> list[float]:
        mean = self.value
        size = sum(self.counts)
        return [(t - mean * n) / size for t, n in zip(self.totals, self.counts, strict=True)]


def evaluate(
    host: ModelHost,
    models: dict[str, str | None],
    examples: Sequence[Example],
    exact_match: bool,
    batch_rows: int,
    track: Callable[[Iterable[Any]], Iterable[Any]],
) -> list[Score]:
    """`models` gives each name's adapter. `track` sees one item for each model and example."""
    losses = {name: Mean() for name in models}
    matches = {name: Mean() for name in models}
    jobs = (
        ((name, example), list(_rows(host, adapter, example, exact_match)))
        for name, adapter in models.items()
        for example in examples
    )
    results: list[Result] | RequestError
    for (name, example), results in track(complete_in_order(host, jobs, batch_rows)):
        if isinstance(results, RequestError):
            raise RequestError(f"{example.place.capitalize()}, on {name}: {results.message}")
        scored, *generated = results
        logprobs = [t.logprob for t in scored.start.prompt_details if t.logprob is not None]
        losses[name].add(-sum(logprobs), len(logprobs))
        for result in generated:
            answer = host.tokenizers.without_reasoning(example.answer, models[name])
            said = host.tokenizers.without_reasoning(result.text, models[name])
            matches[name].add(said.strip() == answer.strip(), 1)
    if not all(sum(loss.counts) for loss in losses.values()):
        raise RequestError("No example has a token to score.")

    best = min(losses.values(), key=lambda loss: loss.value)
    most = max((m for m in matches.values() if m.counts), key=lambda m: m.value, default=None)
    return [
        Score(
            name,
            loss.value,
            math.exp(min(loss.value, 700)),
            sum(loss.counts),
            loss is best,
            loss.value - best.value,
            loss.margin(best),
            matches[name].value if most else None,
            matches[name].margin(most) if most else None,
        )
        for name, loss in losses.items()
    ]


def _rows(
    host: ModelHost, adapter: str | None, example: Example, exact_match: bool
) -> Iterator[RowSpec]:
    """Each model tokenizes for itself, since an adapter may bring tokens and a template."""

    def encode(prompt: str | Chat) -> list[int]:
        try:
            return host.tokenizers.encode(prompt, adapter)
        except RequestError as error:
            raise RequestError(f"{example.place.capitalize()}: {error.message}") from None

    whole = encode(example.whole)
    prompt = encode(example.prompt) if example.prompt else []
    # A token that spans the end of the prompt counts as the answer's.
    first = max(1, shared_length(prompt, whole))
    scored = example.whole if images_in(example.whole) else whole
    yield RowSpec(scored, Options(max_new_tokens=1, do_sample=False, score_from=first), adapter)
    if exact_match and example.prompt and example.answer is not None:
        length = len(whole) - first + _SPARE_TOKENS
        greedy = Options(max_new_tokens=length, do_sample=False, return_full_text=False)
        if isinstance(example.prompt, Chat):
            yield RowSpec(replace(example.prompt, is_parsed=True), greedy, adapter)
        else:
            yield RowSpec(prompt, greedy, adapter)
