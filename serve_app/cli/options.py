"""The options that the subcommands share, and the settings that they stand for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from serve_app.errors import SettingsError, listed, summary

Model = Annotated[
    str | None,
    typer.Argument(
        metavar="PATH_OR_ID",
        help="An adapter, a full model or a Trainer's output. Or a base of --config.",
    ),
]
Adapters = Annotated[
    list[str] | None,
    typer.Option("--adapter", metavar="NAME=PATH", help="Another adapter of the same base."),
]
BaseModel = Annotated[str | None, typer.Option(help="Overrides the base that the adapter names.")]
Dtype = Annotated[str | None, typer.Option(help="auto, float32, float16 or bfloat16.")]
Quantization = Annotated[str | None, typer.Option(help="int4, int8, 4bit or 8bit.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Any other setting, such as generation.temperature=0.7"
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Take the settings from this Serve config. Options win."),
]
Name = Annotated[str | None, typer.Option(help="The Serve application's name.")]
Data = Annotated[Path, typer.Option(help="A JSON Lines, JSON or CSV file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, errors too.")]
Host = Annotated[
    str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
]
Port = Annotated[int | None, typer.Option(min=1, max=65535, show_default="8000")]

_PATHS = (
    "model",
    "base_model",
    "original_base",
    "tokenizer",
    "adapter_dir",
    "handler",
    "hooks",
    "chat_template",
)
_ESCAPE = re.compile(r"\\\\n|\\n")  # a line break, and the way to spell those two characters


def gather(
    model: str | None,
    adapters: list[str] | None,
    settings: list[str] | None,
    base_model: str | None,
    dtype: str | None,
    quantization: str | None,
    configured: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A Serve config's `args`. Of a config with several bases, `model` may name one."""
    configured = configured or {}
    if model and configured.get("models"):
        from serve_app.settings.endpoint import args_of_bases  # so that `--help` is quick

        bases = args_of_bases(configured)
        if model not in bases:
            raise SettingsError(f"The config has several bases. Name one of {listed(bases)}.")
        configured = bases[model]
        model = None
    flags = {"model": model, "base_model": base_model, "dtype": dtype, "quantization": quantization}
    args: dict[str, Any] = {key: value for key, value in flags.items() if value is not None}
    for setting in settings or ():
        _assign(args, setting)
    for adapter in adapters or ():
        name, _, path = adapter.partition("=")
        if not path:
            raise SettingsError(f"--adapter takes NAME=PATH, such as mine={name or './folder'}.")
        if name in args.setdefault("adapters", {}):
            raise SettingsError(f"--adapter: the name {name!r} is given twice.")
        args["adapters"][name] = path
    args = _laid_over(args, configured)
    if isinstance(args.get("models"), dict):
        args["models"] = {name: _with_absolute_paths(each) for name, each in args["models"].items()}
    elif not args.get("model"):
        raise SettingsError("Give the model's folder or hub id, or --config FILE.")
    whole: dict[str, Any] = _with_absolute_paths(args)
    return whole


def _with_absolute_paths(args: Any) -> Any:
    """Replicas may start elsewhere. What is no map is left for the settings to refuse."""
    if not isinstance(args, dict):
        return args
    if isinstance(args.get("usage_log"), str):
        args["usage_log"] = _root(args["usage_log"])
    if isinstance(args.get("adapters"), dict):
        args["adapters"] = {
            name: _absolute(spec) if isinstance(spec, str) else spec
            for name, spec in args["adapters"].items()
        }
    roots = args.get("load_roots")
    if isinstance(roots, str | list):
        args["load_roots"] = [
            _root(each) for each in ([roots] if isinstance(roots, str) else roots)
        ]
    return {
        key: _absolute(value) if key in _PATHS and isinstance(value, str) else value
        for key, value in args.items()
    }


def _laid_over(given: dict[str, Any], configured: Mapping[str, Any]) -> dict[str, Any]:
    args = dict(configured)
    if "model" in given:  # these say where in the config's own model the weights are
        args = {key: args[key] for key in args.keys() - {"revision", "checkpoint", "weights"}}
    for key, value in given.items():
        are_sections = isinstance(value, dict) and isinstance(args.get(key), dict)
        args[key] = args[key] | value if are_sections else value
    return args


def _assign(args: dict[str, Any], setting: str) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise SettingsError(f"--set takes KEY=VALUE, and got {setting!r}.")
    if key.startswith("aliases."):  # an alias's own name may hold dots and dashes
        section, _, name = key.partition(".")
    else:
        section, _, name = key.replace("-", "_").rpartition(".")
    if (section or name) == "adapters":
        raise SettingsError("Give each adapter as --adapter NAME=PATH.")
    target = args.setdefault(section, {}) if section else args
    if not isinstance(target, dict):
        raise SettingsError(f"--set {key}: `{section}` has no keys inside it.")
    if name in target:
        raise SettingsError(f"--set {key}: `{name}` is given twice.")
    target[name] = _value(name, text)


def _value(name: str, text: str) -> object:
    """Text stays text, and the setting's own type reads it. Only lists and maps are parsed."""
    is_list = text.startswith("[") and text.endswith("]")
    if name in ("prompt_template", "system_prompt") or (name == "stop" and not is_list):
        return _ESCAPE.sub(lambda found: "\n" if found[0] == "\\n" else "\\n", text)
    if name in _PATHS:
        return text
    if text == "null":
        return None
    if not is_list and not text.startswith("{"):
        return text
    try:
        return yaml.load(text, yaml.BaseLoader)  # whose scalars are all text
    except yaml.YAMLError as error:
        raise SettingsError(
            f"--set {name}: this is no list or map. {summary(error, 200)}"
        ) from None


def _absolute(spec: str) -> str:
    try:
        path = Path(spec).expanduser()
        return str(path.absolute()) if spec and path.exists() else spec
    except (OSError, RuntimeError):  # a template, and too long for a file's name
        return spec


def _root(spec: str) -> str:
    """An absolute path, or a bucket's URL. It need not exist yet."""
    return spec if "://" in str(spec) else str(Path(str(spec)).expanduser().absolute())
