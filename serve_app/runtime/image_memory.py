"""Find how much of a card's memory images need, so that the KV cache leaves it free."""

import io
import logging
from collections.abc import Iterator
from functools import partial

import PIL.Image
import torch

from serve_app.base.load import Base
from serve_app.engine.images.reader import ImageReader
from serve_app.engine.memory import peak_bytes
from serve_app.errors import RequestError, UnsupportedError
from serve_app.files.images import Picture
from serve_app.runtime.image_rows import REMEMBERED_BYTES
from serve_app.settings import Settings
from serve_app.text.images import ImageProcessor

logger = logging.getLogger(__name__)

_PHOTO = (4000, 3000)
_LEAST_WIDTH = 250


def keeps_room_for_images(settings: Settings) -> bool:
    return settings.preload_towers and settings.limits.max_images > 0


def bytes_for_images(base: Base, processor: ImageProcessor, context_length: int) -> int:
    """What reading a photo takes, at the largest size that the context and the card hold."""
    if base.towers is None or base.towers.damage:
        return 0
    reader = ImageReader(base.model)
    towers = base.towers.load()
    for photo in _photos():
        try:
            if processor.least_tokens([photo], {}) > context_length:
                continue
            image = processor.inputs([photo], {})
            read = partial(reader.spans, image.ids, image.inputs(image.ids), towers)
            return peak_bytes(base.model.device, read) + REMEMBERED_BYTES
        except torch.OutOfMemoryError:
            logger.warning("The GPU has no room to read an image of %d x %d.", *photo.size)
        except (RequestError, UnsupportedError):  # a request with an image will be told why
            break
    return 0


def _photos() -> Iterator[Picture]:
    """Blank ones, each with half the pixels of the last."""
    width, height = _PHOTO
    while width >= _LEAST_WIDTH:
        file = io.BytesIO()
        PIL.Image.new("RGB", (width, height)).save(file, "JPEG")
        yield Picture(file.getvalue(), (width, height))
        width = round(width / 2**0.5)
        height = round(height / 2**0.5)
