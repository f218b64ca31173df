"""Everything that can be checked about the settings before any weights load."""

from pathlib import Path

import jinja2

from serve_app.errors import SettingsError
from serve_app.files.locate import base_spec, locate, locate_base
from serve_app.files.revisions import base_of, pinned
from serve_app.files.sources import local_path
from serve_app.settings import Settings


def check_files(settings: Settings) -> None:
    """Inspect the local folders that the settings name. Hub ids are left to the replica."""
    if settings.handler:
        if not Path(settings.handler).expanduser().is_file():
            raise SettingsError(f"`handler`: the file {settings.handler} does not exist.")
        return
    if settings.adapter_dir and not Path(settings.adapter_dir).expanduser().is_dir():
        raise SettingsError(f"`adapter_dir`: the folder {settings.adapter_dir} does not exist.")
    read_chat_template(settings.chat_template)
    for spec in settings.adapters.values():
        if local_path(spec):
            locate(spec, wanted="adapter")
    if local_path(settings.model):
        artifact = locate(settings.model, None, settings.checkpoint, settings.weights)
        if artifact.kind == "adapter" and local_path(base_spec(artifact, settings.base_model)):
            locate_base(artifact, settings.base_model)


def pin_revisions(settings: Settings) -> Settings:
    """The settings with every hub id at one commit, so that all replicas load the same files."""
    model = pinned(settings.model, settings.revision)
    base = settings.base_model
    if not base and not settings.handler and settings.weights != "full":
        base = base_of(model, settings.checkpoint)
    changes = {
        "model": model,
        "revision": None,
        "base_model": base and pinned(base),
        "tokenizer": settings.tokenizer and pinned(settings.tokenizer),
        "adapters": {name: pinned(spec) for name, spec in settings.adapters.items()},
    }
    return settings.model_copy(update=changes)


def read_chat_template(setting: str | None) -> str | None:
    """The template that the `chat_template` setting holds or points to."""
    if setting is None:
        return None
    template = setting
    if "{{" not in setting and "{%" not in setting:
        try:
            template = Path(setting).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise SettingsError(
                f"`chat_template`: {setting} is neither a Jinja template nor a UTF-8 file."
            ) from None
    try:
        list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError as error:
        raise SettingsError(f"`chat_template`, line {error.lineno}: {error.message}") from None
    return template
