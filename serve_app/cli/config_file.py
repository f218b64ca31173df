"""Read one application from a Serve config, so that a command works on what is deployed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from serve_app.errors import SettingsError, listed, summary


@dataclass(frozen=True)
class Configured:
    args: dict[str, Any] = field(default_factory=dict)
    """With the adapters, aliases and keys of its `user_config` laid over them."""
    name: str | None = None
    route_prefix: str | None = None
    host: str | None = None
    port: int | None = None


def read_config(file: Path | None, name: str | None) -> Configured:
    if file is None:
        return Configured()
    try:
        return _read(file, name)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SettingsError(f"{file} is no Serve config ({summary(error, 200)}).") from None


def _read(file: Path, name: str | None) -> Configured:
    config = yaml.safe_load(file.read_bytes())
    if not isinstance(config, dict):
        raise SettingsError(f"{file} is no Serve config: it has no `applications`.")
    if config.get("kind") == "RayService":  # KubeRay holds the config as text
        config = yaml.safe_load(config["spec"]["serveConfigV2"])
    ours = {
        each.get("name", "default"): each
        for each in config["applications"]
        if str(each.get("import_path")).startswith("serve_app")
    }
    if len(ours) == 1 and name not in ours:
        [name] = ours
    if name not in ours:
        raise SettingsError(
            f"Give --name, with an application of {file}: {listed(ours) or 'none'}."
        )
    application = ours[name]
    args = dict(application.get("args") or {})
    targets = {"Model": args, "Ingress": args}
    targets |= {f"Model-{base}": entry for base, entry in (args.get("models") or {}).items()}
    for deployment in application.get("deployments") or ():
        target = targets.get(deployment["name"], {})
        for key, entries in (deployment.get("user_config") or {}).items():
            target[key] = (target.get(key) or {}) | (entries or {})
    if args.get("keys"):
        args["keys"] = {name: key for name, key in args["keys"].items() if key}
        if not args["keys"]:
            raise SettingsError(f"{file} revokes every key, which would leave the server open.")
    http = config.get("http_options") or {}
    return Configured(
        args, name, application.get("route_prefix"), http.get("host"), http.get("port")
    )
