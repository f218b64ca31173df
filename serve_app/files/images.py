"""Check and decode the images of a request."""

import asyncio
import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from serve_app.files.image_urls import check_address, fetch_images, refusal
from serve_app.messages import Image
from serve_app.settings.server import ServerSettings

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNS = {  # by EXIF orientation
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_USUAL_WHITES = (2**8 - 1, 2**12 - 1, 2**16 - 1)


@dataclass(frozen=True)
class Picture:
    """An image of which only the header has been read."""

    content: bytes
    size: tuple[int, int]
    """As it is decoded, but before any turn by its EXIF tag."""

    def decode(self) -> PIL.Image.Image:
        """Upright and in RGB."""
        try:
            picture = _in_rgb(_upright(_opened(self.content)))
        except Exception:  # Pillow's decoders raise many kinds
            raise refusal("an image is cut short or damaged.") from None
        picture.thumbnail((max(self.size), max(self.size)))
        return picture


def check_images(images: Sequence[Image], settings: ServerSettings) -> None:
    """All that can be told without fetching or decoding them."""
    limits = settings.limits
    if len(images) > limits.max_images:
        raise refusal(f"the prompt has {len(images)} images, and may have {limits.max_images}.")
    pixels = 0
    for image in images:
        if isinstance(image.source, str):
            check_address(image.source, settings)
        else:
            width, height = _size(image.source, settings)
            pixels += width * height
    if pixels > limits.max_prompt_pixels:
        raise refusal(f"the prompt's images have over {limits.max_prompt_pixels} pixels together.")


def open_images(images: Sequence[Image], settings: ServerSettings) -> list[Picture]:
    """In a server the ingress has fetched them. Without one, that happens here."""
    check_images(images, settings)
    if any(isinstance(image.source, str) for image in images):
        fetched = asyncio.run(fetch_images(images, settings))
        return open_images([fetched.get(image, image) for image in images], settings)
    return [_picture(cast(bytes, each.source), each.longest_side, settings) for each in images]


def _picture(content: bytes, longest_side: int | None, settings: ServerSettings) -> Picture:
    width, height = _size(content, settings)
    scale = min(1, (longest_side or math.inf) / max(width, height))
    return Picture(content, (max(1, round(width * scale)), max(1, round(height * scale))))


def _size(content: bytes, settings: ServerSettings) -> tuple[int, int]:
    limits = settings.limits
    if len(content) > limits.max_image_bytes:
        raise refusal(f"an image has over {limits.max_image_bytes} bytes.")
    too_many_pixels = refusal(f"an image has over {limits.max_image_pixels} pixels.")
    try:
        picture = _opened(content)
    except PIL.Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:
        kinds = ", ".join(_FORMATS)
        raise refusal(f"an image is damaged, or is none of {kinds}. Save it as JPEG.") from None
    if picture.width * picture.height > limits.max_image_pixels:
        raise too_many_pixels
    return picture.size


def _opened(content: bytes) -> PIL.Image.Image:
    """Open the image, which reads only its header."""
    with warnings.catch_warnings(action="ignore"):
        return PIL.Image.open(io.BytesIO(content), formats=_FORMATS)


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's `exif_transpose` also writes the other tags back, and fails on any that is odd."""
    picture.load()
    try:
        turn = _TURNS.get(picture.getexif().get(ExifTag.Orientation, 1))
    except Exception:  # the pixels are whole all the same
        turn = None
    return picture if turn is None else picture.transpose(turn)


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith(("I", "F")):
        picture = _in_eight_bits(picture)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    # Transparent pixels are mostly black underneath, which would hide dark text.
    paper = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(paper, picture.convert("RGBA")).convert("RGB")


def _in_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Converting would clip it. Such a file does not say what white is, so its values must."""
    values = numpy.nan_to_num(numpy.asarray(picture, numpy.float32), posinf=0, neginf=0)
    whites = (1, *_USUAL_WHITES) if picture.mode == "F" else _USUAL_WHITES
    black = float(values.min())
    white = float(values.max())
    if black >= 0 and white <= whites[-1]:
        black = 0
        white = next(usual for usual in whites if white <= usual)
    scaled = (values - black) * (255 / (white - black or 1))
    return PIL.Image.fromarray(scaled.round().astype(numpy.uint8))
