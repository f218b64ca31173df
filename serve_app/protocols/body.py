"""Read a request body as JSON, however the client labelled it."""

import json
import re
from typing import Any

from pydantic_core import from_json

from serve_app.errors import RequestError

_MEDIA = re.compile(
    rb'"(?:url|image_url)"\s*:\s*"data:[^"]*"|"data"\s*:\s*"[^"]*"'
    rb'|"inputs"\s*:\s*"(?:UklGR|UkY2N|ZkxhQ|T2dnU|SUQz|/[+/]|AAA|GkXf)[A-Za-z0-9+/=\\]*"'  # audio
)


def text_bytes(content: bytes) -> int:
    """The size of a body less its images and audio."""
    return len(content) - sum(found.end() - found.start() for found in _MEDIA.finditer(content))


def parse_body(content: bytes) -> dict[str, Any]:
    """The media type is not checked: curl calls everything a form."""
    if not content.strip():
        raise RequestError("The request body is empty. Send a JSON object.")
    try:
        # It decodes as json.loads does, but bounds nesting and refuses half a surrogate pair.
        payload = from_json(content.decode(json.detect_encoding(content)), cache_strings=False)
    except UnicodeError:
        raise RequestError("The request body is not UTF-8 or UTF-16.") from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(payload, dict):
        raise RequestError("The request body should be a JSON object, in braces.")
    return payload
