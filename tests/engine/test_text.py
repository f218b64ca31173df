"""Streamed pieces join to the plain text, however it is split."""

from functools import cache
from itertools import pairwise

import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_app.engine.tasks.detokenize import StopScanner, Vocabulary
from tests.support import tiny

QUICK = settings(max_examples=200, derandomize=True, deadline=None, database=None)
TEXT = st.text(st.sampled_from("ab c\né世🙂") | st.characters(codec="utf-8"), max_size=30)


@cache
def vocabulary(kind):
    if kind == "bytes":
        return Vocabulary(tiny.make_tokenizer())
    names = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), *"▁abc", "▁a", "ab"]
    vocab = {name: index for index, name in enumerate(names)}
    return Vocabulary(hf.LlamaTokenizer(vocab=vocab, merges=[("▁", "a"), ("a", "b")]))


def stream(words, ids, context=()):
    detokenizer = words.detokenizer(context)
    return [detokenizer.push(token) for token in ids] + [detokenizer.flush()]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@QUICK
@given(TEXT)
def test_pieces_are_whole_characters_and_keep_their_spaces(kind, text):
    words = vocabulary(kind)
    prompt = words.tokenizer.encode("a b")
    ids = words.tokenizer.encode("a b" + text)
    pieces = stream(words, ids[len(prompt) :], prompt)
    if ids[: len(prompt)] == prompt:
        assert "a b" + "".join(pieces) == words.decode(ids)
    assert "\ufffd" in text or "\ufffd" not in "".join(stream(words, ids))


@QUICK
@given(st.lists(st.integers(0, 319), max_size=30))
def test_any_tokens_join_to_their_decoding(ids):
    words = vocabulary("bytes")
    assert "".join(stream(words, ids)) == words.decode(ids)
    keeping = words.detokenizer(keep={2})
    assert "".join([*map(keeping.push, ids), keeping.flush()]) == words.decode(ids, {2})


@QUICK
@given(
    st.text("abé", max_size=20),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
    st.lists(st.integers(0, 20), max_size=8),
    st.booleans(),
)
def test_stop_strings_cut_at_the_same_place_for_any_split(text, stops, cuts, keep):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(lengths)]
            break
    scanner, sent = StopScanner(stops, keep), ""
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), 20])]
    for index, piece in enumerate(pieces):
        sent += scanner.push(piece, last=index == len(pieces) - 1)
        if scanner.matched:
            break
    assert sent == expected
    assert bool(scanner.matched) == any(stop in text for stop in stops)
