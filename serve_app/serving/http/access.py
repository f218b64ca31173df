"""The optional API key."""

import hashlib
import hmac
import os

from serve_app.errors import Fault, RequestError
from serve_app.settings import Settings

KEY_VARIABLE = "PEFT_SERVE_API_KEY"


def key_digest(settings: Settings) -> str | None:
    """Only the key's hash is kept, since Ray stores and shows a deployment's arguments."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return settings.api_key_sha256 or (_digest(os.fsencode(key)) if key else None)


def check_key(authorization: str, digest: str | None) -> None:
    if digest is None:
        return
    scheme, _, key = authorization.strip().partition(" ")
    matches = hmac.compare_digest(_digest(key.strip().encode("latin-1")), digest)
    if not matches or scheme.lower() != "bearer":
        raise RequestError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            Fault.UNAUTHORIZED,
        )


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
