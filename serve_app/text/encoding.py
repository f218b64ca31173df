"""Encode text in which the control tokens that a user spelled are marked, to stay text."""

import copy
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.chat_template_utils import encode_marked_chat

from serve_app.engine.tasks.detokenize import Vocabulary
from serve_app.text.config import TextConfig

MARKERS = re.compile("[\U000f0000\U000f0001]")
"""What `mark_control_tokens` puts around a token."""
HALF_MARKED = re.compile("\\A[^\U000f0000\U000f0001]*\U000f0001")
_MARKED_TOKEN = re.compile("\U000f0000[^\U000f0001]*\U000f0001")
_copies = weakref.WeakKeyDictionary[Vocabulary, dict[str, Any]]()
_copies_lock = threading.Lock()


def encode_text(
    text: str, config: TextConfig, add_special_tokens: bool = True, has_markers: bool = False
) -> list[int]:
    tokenizer = config.vocabulary.tokenizer
    ids: list[int]
    if has_markers and MARKERS.search(text):
        before, after = added_around(config) if add_special_tokens else ([], [])
        try:
            ids = before + encode_marked_chat(tokenizer, text) + after
        except ValueError:  # T5 finds such a token even in plain text, but not letter by letter
            spelled = _MARKED_TOKEN.sub(lambda found: found[0][0].join(found[0]), text)
            ids = before + encode_marked_chat(tokenizer, spelled) + after
    else:
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    if add_special_tokens and config.appends_eos:
        ids = ids[:-1]
    repeats = 0
    while ids[repeats : repeats + 2] == [tokenizer.bos_token_id] * 2:
        repeats += 1
    return ids[repeats:]


def added_around(config: TextConfig) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    return special_tokens_around(config.vocabulary.tokenizer)


@contextmanager
def private_tokenizer(vocabulary: Vocabulary, purpose: str) -> Iterator[Any]:
    """A copy for one thread at a time, for work that changes a tokenizer's state."""
    with _copies_lock:
        copies = _copies.setdefault(vocabulary, {})
        if purpose not in copies:
            copies[purpose] = copy.deepcopy(vocabulary.tokenizer)
        yield copies[purpose]


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    plain = tokenizer.encode("a", add_special_tokens=False)
    wrapped = tokenizer.encode("a", add_special_tokens=True)
    start = wrapped.index(plain[0])
    return wrapped[:start], wrapped[start + len(plain) :]
