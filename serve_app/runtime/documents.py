"""Read a long text in overlapping windows, for its entities or for the answer to a question."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from serve_app.adapters.heads.kinds import Classifier, Head
from serve_app.engine.cache.blocks import Sharing
from serve_app.engine.tasks.pooling import Extract, Tag
from serve_app.engine.tasks.row import Row, Task
from serve_app.errors import RequestError
from serve_app.events import Start, Tagged
from serve_app.messages import Options, Pair, Prompt, RowSpec
from serve_app.private.transformers import without_overlaps
from serve_app.runtime.head_rows import HeadRows
from serve_app.runtime.loaded import LoadedAdapter, new_row
from serve_app.runtime.parts import Windows
from serve_app.settings import Settings
from serve_app.text.answers import answer_finder, best_answers
from serve_app.text.entities import entity_finder
from serve_app.text.head_inputs import HeadInput, encode_windows, first_tokens

# These two are the defaults of the question-answering pipeline of transformers 4.
_QUESTION_WINDOW = 384
_STRIDE = 128


class Documents:
    def __init__(self, settings: Settings, head_rows: HeadRows) -> None:
        self._most_windows = settings.limits.rows_at_once
        self._head_rows = head_rows

    def windows(self, spec: RowSpec, loaded: LoadedAdapter, head: Head) -> Windows | None:
        """None if the prompt is to run as one row."""
        if not isinstance(head, Classifier) or head.task not in ("tag", "extract"):
            return None
        cut = self._head_rows.cut(spec.options, loaded, head)
        if head.task == "extract":
            return self._for_a_question(spec, loaded, head, cut.length)
        config = loaded.text_config
        may_be_long = isinstance(spec.prompt, str) and config.vocabulary.tokenizer.is_fast
        is_to_be_cut = cut.is_allowed or spec.options.truncation or spec.options.truncate
        if not may_be_long or (is_to_be_cut and spec.options.stride is None):
            return None
        text = str(spec.prompt)
        encoded = self._encode(text, spec.options, loaded, cut.length, cut.length // 4)
        if len(encoded) == 1:
            return None

        def tagging(window: HeadInput) -> Task:
            finder = entity_finder(text, window, head.labels, config, spec.options)
            return Tag(head=head, find_entities=finder)

        return Windows(_rows(spec, loaded, encoded, tagging), _all_entities)

    def _for_a_question(
        self, spec: RowSpec, loaded: LoadedAdapter, head: Classifier, longest: int
    ) -> Windows:
        options = spec.options
        asked = _as_a_question(spec.prompt)
        if options.max_question_len:
            question = first_tokens(asked.first, options.max_question_len, loaded.text_config)
            asked = Pair(question, asked.second)
        length = min(longest, options.max_seq_len or _QUESTION_WINDOW)
        encoded = self._encode(asked, options, loaded, length, min(length // 2, _STRIDE))

        if not head.takes_token_types:
            encoded = [replace(window, token_types=None) for window in encoded]

        def extracting(window: HeadInput) -> Task:
            return Extract(head=head, find_answers=answer_finder(asked.second, window, options))

        return Windows(_rows(spec, loaded, encoded, extracting), partial(best_answers, options))

    def _encode(
        self, given: str | Pair, options: Options, loaded: LoadedAdapter, length: int, stride: int
    ) -> list[HeadInput]:
        overlap = stride if options.stride is None else options.stride
        with_special = options.add_special_tokens is not False
        return encode_windows(
            given, loaded.text_config, length, overlap, self._most_windows, with_special
        )


def _as_a_question(prompt: Prompt) -> Pair:
    if not (isinstance(prompt, dict) and prompt.keys() == {"question", "context"}):
        raise RequestError("inputs: give an object with `question` and `context`.", field="inputs")
    if not all(text.strip() for text in prompt.values()):
        raise RequestError("inputs: `question` and `context` both need text.", field="inputs")
    return Pair(prompt["question"], prompt["context"])


def _rows(
    spec: RowSpec,
    loaded: LoadedAdapter,
    windows: list[HeadInput],
    make_task: Callable[[HeadInput], Task],
) -> list[Row]:
    rows = []
    for window in windows:
        start = Start(loaded.name, len(window.ids), None, version=loaded.version)
        row = new_row(spec, loaded, window.ids, make_task(window), start)
        row.sharing = Sharing(f"request {row.request_id}", outlives_request=False)
        row.token_types = window.token_types
        rows.append(row)
    return rows


def _all_entities(windows: list[Any]) -> Tagged:
    entities = [entity for window in windows for entity in window.entities]
    first: Tagged = windows[0]
    return replace(first, entities=without_overlaps(entities))
