"""Check the files that the settings name besides weights."""

from pathlib import Path

import jinja2

from serve_app.errors import SettingsError
from serve_app.settings import Settings
from serve_app.settings.values import is_bucket


def check_files(settings: Settings) -> None:
    for key, file in {"handler": settings.handler, "hooks": settings.hooks}.items():
        if file and not Path(file).expanduser().is_file():
            raise SettingsError(f"`{key}`: the file {file} does not exist.")
    folder = settings.adapter_dir
    if folder and not is_bucket(folder) and not Path(folder).expanduser().is_dir():
        raise SettingsError(f"`adapter_dir`: the folder {folder} does not exist.")
    read_chat_template(settings.chat_template)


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
