"""What a server says once it is ready: its address, and a line to try."""

import asyncio
import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ray import serve

from serve_app.info import ModelInfo
from serve_app.serving.base import Base
from serve_app.serving.keys import needs_a_key
from serve_app.serving.ray_private import serve_client
from serve_app.serving.wire.link import REPLICA_ERRORS
from serve_app.settings import Settings
from serve_app.settings.server import KEY_VARIABLE

logger = logging.getLogger(__name__)


async def announce(bases: Sequence[Base]) -> None:
    """In the ingress, for `serve run`, which itself says only that the config was submitted."""
    with suppress(*REPLICA_ERRORS):
        url = await asyncio.to_thread(_url_in_the_config)
        if url is None:
            return
        settings = bases[0].settings
        will_run = settings.autoscaling.min_replicas and not settings.handler
        model: Any = bases[0].model
        info = await model.info.remote() if will_run else None  # it waits for a replica
        others = "".join(f"\n  also {base.name}: {base.settings.model}" for base in bases[1:])
        logger.info("Ready.\n%s%s", announcement(url, settings, info), others)


def url_of(host: str, port: int, prefix: str) -> str:
    shown = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    shown = f"[{shown}]" if ":" in shown else shown
    return f"http://{shown}:{port}{prefix.rstrip('/')}"


def announcement(url: str, settings: Settings, info: ModelInfo | None) -> str:
    text = "Hello, my order has not arrived."
    body: dict[str, Any] = {"inputs": text, "parameters": {"max_new_tokens": 40}}
    lines = []
    if info:
        weights = f"{info.quantization} and {info.dtype}" if info.quantization else info.dtype
        lines.append(f"{info.base_model}: {info.engine} engine, {weights}, on {info.device}")
        lines += [
            f"  {each.name}: {each.method}, {each.tensors_applied} of {each.tensors_saved} tensors"
            for each in info.adapters
        ]
        if len(info.prompt_fields) > 1:
            body["inputs"] = dict.fromkeys(info.prompt_fields, text)
        if info.task == "rerank":
            body = {"query": "Where is my order?", "texts": [text, "The sky is blue."]}
        elif info.task == "extract":
            body = {"inputs": {"question": "What is missing?", "context": text}}
        elif info.task != "generate":
            del body["parameters"]
        elif info.expects_chat:
            body["inputs"] = [{"role": "user", "content": text}]
    key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if needs_a_key(settings) else ""
    sent = f"-d {shlex.quote(json.dumps(body))}"
    if info and info.task == "transcribe":
        sent = "--data-binary @speech.wav"
    lines += [f"Serving at {url}/", f"  curl {url}/{key} {sent}"]
    if not settings.handler:
        lines.append(f"  or open {url}/playground")
    return "\n".join(lines)


def _url_in_the_config() -> str | None:
    client = serve_client()
    applications = client.get_serve_details()["applications"]
    application = applications.get(serve.get_replica_context().app_name)
    if not (application and application.get("deployed_app_config") and application["route_prefix"]):
        return None
    return url_of(client.http_config.host, client.http_config.port, application["route_prefix"])
