"""Check, fetch and decode the images of a request."""

import io
import time
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase

import httpx2
import PIL.Image
import PIL.ImageOps

from serve_app.errors import RequestError
from serve_app.messages import Image
from serve_app.settings import ServerSettings

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_FETCH_S = 20
_MOST_REDIRECTS = 5


def check_images(images: Sequence[Image], settings: ServerSettings) -> None:
    """All that can be told without fetching or decoding them."""
    if len(images) > settings.limits.max_images:
        most = settings.limits.max_images
        raise _refusal(f"the prompt has {len(images)} images, and may have {most}.")
    for image in images:
        if isinstance(image.source, bytes):
            _open(image.source, settings)
        else:
            _check_address(image.source, settings)


def read_images(images: Sequence[Image], settings: ServerSettings) -> list[PIL.Image.Image]:
    """Each upright and in RGB."""
    check_images(images, settings)
    pictures = []
    for image in images:
        source = image.source
        content = source if isinstance(source, bytes) else _fetch(source, settings)
        picture = _open(content, settings)
        try:
            pictures.append(_in_rgb(PIL.ImageOps.exif_transpose(picture)))
        except Exception:  # Pillow's decoders raise many kinds
            raise _refusal("an image is cut short or damaged.") from None
    return pictures


def _open(content: bytes, settings: ServerSettings) -> PIL.Image.Image:
    """It reads only the header."""
    limits = settings.limits
    if len(content) > limits.max_image_bytes:
        raise _refusal(f"an image has over {limits.max_image_bytes} bytes.")
    too_many_pixels = _refusal(f"an image has over {limits.max_image_pixels} pixels.")
    try:
        with warnings.catch_warnings(action="ignore"):
            picture = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:
        kinds = ", ".join(_FORMATS)
        raise _refusal(f"an image is damaged, or is none of {kinds}. Save it as JPEG.") from None
    if picture.width * picture.height > limits.max_image_pixels:
        raise too_many_pixels
    return picture


def _in_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I;16"):  # converting would clip it to white
        picture = picture.convert("I").point(lambda value: value / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    # Transparent pixels are mostly black underneath, which would hide dark text.
    paper = PIL.Image.new("RGBA", picture.size, "white")
    return PIL.Image.alpha_composite(paper, picture.convert("RGBA")).convert("RGB")


def _check_address(address: str, settings: ServerSettings) -> None:
    try:
        url = httpx2.URL(address)
    except httpx2.InvalidURL:
        raise _refusal("an image's URL is not valid.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise _refusal("an image's URL should begin with data:, https:// or http://.")
    place = f"{url.host}:{url.port}" if url.port else url.host
    if not any(fnmatchcase(place, pattern.lower()) for pattern in settings.media_hosts):
        raise _refusal(
            f"{place[:100]!r} is not among the server's `media_hosts`. Send the image as a "
            "data: URL."
        )


def _fetch(address: str, settings: ServerSettings) -> bytes:
    """Each redirect is a request of its own, and so is checked too."""
    give_up_at = time.monotonic() + _FETCH_S
    content = bytearray()
    client = httpx2.Client(
        timeout=_FETCH_S,
        follow_redirects=True,
        max_redirects=_MOST_REDIRECTS,
        event_hooks={"request": [lambda request: _check_address(str(request.url), settings)]},
        headers={"accept-encoding": "identity"},
    )
    try:
        with client, client.stream("GET", address) as response:
            if not response.is_success:
                raise _refusal(f"an image's host answered with {response.status_code}.")
            for chunk in response.iter_raw():
                content += chunk
                if time.monotonic() > give_up_at:
                    raise _refusal(f"an image took over {_FETCH_S} s to fetch.")
                if len(content) > settings.limits.max_image_bytes:
                    break
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise _refusal(f"an image could not be fetched ({type(error).__name__}).") from None
    return bytes(content)


def _refusal(cause: str) -> RequestError:
    return RequestError(f"image_url: {cause}", field="messages")
