"""`peft-serve key`: make an API key."""

import secrets

import yaml

from serve_app.serving.keys import digest_of
from serve_app.settings import validated
from serve_app.settings.server import ServerSettings


def print_new_key(name: str) -> None:
    key = f"ps-{secrets.token_urlsafe(32)}"
    entry = {"keys": {name: {"sha256": digest_of(key.encode()), "models": ["*"]}}}
    validated(ServerSettings, entry)
    print(f"The key, which is shown only now: {key}")
    print("Its entry goes under `args`. Once a key is there, others may go in `user_config`.")
    print(yaml.safe_dump(entry, sort_keys=False, default_flow_style=None), end="")
