"""From where the server may be called: the address that it listens on, and web pages."""

import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from serve_app.errors import Fault, RequestError, SettingsError
from serve_app.serving.keys import needs_a_key
from serve_app.settings.server import KEY_VARIABLE, ServerSettings


def is_for_this_machine(settings: ServerSettings) -> bool:
    return settings.auth != "none" and not needs_a_key(settings)


def refuse_if_exposed(host: str | None, settings: ServerSettings) -> None:
    if host and not _is_loopback(host) and is_for_this_machine(settings):
        raise SettingsError(
            f"The server would listen on {host} with no API key, so anyone who can reach it could "
            f"use it. Set {KEY_VARIABLE} where Ray is started, or set `keys`. If "
            "something else guards it, set `auth: none`."
        )


def check_origin(headers: Headers, allowed: list[str], is_local: bool) -> None:
    """A browser lets any page send requests, so pages must be told apart here."""
    host = headers.get("host", "").lower()
    # A page can point a name of its own at 127.0.0.1, and is then no other origin.
    allowed_hosts = {_host_name(origin) for origin in allowed}
    name = _host_name(f"//{host}")
    if is_local and host and not (_is_no_public_name(name) or name in allowed_hosts):
        raise RequestError(
            "This server has no API key, so it answers only as localhost or at an IP address. "
            "To reach it under another name, give it a key, or set `auth: none`.",
            Fault.FORBIDDEN,
        )
    origin = headers.get("origin", "").lower()
    is_same = origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin"
    if origin and not (is_same or origin in allowed or "*" in allowed):
        message = "Requests from this web page are refused. Add its origin to `allowed_origins`."
        raise RequestError(message, Fault.FORBIDDEN)


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or url
    except ValueError:
        return url


def _is_no_public_name(name: str) -> bool:
    return _address(name) is not None or f".{name}".endswith(".localhost")


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
