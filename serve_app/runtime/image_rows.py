"""Read a row's images with its adapter's towers, once for all rows that may share them."""

import threading
from collections.abc import Hashable, Sequence
from functools import cached_property

import torch
from cachetools import LRUCache, cached

from serve_app.adapters.adapter import PeftAdapter
from serve_app.base.load import Base
from serve_app.base.towers import Towers
from serve_app.engine.images.reader import ImageReader, image_token_id
from serve_app.engine.images.spans import PromptImages, Span
from serve_app.engine.tasks.row import Row
from serve_app.errors import Fault, RequestError, UnsupportedError
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.text.images import ImageInputs, ProcessedImages

REMEMBERED_BYTES = 200_000_000


class ImageRows:
    def __init__(self, base: Base, shares_prefixes: bool) -> None:
        self._base = base
        self._shares_prefixes = shares_prefixes
        recent = LRUCache[Hashable, Sequence[Span]](REMEMBERED_BYTES, _size)
        remembering = cached(recent, key=lambda key, *_: key, lock=threading.Lock())
        self._spans = remembering(self._read_one)
        self.token_id = image_token_id(base.model) if base.towers else None

    def read(self, row: Row, loaded: LoadedAdapter, processed: ProcessedImages) -> PromptImages:
        try:
            return self._read(row, loaded, processed)
        except UnsupportedError as error:
            raise RequestError(
                f"messages: {loaded.name!r} cannot read images here, because {error}",
                field="messages",
            ) from None
        except torch.OutOfMemoryError:
            raise RequestError(
                "The GPU has too little memory left to read these images. Send fewer or smaller "
                "ones, or set a smaller `kv_cache_tokens` on the server.",
                Fault.GENERATION,
            ) from None

    def _read(self, row: Row, loaded: LoadedAdapter, processed: ProcessedImages) -> PromptImages:
        if row.adapter.virtual_tokens:
            raise UnsupportedError("PEFT gives a model with virtual tokens no ids to find them by.")
        towers = self._towers(loaded)
        if isinstance(row.adapter, PeftAdapter):
            whole = processed.each[0] if len(processed.each) == 1 else processed.together()
            return PromptImages(towers=towers, inputs=whole.inputs(row.prompt))
        if self.token_id not in row.prompt:
            raise UnsupportedError("its prompts have no image tokens. Set `engine: padded`.")
        places = [place for place, token in enumerate(row.prompt) if token == self.token_id]
        spans: list[Span] = []
        start = 0
        for image in processed.each:
            count = image.ids.count(self.token_id)
            end = places[count - 1] + 1
            del places[:count]
            # The token after an image shows how the image moves the positions of later ones.
            following = [token for token in row.prompt[end : end + 1] if token != self.token_id]
            ids = row.prompt[start:end] + following
            scope = row.sharing.scope_of(end + 1) if self._shares_prefixes else row.request_id
            key = (scope, loaded.towers and loaded.version, tuple(ids), image.digest)
            shift = spans[-1].shift if spans else 0
            spans += [span.moved(start, shift) for span in self._spans(key, ids, image, towers)]
            start = end
        return PromptImages(spans=spans, towers=towers, inputs={})

    def _read_one(
        self, key: Hashable, ids: list[int], image: ImageInputs, towers: Towers
    ) -> Sequence[Span]:
        """One image's spans. Later text changes nothing, so a chat's next turn reuses them."""
        try:
            return self._reader.spans(ids, image.inputs(ids), towers)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}. Set `engine: padded`.") from None

    def _towers(self, loaded: LoadedAdapter) -> Towers:
        plain = self._base.towers
        adapted = loaded.towers
        if plain is None or plain.damage:
            raise UnsupportedError(f"{plain.damage if plain else 'it has no tower'}.")
        if adapted and adapted.damage:
            raise UnsupportedError(f"its tensors do not fit the towers. {adapted.damage}")
        return adapted.modules if adapted else plain.load()

    @cached_property
    def _reader(self) -> ImageReader:
        return ImageReader(self._base.model)


def _size(spans: Sequence[Span]) -> int:
    return sum(span.nbytes for span in spans)
