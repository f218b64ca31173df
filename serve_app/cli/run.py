"""`peft-serve run`: download, start, say how to call it, and stop cleanly."""

import os
import signal
import socket
import time
from typing import Any

from serve_app.cli.console import err, out, plain
from serve_app.errors import PeftServeError
from serve_app.files.locate import fetch
from serve_app.files.preflight import check_files
from serve_app.files.resolve import resolve
from serve_app.findings import refuse_unless_allowed
from serve_app.serving.announcement import announcement
from serve_app.serving.http.access import refuse_if_exposed
from serve_app.settings import Settings
from serve_app.settings.endpoint import parse_bases


class _Signals:
    """Counts SIGINT and SIGTERM. The first asks to drain, and the second to stop at once."""

    def __init__(self) -> None:
        self.count = 0

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    def _receive(self, *_: object) -> None:
        self.count += 1


def serve_until_stopped(
    args: dict[str, Any], host: str, port: int, address: str | None, name: str, prefix: str
) -> None:
    bases = parse_bases(args)
    first, settings = next(iter(bases.items()))
    for each in bases.values():
        check_files(each)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is None:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds Ray to loopback
        refuse_if_exposed(host, settings)
        _check_port(host, port)
        _say("Finding the weights, and downloading those that are not here.")
        for each in bases.values():
            _download(each)
    _say("Starting Ray." if address is None else f"Connecting to Ray at {address}.")
    from serve_app.serving.driver.launch import connected, deploy, refuse_what_is_not_here
    from serve_app.serving.driver.logs import forwarding

    signals = _Signals()
    with connected(address), forwarding(name, _show):
        signals.listen()  # after Ray, which sets a handler of its own
        if address is None:
            refuse_what_is_not_here(args, bases)
        _say("Starting Ray Serve.")
        deployed = deploy(args, host, port, name, prefix)
        try:
            _say("Waiting for a model replica.")
            deployed.wait_until_ready(give_up=lambda: signals.count > 0)
            if signals.count == 0:
                is_awake = not settings.handler and settings.autoscaling.min_replicas
                info = deployed.model_info(first) if is_awake else None
                out.print(plain(announcement(deployed.url, settings, info)), soft_wrap=True)
            while signals.count == 0:
                time.sleep(0.2)
            err.print("Finishing the requests in flight. Press Ctrl-C again to stop now.")
        finally:
            deployed.remove(give_up=lambda: signals.count > 1)


def _say(message: str) -> None:
    _show("INFO", f"{time.strftime('%H:%M:%S')} {message}")


def _show(level: str, line: str) -> None:
    err.print(plain(line), style={"WARNING": "yellow", "ERROR": "red"}.get(level))


def _check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise PeftServeError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another with --host or --port."
        ) from None


def _download(settings: Settings) -> None:
    """Here, where the hub's progress bars can be seen. The replica then finds it all cached."""
    resolved = resolve(settings)
    if settings.handler:
        return
    for pin in dict.fromkeys((resolved.model, resolved.base, *resolved.adapters.values())):
        refuse_unless_allowed(fetch(pin).findings, settings.allow)
