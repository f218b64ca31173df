"""Hold a row's output to a JSON schema or a regex, through llguidance."""

import threading
import weakref
from typing import Any

import llguidance.hf
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.errors import Fault, RequestError, summary
from serve_app.messages import Grammar
from serve_app.text.grammar_limits import check_size

JSON_DEFAULTS: Any = {"whitespace_pattern": " ?"}
"""With free whitespace, a small model can spend its whole answer on it."""

_LIMITS = LLParserLimits(verbose_errors=False)
_tokenizers = weakref.WeakKeyDictionary[Vocabulary, dict[object, LLTokenizer]]()
_building = threading.Lock()


class GrammarConstraint:
    def __init__(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        width: int,
        eos_ids: frozenset[int],
        control_ids: frozenset[int],
    ) -> None:
        """`width` is the number of logits. No text matches `control_ids` or `eos_ids`."""
        source = grammar.source
        if grammar.kind != "lark":
            check_size(grammar)
        try:
            if grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(source)
            elif grammar.kind == "json":
                source = LLMatcher.grammar_from_json_schema(source, defaults=JSON_DEFAULTS)
        except ValueError as error:
            raise refusal(grammar, str(error)) from None
        tokenizer = _guidance_tokenizer(vocabulary, width, eos_ids, control_ids | eos_ids)
        self._matcher = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise refusal(grammar, self._matcher.get_error())

    def allowed_tokens(self) -> bytes:
        allowed = self._matcher.compute_logit_bias()
        self._raise_if_stuck()
        return allowed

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


class UnenforceableError(RequestError):
    """llguidance refuses a grammar."""


def refusal(grammar: Grammar, cause: str) -> RequestError:
    what = {"regex": "regex", "json": "JSON schema", "lark": "format"}[grammar.kind]
    message = f"{grammar.field}: the {what} cannot be used. {' '.join(cause.split())[:300]}"
    return UnenforceableError(message, field=grammar.field)


def _guidance_tokenizer(
    vocabulary: Vocabulary, width: int, eos_ids: frozenset[int], control_ids: frozenset[int]
) -> LLTokenizer:
    with _building:
        built = _tokenizers.setdefault(vocabulary, {})
        key = (width, eos_ids, control_ids)
        if key not in built:
            size = max(width, len(vocabulary.tokenizer))
            eos = sorted(eos_ids) or None
            try:
                default = llguidance.hf.from_tokenizer(vocabulary.tokenizer, size, eos)
                tokens = _Tokens(default, min(width, len(vocabulary.tokenizer)), control_ids)
                built[key] = LLTokenizer(TokenizerWrapper(tokens), size, eos)
            except ValueError as error:
                raise RequestError(
                    f"grammar: this model's tokenizer cannot be constrained. {summary(error, 200)}",
                    field="grammar",
                ) from None
        return built[key]


class _Tokens:
    """The vocabulary with added tokens as text, which a model may have been trained to answer in.

    By itself, llguidance lets no text match them, and yet spells forced text with them.
    """

    def __init__(self, default: LLTokenizer, known: int, control_ids: frozenset[int]) -> None:
        self._default = default
        self._barred = control_ids | set(range(known, default.vocab_size))
        self.eos_token_id = default.eos_token
        self.bos_token_id = None
        self.tokens = [default.decode_bytes([i]) for i in range(default.vocab_size)]
        self.special_token_ids = sorted(self._barred)

    def __call__(self, text: bytes) -> list[int]:
        ids = []
        for token in self._default.tokenize_bytes(text):
            if token in self._barred:
                ids += self._default.greedy_tokenize(self.tokens[token].decode())
            else:
                ids.append(token)
        return ids
