"""Hold a row's output to a JSON schema or a regex, through llguidance."""

import threading
import weakref

import llguidance.hf
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from serve_app.engine.requests.text import Vocabulary
from serve_app.errors import Fault, RequestError, summary
from serve_app.messages import Grammar

_LIMITS = LLParserLimits(verbose_errors=False)
_tokenizers = weakref.WeakKeyDictionary[Vocabulary, dict[object, LLTokenizer]]()
_building = threading.Lock()


class GrammarConstraint:
    def __init__(
        self, grammar: Grammar, vocabulary: Vocabulary, width: int, eos_ids: frozenset[int]
    ) -> None:
        """`width` is the number of logits."""
        tokenizer = _guidance_tokenizer(vocabulary, width, eos_ids)
        try:
            if grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.source)
            else:
                # With free whitespace, a small model can spend its whole answer on it.
                source = LLMatcher.grammar_from_json_schema(
                    grammar.source, defaults={"whitespace_pattern": " ?"}
                )
        except ValueError as error:
            raise _refusal(grammar, str(error)) from None
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(grammar, self._matcher.get_error())

    def mask(self, scores: Tensor) -> Tensor:
        allowed = bytearray(self._matcher.compute_logit_bias())  # a byte a token; 0 forbids
        self._raise_if_stuck()
        forbidden = torch.frombuffer(allowed, dtype=torch.uint8)[: scores.shape[-1]] == 0
        return scores.masked_fill(forbidden.to(scores.device), -torch.inf)

    def accept(self, token_id: int) -> None:
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token_id)
        self._raise_if_stuck()

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _raise_if_stuck(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error()[:300]
            raise RequestError(f"The grammar cannot be followed further: {cause}", Fault.GENERATION)


def _refusal(grammar: Grammar, cause: str) -> RequestError:
    what = "regex" if grammar.kind == "regex" else "JSON schema"
    message = f"{grammar.field}: the {what} cannot be used. {' '.join(cause.split())[:300]}"
    return RequestError(message, field=grammar.field)


def _guidance_tokenizer(vocabulary: Vocabulary, width: int, eos_ids: frozenset[int]) -> LLTokenizer:
    with _building:
        built = _tokenizers.setdefault(vocabulary, {})
        if (width, eos_ids) not in built:
            size = max(width, len(vocabulary.tokenizer))
            try:
                built[width, eos_ids] = llguidance.hf.from_tokenizer(
                    vocabulary.tokenizer, size, sorted(eos_ids) or None
                )
            except ValueError as error:
                raise RequestError(
                    f"grammar: this model's tokenizer cannot be constrained. {summary(error, 200)}",
                    field="grammar",
                ) from None
        return built[width, eos_ids]
