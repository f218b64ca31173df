"""The log probabilities of a prompt's own tokens, a slice at a time."""

from array import array

from torch import Tensor

from serve_app.engine.cache.tables import upload
from serve_app.engine.faults import NOT_FINITE
from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.engine.tasks.sampling import log_probabilities
from serve_app.errors import Fault, RequestError
from serve_app.events import Token
from serve_app.messages import Options


class PromptScores:
    def __init__(self, prompt: list[int], options: Options, vocabulary: Vocabulary) -> None:
        self.tokens: list[Token] = []
        self._prompt = prompt
        self._first = options.score_from or len(prompt)
        self._alternatives = options.top_logprobs or 0
        if options.prompt_logprobs is not None:
            self._alternatives = options.prompt_logprobs
        self._vocabulary = vocabulary

    @property
    def unscored(self) -> range:
        """The places in the prompt whose log probabilities are still wanted."""
        return range(self._first + len(self.tokens), len(self._prompt))

    def add(self, logits: Tensor) -> None:
        """Each line of the float32 `logits` predicts the next of the unscored tokens."""
        if not logits.amax(1).isfinite().all():
            raise RequestError(NOT_FINITE, Fault.GENERATION)
        first = self.unscored.start
        ids = self._prompt[first : first + len(logits)]
        scored = log_probabilities(
            logits, upload(array("q", ids), logits.device), self._alternatives
        )()
        for token_id, (logprob, likeliest) in zip(ids, scored, strict=True):
            self.tokens.append(self._vocabulary.token(token_id, logprob, likeliest))
