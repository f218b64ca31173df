"""One prompt on its way to one answer, and the step from logits to its next event."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from serve_app.artifacts.plain_lora import LoraWeights
from serve_app.engine.sampling import Sampler
from serve_app.engine.text import Detokenizer, StopScanner, Vocabulary
from serve_app.errors import Fault, RequestError
from serve_app.messages import Event, Failure, FinishReason, Options, Start, Token, Update

_LOWEST_LOGPROB = -9999.0  # JSON has no -inf


@dataclass(frozen=True, eq=False)
class Weights:
    """What a row runs on: `lora` in the continuous engine, or `model` in the padded one."""

    digest: str
    lora: LoraWeights = field(default_factory=dict)
    model: nn.Module | None = None


class Row:
    def __init__(
        self,
        request_id: str,
        weights: Weights,
        prompt: list[int],
        options: Options,
        start: Start,
        *,
        sampler: Sampler,
        vocabulary: Vocabulary,
        eos_ids: frozenset[int],
        continues_text: bool = True,
        decoder_start: int | None = None,
    ) -> None:
        """`continues_text` keeps the space between prompt and answer; a chat's turn has none."""
        self.id = request_id
        self.weights = weights
        self.prompt = prompt
        self.options = options
        self.sampler = sampler
        self.max_new_tokens = options.max_new_tokens or 1
        self.tokens = list(prompt) if decoder_start is None else [decoder_start]
        """Everything that the decoder has seen or chosen."""
        self.generated = 0
        self.finished = False
        self.cancelled = False
        self._start: Start | None = start
        self._vocabulary = vocabulary
        self._eos_ids = eos_ids
        self._detokenizer = Detokenizer(vocabulary, self.tokens if continues_text else ())
        self._stops = StopScanner(options.stop or (), bool(options.keep_stop_text))

    def accept(self, token_id: int, report: Sequence[float] = ()) -> Update:
        """Append a token. `report` is its logprob, then the likeliest ids, then their logprobs."""
        if self.sampler.constraint:
            self.sampler.constraint.accept(token_id)
        self.tokens.append(token_id)
        self.generated += 1
        token = self._describe(token_id, report)
        finish: FinishReason | None = None
        if token_id in self._eos_ids:
            finish, piece, token = "eos_token", "", replace(token, special=True)
        else:
            piece = self._detokenizer.push(token_id)
        if self.generated >= self.max_new_tokens:
            finish = "length"
        if finish:
            piece += self._detokenizer.flush()
        piece = self._stops.push(piece, last=finish is not None)
        if self._stops.stopped:
            finish = "stop_sequence"
        self.finished = finish is not None
        start, self._start = self._start, None
        return Update(self.id, token, piece, start, finish)

    def fail(self, error: RequestError) -> Failure:
        self.finished = True
        return Failure(self.id, error)

    def abandon(self) -> Failure:
        return self.fail(RequestError("The request was cancelled.", Fault.GENERATION))

    def _describe(self, token_id: int, report: Sequence[float]) -> Token:
        if not report:
            return self._vocabulary.token(token_id)
        count = len(report) // 2
        pairs = zip(report[1 : 1 + count], report[1 + count :], strict=True)
        likeliest = [self._vocabulary.token(int(i), logprob) for i, logprob in pairs]
        return self._vocabulary.token(token_id, report[0], likeliest[: self.options.top_logprobs])


def advance(rows: Sequence[Row], logits: Tensor) -> list[Event]:
    """Give each row its next token from [rows, vocabulary] logits, with one device-to-host copy."""
    logits = logits.float()
    scores, tokens = logits.max(-1)
    refusals: dict[int, RequestError] = {}
    for index, row in enumerate(rows):
        if not row.sampler.takes_the_largest_logit:
            try:
                choice = row.sampler.choose(logits[index], row.tokens, row.generated)
                tokens[index], scores[index] = choice
            except RequestError as error:
                refusals[index] = error

    columns = [tokens[:, None], scores[:, None]]
    counts = [row.options.top_logprobs for row in rows if row.options.top_logprobs is not None]
    if counts:
        logprobs = logits.log_softmax(-1).clamp_(min=_LOWEST_LOGPROB)
        likeliest = logprobs.topk(min(max(counts), logits.shape[-1]))
        columns += [logprobs.gather(1, tokens[:, None]), likeliest.indices, likeliest.values]
    table = torch.cat([column.double() for column in columns], dim=1).tolist()

    events: list[Event] = []
    for index, (row, (token, score, *report)) in enumerate(zip(rows, table, strict=True)):
        try:
            if index in refusals:
                raise refusals[index]
            if not math.isfinite(score) or any(map(math.isnan, report)):
                raise RequestError(
                    "No token can come next: the model's scores are not finite, or every token "
                    "is ruled out. In float16, try bfloat16 or float32.",
                    Fault.GENERATION,
                )
            events.append(
                row.accept(int(token), () if row.options.top_logprobs is None else report)
            )
        except RequestError as error:
            events.append(row.fail(error))
    return events
