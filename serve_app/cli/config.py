"""`peft-serve config`: write settings out as a commented Serve config."""

import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from serve_app.files.hub import HubError
from serve_app.files.resolve import resolve
from serve_app.serving.driver.controller import CONTROLLER_OPTIONS
from serve_app.settings import parse_settings, sections

_ALWAYS_SHOWN = """model dtype quantization num_gpus generation.max_new_tokens
batching.max_batch_size batching.wait_s autoscaling.min_replicas autoscaling.max_replicas
autoscaling.target_ongoing_requests""".split()

_FRAME = """\
# Start with `serve run FILE`, or send to a cluster with `serve deploy FILE`.
# On a cluster, every path must exist on every node.
http_options:
  host: '{host}'
  port: {port}

logging_config:
  enable_access_log: false # the ingress logs each request itself

# By default Serve wakes ten times a second, which slows a model on a CPU.
{controller}
applications:
  - name: llm
    route_prefix: /
    import_path: serve_app:build
    args:
"""


def serve_config(args: dict[str, Any], host: str, port: int) -> str:
    settings = parse_settings(args)
    with suppress(HubError):  # the cluster may reach what this machine cannot
        resolve(settings)
    lines = "".join(_section("", settings.model_dump(mode="json"), args))
    controller = yaml.safe_dump({"controller_options": CONTROLLER_OPTIONS})
    frame = _FRAME.format(host=host, port=port, controller=controller)
    return frame + textwrap.indent(lines, " " * 6)


def _section(prefix: str, values: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    for key, field in sections()[prefix].model_fields.items():
        if f"{key}." in sections():
            inner = "".join(_section(f"{key}.", values[key], given.get(key) or {}))
            if inner:
                yield f"{key}:\n" + textwrap.indent(inner, "  ")
        elif key in given or prefix + key in _ALWAYS_SHOWN:
            yield from (f"# {line}\n" for line in textwrap.wrap(field.description or "", 88))
            value = values[key]
            if isinstance(value, str) and "\n" in value:  # on one line, as people write it
                yield f"{key}: " + yaml.safe_dump(value, default_style='"', width=10**6)
            else:
                yield yaml.safe_dump({key: value}, width=10**6)
