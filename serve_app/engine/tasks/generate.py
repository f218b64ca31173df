"""The end of a step: from logits to each row's new tokens, its text and its events."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from serve_app.adapters.adapter import Classifier
from serve_app.engine.kernels.plain.kernels import Kernels
from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import Choice, choose
from serve_app.engine.tasks.score import NOT_FINITE
from serve_app.errors import Fault, RequestError
from serve_app.messages import Classification, Event, Failure, FinishReason, Start, Token, Update

logger = logging.getLogger(__name__)


def finish(
    rows: Sequence[Row], drafts: Sequence[Sequence[int]], logits: Tensor, kernels: Kernels
) -> list[Event]:
    """Give each row its next token, and one more for each token of its draft that was right.

    `logits` has 1 + len(draft) lines for each row. A draft never enters a choice: it only decides
    whether the next line is valid. So a row gets the tokens that it would get without one.
    """
    events: list[Event] = []
    firsts = list(accumulate((1 + len(draft) for draft in drafts), initial=0))
    for row, first in zip(rows, firsts, strict=False):
        if classifier := row.adapter.classifier:
            events.append(classify(row, classifier, logits[first]))
    active, depth = [i for i, row in enumerate(rows) if not row.finished], 0
    while active:
        lines = [firsts[i] + depth for i in active]
        own = logits if len(lines) == len(logits) else logits[lines]
        events += _advance([rows[i] for i in active], own, kernels)
        active = [
            i
            for i in active
            if not rows[i].finished
            and depth < len(drafts[i])
            and rows[i].answer[-1] == drafts[i][depth]
        ]
        depth += 1
    return events


def classify(row: Row, classifier: Classifier, logits: Tensor) -> Event:
    values = logits[: len(classifier.labels)].tolist()
    if not all(map(math.isfinite, values)):
        return fail(row, RequestError(NOT_FINITE, Fault.GENERATION))
    row.finished, top = True, values.index(max(values))
    result = Classification(classifier.labels, values, classifier.activation)
    label = Token(top, classifier.labels[top])
    return Update(row.id, label, "", row.start, "eos_token", classification=result)


def fail(row: Row, error: Exception) -> Failure:
    """End a row. Only a RequestError's own message reaches the client."""
    row.finished = True
    if isinstance(error, RequestError):
        return Failure(row.id, error, row.start)
    logger.error("Row %s failed", row.id, exc_info=error)
    if is_out_of_memory(error):
        message = "The model ran out of memory on this request. Try a shorter prompt."
    else:
        message = f"Generation failed with {type(error).__name__}; the server's log has more."
    return Failure(row.id, RequestError(message, Fault.GENERATION), row.start)


def cancel(row: Row) -> Failure:
    return fail(row, RequestError("The request was cancelled.", Fault.GENERATION))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error)


def raise_if_fatal(error: Exception) -> None:
    """A CUDA error spoils the whole process, so it must end the engine and not just a row."""
    if isinstance(error, torch.AcceleratorError):
        raise error


def _advance(rows: Sequence[Row], logits: Tensor, kernels: Kernels) -> list[Event]:
    """One token for each row. If choosing raises, the rows choose one by one to find the cause."""
    try:
        choices = choose([row.sampler for row in rows], logits, kernels)
    except Exception as error:
        raise_if_fatal(error)
        if len(rows) == 1:
            return [fail(rows[0], error)]
        return [e for i, row in enumerate(rows) for e in _advance([row], logits[i, None], kernels)]
    events: list[Event] = []
    for row, choice in zip(rows, choices, strict=True):
        try:
            events.append(_append(row, choice))
        except Exception as error:
            events.append(fail(row, error))
    return events


def _append(row: Row, choice: Choice) -> Update:
    if choice.token < 0 or math.isnan(choice.logprob or 0):
        raise RequestError(
            "No token can come next: the model's scores are not finite, or every token is ruled "
            "out. In float16, try bfloat16 or float32.",
            Fault.GENERATION,
        )
    row.sampler.accept(choice)
    row.answer.append(choice.token)
    token = row.token(choice.token, choice.logprob, choice.likeliest)

    reason: FinishReason | None = None
    if choice.token in row.eos_ids:
        reason, text, token = "eos_token", "", replace(token, special=True)
    else:
        text = row.detokenizer.push(choice.token)
        reason = None if row.tokens_left else "length"
    if reason:
        text += row.detokenizer.flush()
    text = row.stops.push(text, last=reason is not None)
    if row.stops.stopped:
        reason = "stop_sequence"
    update = Update(row.id, token, text, _start(row) if len(row.answer) == 1 else None, reason)
    if row.parser:
        update = row.parser.parse(update)
    row.finished = update.finish is not None
    return update


def _start(row: Row) -> Start:
    given = row.start.prompt_details[: row.options.score_from]
    return replace(row.start, prompt_details=[*given, *row.prompt_scores])
