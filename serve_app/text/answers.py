"""From each token's logits to the spans of a text that answer a question."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from serve_app.events import Extracted
from serve_app.messages import Options
from serve_app.text.head_inputs import HeadInput

Answer = Mapping[str, Any]

_LONGEST_ANSWER = 15  # tokens


def answer_finder(
    context: str, window: HeadInput, options: Options
) -> Callable[[Tensor], list[Answer]]:
    """It takes [tokens, 2]: the logits that an answer starts there, and that it ends there."""
    is_context = torch.tensor([word is not None for word in window.words])
    spans = _whole_words(window) if options.align_to_words is not False else window.offsets or []
    # Spans that end inside one word become the same answer, so some more are kept.
    kept = 2 * _count(options) + 10 if options.align_to_words is not False else _count(options)

    def find(logits: Tensor) -> list[Answer]:
        is_choice = is_context.clone()
        is_choice[0] = True  # the first token stands for no answer
        starts, ends = logits.masked_fill(~is_choice[:, None], -torch.inf).softmax(0).unbind(1)
        none = {"score": float(starts[0] * ends[0]), "start": 0, "end": 0, "answer": ""}
        longest = options.max_answer_len or _LONGEST_ANSWER
        scores = torch.outer(starts * is_context, ends * is_context).triu().tril(longest - 1)
        best, places = scores.flatten().topk(min(kept, scores.numel()))
        answers: list[Answer] = [none]
        for score, place in zip(best.tolist(), places.tolist(), strict=True):
            first, last = divmod(place, len(scores))
            if score > 0:
                start = spans[first][0]
                end = spans[last][1]
                answers.append(
                    {"score": score, "start": start, "end": end, "answer": context[start:end]}
                )
        return answers

    return find


def best_answers(options: Options, windows: list[Any]) -> Extracted:
    """Those with the same words add up their scores. Each window's first is the empty answer."""
    by_text: dict[str, Answer] = {}
    for answer in (answer for window in windows for answer in window.answers[1:]):
        earlier = by_text.get(answer["answer"].lower())
        joined = {**earlier, "score": earlier["score"] + answer["score"]} if earlier else answer
        by_text[answer["answer"].lower()] = joined
    answers = list(by_text.values())
    if options.handle_impossible_answer or not answers:
        answers.append(
            min((window.answers[0] for window in windows), key=lambda each: each["score"])
        )
    answers.sort(key=lambda each: -each["score"])
    first: Extracted = windows[0]
    return replace(first, answers=answers[: _count(options)])


def _count(options: Options) -> int:
    return max(1, options.top_k or 1)


def _whole_words(window: HeadInput) -> list[tuple[int, int]]:
    """For each token, the characters of the word that it is part of."""
    words: dict[int | None, tuple[int, int]] = {}
    for word, (start, end) in zip(window.words, window.offsets or (), strict=True):
        words[word] = (words.get(word, (start, end))[0], end)
    return [words[word] for word in window.words]
