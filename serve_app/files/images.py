"""Check, fetch and decode the images of a request."""

import io
import time
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase

import httpx2
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from serve_app.errors import RequestError
from serve_app.messages import Image
from serve_app.settings import ServerSettings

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
_FETCH_S = 20
_MOST_REDIRECTS = 5


def check_images(images: Sequence[Image], settings: ServerSettings) -> None:
    """All that can be told without fetching or decoding them."""
    if len(images) > settings.limits.max_images:
        most = settings.limits.max_images
        raise _refusal(f"the prompt has {len(images)} images, and may have {most}.")
    opened = []
    for image in images:
        if isinstance(image.source, bytes):
            opened.append(_open(image.source, settings))
        else:
            _check_address(image.source, settings)
    _check_pixels(opened, settings)


def read_images(images: Sequence[Image], settings: ServerSettings) -> list[PIL.Image.Image]:
    """Each upright and in RGB."""
    check_images(images, settings)
    sources = (image.source for image in images)
    contents = (each if isinstance(each, bytes) else _fetch(each, settings) for each in sources)
    opened = [_open(content, settings) for content in contents]
    _check_pixels(opened, settings)
    try:
        return [_in_rgb(_upright(picture)) for picture in opened]
    except Exception:  # Pillow's decoders raise many kinds
        raise _refusal("an image is cut short or damaged.") from None


def _check_pixels(pictures: Sequence[PIL.Image.Image], settings: ServerSettings) -> None:
    most = settings.limits.max_prompt_pixels
    if sum(picture.width * picture.height for picture in pictures) > most:
        raise _refusal(f"the prompt's images have over {most} pixels together.")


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


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's `exif_transpose` also writes the other tags back, and fails on any that is odd."""
    picture.load()
    try:
        turn = _TURNS.get(picture.getexif().get(ExifTag.Orientation, 1))
    except Exception:  # the pixels are whole all the same
        turn = None
    return picture if turn is None else picture.transpose(turn)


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
        host = url.host
    except (httpx2.InvalidURL, UnicodeError):
        raise _refusal("an image's URL is not valid.") from None
    if url.scheme not in ("http", "https") or not host:
        raise _refusal("an image's URL should begin with data:, https:// or http://.")
    place = f"{host}:{url.port}" if url.port else host
    if not any(fnmatchcase(place, pattern.lower()) for pattern in settings.media_hosts):
        raise _refusal(
            f"{place[:100]!r} is not among the server's `media_hosts`. Send the image as a "
            "data: URL."
        )


def _fetch(address: str, settings: ServerSettings) -> bytes:
    """Redirects are followed here, since the client would read each one's body without a limit."""
    give_up_at = time.monotonic() + _FETCH_S
    try:
        with httpx2.Client(timeout=_FETCH_S, headers={"accept-encoding": "identity"}) as client:
            for _ in range(1 + _MOST_REDIRECTS):
                _check_address(address, settings)
                with client.stream("GET", address) as response:
                    if response.next_request is None:
                        return _read_body(response, settings.limits.max_image_bytes, give_up_at)
                    address = str(response.next_request.url)
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise _refusal(f"an image could not be fetched ({type(error).__name__}).") from None
    raise _refusal("an image could not be fetched (TooManyRedirects).")


def _read_body(response: httpx2.Response, most_bytes: int, give_up_at: float) -> bytes:
    if not response.is_success:
        raise _refusal(f"an image's host answered with {response.status_code}.")
    content = bytearray()
    for chunk in response.iter_raw():
        content += chunk
        if time.monotonic() > give_up_at:
            raise _refusal(f"an image took over {_FETCH_S} s to fetch.")
        if len(content) > most_bytes:
            break
    return bytes(content)


def _refusal(cause: str) -> RequestError:
    return RequestError(f"image_url: {cause}", field="messages")
