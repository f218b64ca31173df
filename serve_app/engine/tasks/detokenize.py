"""Turn a row's tokens into pieces of text that are final as soon as they are sent."""

import codecs
import re
from collections.abc import Sequence, Set
from functools import cache, lru_cache, partial
from typing import Protocol

from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from serve_app.events import Token

_INCOMPLETE = "\ufffd"
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}
_MAX_CONTEXT_TOKENS = 8
_MAX_HELD_TOKENS = 64
_REMEMBERED_TOKENS = 2**16
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)  # no rule reaches further past a space than " n't"


class Detokenizer(Protocol):
    def push(self, token_id: int) -> str:
        """The text that the token adds. Half a character is held back."""

    def flush(self) -> str:
        """At a row's end, the text that is still held back, whole characters or not."""


class Vocabulary:
    """A tokenizer's decoding side."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(added | set(tokenizer.all_special_ids))
        self.added_ids = {t.content: i for i, t in tokenizer.added_tokens_decoder.items()}
        """The tokens that were added to the vocabulary, special or not, by their text."""
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._plain_token = lru_cache(_REMEMBERED_TOKENS)(self._make_token)
        self._decode_one = lru_cache(_REMEMBERED_TOKENS)(lambda i: self._decode([i], True))
        self._size = len(tokenizer)
        self._spaced = tokenizer.encode("a .", add_special_tokens=False)
        self.cleans_spaces = cache(self._cleans_spaces)
        self._is_byte_level = tokenizer.is_fast and isinstance(tokenizer.decoder, ByteLevel)
        self.bytes_of = lru_cache(_REMEMBERED_TOKENS)(self._bytes_of)

    def detokenizer(self, context: Sequence[int] = (), keep: Set[int] = frozenset()) -> Detokenizer:
        """For the tokens after `context`. Of the special ones, it shows only those in `keep`."""
        if self._is_byte_level:
            return _OfBytes(self, keep)
        return _InContext(self, context, keep)

    def _cleans_spaces(self, wanted: bool | None) -> bool:
        """Whether `tokenizer.decode` would remove the spaces before punctuation."""
        cleaned = self.tokenizer.decode(self._spaced, clean_up_tokenization_spaces=wanted)
        return bool(cleaned != self._decode(self._spaced, False))

    def decode(self, ids: Sequence[int], keep: Set[int] = frozenset()) -> str:
        """Special tokens are left out, except those in `keep`."""
        known = [i for i in ids if i < self._size]  # embeddings are often padded past the tokens
        if not keep.isdisjoint(known):
            return self._decode([i for i in known if i in keep or i not in self.special_ids], False)
        return self._decode_one(known[0]) if len(known) == 1 else self._decode(known, True)

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        return str(
            self.tokenizer.decode(
                ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
            )
        )

    def token(
        self,
        token_id: int,
        logprob: float | None = None,
        likeliest: Sequence[tuple[int, float]] = (),
    ) -> Token:
        token = self._plain_token(token_id)
        if logprob is None:
            return token
        alternatives = [self.token(*pair) for pair in likeliest]
        return Token(token_id, token.text, token.special, logprob, alternatives, token.fragment)

    def _bytes_of(self, token_id: int, is_kept: bool) -> bytes:
        """What it adds to a text, in a byte-level vocabulary."""
        text = self.decode([token_id], {token_id} if is_kept else set())
        fragment = self._bytes(token_id) if _INCOMPLETE in text else None
        return fragment or text.encode()

    def _make_token(self, token_id: int) -> Token:
        text = self._spell(token_id)
        fragment = self._bytes(token_id) if _INCOMPLETE in text else None
        return Token(token_id, text, token_id in self.special_ids, fragment=fragment)

    def _bytes(self, token_id: int) -> bytes | None:
        """SentencePiece names a byte <0xE4>, and a byte-level vocabulary gives each a letter."""
        name = self.tokenizer.convert_ids_to_tokens(token_id)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else None

    def _spell(self, token_id: int) -> str:
        # Decoded after another token, because SentencePiece drops a text's first space.
        both = self.decode([*self._anchor, token_id], self.special_ids)
        return both[len(self.decode(self._anchor, self.special_ids)) :]


class _OfBytes:
    """In a byte-level vocabulary, a token is the same bytes wherever it stands."""

    def __init__(self, vocabulary: Vocabulary, keep: Set[int]) -> None:
        self._bytes_of = vocabulary.bytes_of
        self._keep = keep
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token_id: int) -> str:
        return self._utf8.decode(self._bytes_of(token_id, token_id in self._keep))

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


class _InContext:
    """Decodes each token behind the ones before it, on which its spelling may depend.

    `tokenizers.decoders.DecodeStream` cannot flush at the end of a row, raises on stray
    byte-fallback tokens, and serves only tokenizers with a Rust backend.
    """

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int], keep: Set[int]) -> None:
        self._decode = partial(vocabulary.decode, keep=keep)
        self._held: list[int] = []
        self._sent: list[int] = []
        self._sent_text = ""
        for length in range(1, min(len(context), _MAX_CONTEXT_TOKENS) + 1):
            self._sent = list(context[-length:])
            self._sent_text = self._decode(self._sent)
            if self._sent_text and not self._sent_text.startswith(_INCOMPLETE):
                break

    def push(self, token_id: int) -> str:
        self._held.append(token_id)
        piece = self.flush()
        if (not piece or piece.endswith(_INCOMPLETE)) and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        if piece:
            self._sent = self._held
            self._sent_text = self._decode(self._held)
        self._held = []
        return piece

    def flush(self) -> str:
        text = self._decode(self._sent + self._held)
        if text.startswith(self._sent_text):
            return text[len(self._sent_text) :]
        return self._decode(self._held)  # a stray byte spoiled the bytes before it


class SpaceCleaner:
    """The tokenizer's `clean_up_tokenization`, on a text that comes in pieces."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._clean = vocabulary.tokenizer.clean_up_tokenization
        self._held = ""

    def push(self, piece: str, last: bool = False) -> str:
        text = self._held + piece
        settled = _SETTLED.match(text)
        end = settled.end() if settled else 0
        if last:
            end = len(text)
        self._held = text[end:]
        return str(self._clean(text[:end]))


class StopScanner:
    """Finds stop strings inside and across pieces, and holds back what may yet become one."""

    def __init__(self, stops: Sequence[str], keep_stop_text: bool) -> None:
        self._stops = stops
        self._keep_stop_text = keep_stop_text
        self._held = ""
        self.matched: str | None = None
        """The stop string that has ended the text."""

    def push(self, piece: str, last: bool = False) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            # The match that ends first, so that the result does not depend on the split.
            end, start = min(matches)
            self.matched = text[start:end]
            return text[: end if self._keep_stop_text else start]
        safe = len(text) if last else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _safe_length(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
