"""Guess a row's next tokens from its own text and from its adapter's earlier answers.

Tokens are kept as the characters of a string, so that `str.rfind` does the searching.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_BETWEEN_ANSWERS = chr(0x10FFFF)
_REMEMBERED_TOKENS = 16_384
_LONGEST_MATCH = 6
_MOST_VOTES = 5
_MEMORY_OF_RATES = 32
_WORTH_VERIFYING = 0.2
"""A draft ends where the chance that all of it is right falls below this."""


class _Guess(NamedTuple):
    token: str
    kind: tuple[object, ...]
    """Guesses of one kind are about equally often right."""
    prior: float


class AnswerHistory:
    """An adapter's latest answers, and how often each kind of guess has been right for it."""

    def __init__(self) -> None:
        self.answers = _BETWEEN_ANSWERS
        self._rates: dict[object, tuple[float, int]] = {}

    def add(self, answer: str) -> None:
        self.answers = (self.answers + answer + _BETWEEN_ANSWERS)[-_REMEMBERED_TOKENS:]

    def chance(self, guess: _Guess) -> float:
        return self._rates.get(guess.kind, (guess.prior, 0))[0]

    def score(self, guess: _Guess, was_right: bool) -> None:
        rate, count = self._rates.get(guess.kind, (guess.prior, 2))
        count = min(count + 1, _MEMORY_OF_RATES)
        self._rates[guess.kind] = rate + (was_right - rate) / count, count


class Drafter:
    """One row's guesses. Even those too unlikely to send are scored, so drafting can resume."""

    def __init__(self, prompt: list[int], history: AnswerHistory, is_sampled: bool) -> None:
        self._text = _as_text(prompt)
        self._answer = ""
        self._history = history
        self._is_sampled = is_sampled
        self._guesses: list[_Guess] = []
        self._unread: list[int] = []
        """The tokens since its last guess. In a full batch it makes none."""

    def propose(self, most: int) -> list[int]:
        self._catch_up()
        draft = ""
        chance = 1.0
        self._guesses = []
        while len(draft) < most and (guess := self._guess(draft)):
            self._guesses.append(guess)
            chance *= self._history.chance(guess)
            if chance < _WORTH_VERIFYING:
                break
            draft += guess.token
        return [ord(token) for token in draft]

    def accept(self, tokens: list[int]) -> None:
        self._unread += tokens
        if not self._guesses:
            return
        for guess, token in zip(self._guesses, _as_text(tokens), strict=False):
            self._history.score(guess, guess.token == token)
        self._guesses = []

    def close(self) -> None:
        self._catch_up()
        self._history.add(self._answer)

    def _catch_up(self) -> None:
        text = _as_text(self._unread)
        self._text += text
        self._answer += text
        self._unread = []

    def _guess(self, draft: str) -> _Guess | None:
        recent = slice(-_LONGEST_MATCH, None)
        guesses = (
            self._look_up(self._text, self._text[recent] + draft, "text"),
            self._look_up(
                self._history.answers, _BETWEEN_ANSWERS + self._answer[recent] + draft, "earlier"
            ),
        )
        return max(filter(None, guesses), key=self._history.chance, default=None)

    def _look_up(self, corpus: str, context: str, source: str) -> _Guess | None:
        """What most often followed the longest end of `context` that `corpus` holds."""
        length = 0
        at = len(corpus) - 2
        while length < min(_LONGEST_MATCH, len(context)):
            # A longer match cannot end later than a shorter one.
            found = corpus.rfind(context[-length - 1 :], 0, at + 1)
            if found < 0:
                break
            length, at = length + 1, found + length
        followers: list[str] = []
        while length and len(followers) < _MOST_VOTES and at >= length - 1:
            followers.append(corpus[at + 1])
            at = corpus.rfind(context[-length:], 0, at) + length - 1
        if not followers:
            return None
        [(token, votes)] = Counter(followers).most_common(1)
        if token == _BETWEEN_ANSWERS:
            return None
        kind = (source, self._is_sampled, length, min(votes, 3), votes == len(followers))
        return _Guess(token, kind, length / (length + 3) * votes / len(followers))


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
