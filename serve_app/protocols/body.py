"""Read a request body as JSON, however the client labelled and encoded it."""

import codecs
import json
from email.message import Message
from typing import Any

from pydantic_core import from_json

from serve_app.errors import RequestError

# Python also has codecs that are no charsets, and punycode takes quadratic time.
_CHARSETS = ("utf", "iso8859", "cp", "mac", "koi8", "shift_jis", "euc", "gb", "big5")


def parse_body(content: bytes, content_type: str = "") -> dict[str, Any]:
    """The media type is not checked: curl calls everything a form."""
    if not content.strip():
        raise RequestError("The request body is empty. Send a JSON object.")
    try:
        # Unlike json.loads, this bounds nesting and refuses half a surrogate pair.
        payload = from_json(_decode(content, content_type), cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(payload, dict):
        raise RequestError("The request body should be a JSON object, in braces.")
    return payload


def _decode(content: bytes, content_type: str) -> str:
    header = Message()
    header["content-type"] = content_type
    declared = _charset(header.get_content_charset() or "")
    # The bytes come first, since clients that send UTF-8 often declare their platform's default.
    for encoding in (json.detect_encoding(content), declared):
        try:
            return content.decode(encoding).encode().decode()
        except ValueError:
            continue
    raise RequestError(
        "The request body is not UTF-8. Send UTF-8, or name the charset in Content-Type."
    )


def _charset(declared: str) -> str:
    try:
        name = codecs.lookup(declared).name
    except (ValueError, LookupError):
        return "utf-8"
    return name if name.startswith(_CHARSETS) else "utf-8"
