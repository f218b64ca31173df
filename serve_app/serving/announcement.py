"""What a server says once it is ready: its address, and a line to try."""

import json
import shlex
from typing import Any

from serve_app.messages import ModelInfo
from serve_app.serving.keys import needs_a_key
from serve_app.settings import Settings
from serve_app.settings.server import KEY_VARIABLE


def url_of(host: str, port: int, prefix: str) -> str:
    shown = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    shown = f"[{shown}]" if ":" in shown else shown
    return f"http://{shown}:{port}{prefix.rstrip('/')}"


def announcement(url: str, settings: Settings, info: ModelInfo | None) -> str:
    text = "Hello, my order has not arrived."
    body: dict[str, Any] = {"inputs": text, "parameters": {"max_new_tokens": 40}}
    lines = []
    if info:
        lines.append(f"{info.base_model}: {info.engine} engine, {info.dtype}, on {info.device}")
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
