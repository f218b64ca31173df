"""Serve whatever was fine-tuned, on Ray Serve.

Both names load on first use, so that importing the package pulls in neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from serve_app.endpoint_handler import EndpointHandler
    from serve_app.serving.application import build

__version__ = "0.2.0"
__all__ = ["EndpointHandler", "build"]

_HOMES = {"EndpointHandler": "serve_app.endpoint_handler", "build": "serve_app.serving.application"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
