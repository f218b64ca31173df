"""`peft-serve status`: wait until a deployed config has taken effect, or say why it has not."""

import time

from serve_app.cli.console import out, plain
from serve_app.errors import PeftServeError
from serve_app.serving.driver.launch import connected, find


def await_release(address: str, name: str | None, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    with connected(address):
        deployed = find(name)
        deployed.wait_until_ready(give_up=lambda: time.monotonic() > deadline)
        try:
            if time.monotonic() > deadline:
                raise TimeoutError
            refusals = deployed.refusals(deadline - time.monotonic())
        except TimeoutError:
            raise PeftServeError(
                f"{deployed.name!r} is still being deployed after {timeout_s:g} s. `serve status` "
                "shows what it waits for."
            ) from None
    if refusals:
        causes = " ".join(refusals)
        raise PeftServeError(f"The update is refused, and the one before is served. {causes}")
    out.print(plain(f"Every replica of {deployed.name!r} serves the latest config."))
