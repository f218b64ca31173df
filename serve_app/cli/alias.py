"""`peft-serve alias`: move an alias on a running server."""

import os
from urllib.parse import quote

import httpx2

from serve_app.cli.console import out, plain
from serve_app.errors import PeftServeError, SettingsError, summary
from serve_app.settings.server import KEY_VARIABLE

_TIMEOUT_S = 600  # the server first loads its adapters, and may have to wake up for that


def move_alias(url: str, name: str, sides: list[str], delete: bool) -> None:
    if delete == bool(sides):
        raise SettingsError("Give the alias's adapters, as in `v2=9 v3=1`, or else --delete.")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    try:
        reply = httpx2.request(
            "DELETE" if delete else "PUT",
            f"{url.rstrip('/')}/v1/aliases/{quote(name, safe='')}",
            json={"adapters": _weights(sides)},
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT_S,
        )
        answer = reply.json()
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise PeftServeError(f"No peft-serve answers at {url}. {summary(error)}") from None
    match answer:
        case str() if reply.is_success:
            out.print(plain(answer))
        case {"error": {"message": str(message)}}:
            raise PeftServeError(message)
        case _:
            raise PeftServeError(f"{url} answered with {reply.status_code}. Check --url.")


def _weights(sides: list[str]) -> dict[str, str]:
    """The server checks the numbers."""
    weights = {}
    for side in sides:
        name, has_weight, weight = side.rpartition("=")
        if not has_weight:
            name = side
            weight = "1"
        if name in weights:
            raise SettingsError(f"{name!r} is given twice.")
        weights[name] = weight
    return weights
