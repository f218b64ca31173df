"""The log probabilities of a prompt's own tokens, a slice at a time."""

from torch import Tensor

from serve_app.engine.tasks.row import Row
from serve_app.engine.tasks.sampling import log_probabilities
from serve_app.errors import Fault, RequestError

NOT_FINITE = "The model's scores are not finite. In float16, try bfloat16 or float32."


def score(row: Row, logits: Tensor) -> None:
    """Each line of the float32 `logits` predicts the next of the row's unscored tokens."""
    first = row.unscored.start
    ids = row.prompt[first : first + len(logits)]
    if not logits.amax(1).isfinite().all():
        raise RequestError(NOT_FINITE, Fault.GENERATION)
    scored = log_probabilities(logits, ids, row.options.top_logprobs or 0)
    for token, (logprob, likeliest) in zip(ids, scored, strict=True):
        row.prompt_scores.append(row.token(token, logprob, likeliest))
