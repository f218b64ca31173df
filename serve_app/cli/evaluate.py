"""`peft-serve eval`: score a run's base and checkpoints on a held-out file."""

import json
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from rich.table import Table

from serve_app.cli.console import out, plain, progress
from serve_app.endpoint_handler import EndpointHandler
from serve_app.errors import LoadError, RequestError, SettingsError
from serve_app.files.locate import broken_checkpoint, checkpoint_names, choose, fetch
from serve_app.files.sources import open_source
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.findings import Code, enforce
from serve_app.messages import BASE_NAME
from serve_app.offline.data_files import Record, read_records
from serve_app.offline.evaluation import Score, evaluate
from serve_app.offline.examples import EVAL_COLUMNS, read_example
from serve_app.offline.word_errors import has_audio, read_recording, word_error_rates
from serve_app.settings import Settings, parse_settings

_Read = TypeVar("_Read")
_CAPTION = "± is the 95% interval of the difference from the best, paired by example."


def print_scores(
    args: dict[str, Any], data: Path, exact_match: bool, plot: Path | None, as_json: bool
) -> None:
    if plot and not find_spec("matplotlib"):
        raise SettingsError("--plot needs matplotlib: pip install matplotlib.")
    settings = parse_settings(args | {"hooks": None})  # it scores the weights alone
    records = list(read_records(data, EVAL_COLUMNS, settings.ignores_unknown_keys))
    if not records:
        raise SettingsError(f"{data} has no rows.")
    if _read(has_audio, records[0], data):
        if exact_match or plot:
            raise SettingsError("--exact-match and --plot are for text, and these rows have audio.")
        _print_word_error_rates(args, settings, records, data, as_json)
        return
    examples = [_read(partial(read_example, settings=settings), each, data) for each in records]
    if exact_match and all(example.answer is None for example in examples):
        raise SettingsError("--exact-match needs rows with `completion` or `messages`.")
    if settings.max_input_tokens:
        raise SettingsError(
            "`max_input_tokens` would cut what is scored. Shorten the rows instead."
        )
    models, chosen = _models_to_score(settings)
    with EndpointHandler(**args | chosen) as handler:
        track = partial(progress, description="Scoring", total=len(models) * len(examples))
        batch_rows = handler.settings.batching.max_running_rows
        scores = evaluate(handler.host, models, examples, exact_match, batch_rows, track)

    if as_json:
        print(json.dumps({"ok": True, "results": [asdict(each) for each in scores]}, indent=2))
    else:
        out.print(_table(scores))
    if plot:
        _draw(scores, plot)


def _print_word_error_rates(
    args: dict[str, Any], settings: Settings, records: list[Record], data: Path, as_json: bool
) -> None:
    recordings = [_read(partial(read_recording, settings=settings), each, data) for each in records]
    models, chosen = _models_to_score(settings)
    with EndpointHandler(**args | chosen) as handler:
        track = partial(progress, description="Scoring", total=len(models) * len(recordings))
        scores = word_error_rates(handler.host, handler.settings, models, recordings, track)
    if as_json:
        print(json.dumps({"ok": True, "results": [asdict(each) for each in scores]}, indent=2))
        return
    table = Table("model", "word error rate", box=None, caption=_CAPTION)
    for score in scores:
        rate = f"{score.word_error_rate:.1%}{_margin(score.margin, '.1%')}"
        table.add_row(plain(score.name), rate, style="bold" if score.is_best else None)
    out.print(table)


def _models_to_score(settings: Settings) -> tuple[dict[str, str | None], dict[str, Any]]:
    """Each one's name with its adapter, and the settings that serve them all."""
    folders = _adapters_of(settings)
    named = {name: spec for name, spec in settings.adapters.items() if spec not in folders.values()}
    models: dict[str, str | None] = {BASE_NAME: BASE_NAME}
    allow = [*settings.allow, Code.NO_EFFECT]  # its score shows that
    chosen: dict[str, Any] = {"aliases": {}, "allow": allow}
    if folders:
        (first, folder), *others = folders.items()
        models[first] = None
        named = dict(others) | named
        chosen |= {"model": folder, "revision": None, "checkpoint": None}
    models |= {name: name for name in named}
    return models, chosen | {"adapters": named}


def _adapters_of(settings: Settings) -> dict[str, str]:
    """The run's checkpoints, oldest first, and then what it saved at its end. All of one commit."""
    source = open_source(settings.model, settings.revision)
    checkpoints = [settings.checkpoint] if settings.checkpoint else checkpoint_names(source)[::-1]
    is_adapter = CONFIG_FILE["adapter"] in source.files
    if settings.adapters and not (checkpoints or is_adapter):
        return {}  # it is the base of `adapters`
    folders = {}
    findings = []
    for name in checkpoints:
        try:
            pin = choose(source, settings.model, name, "adapter")
            folders[pin.subfolder] = str(fetch(pin, source).folder)
        except LoadError as error:
            if settings.checkpoint:
                raise
            findings.append(broken_checkpoint(name, error, "It might have been the best."))
    has_final = is_adapter and not settings.checkpoint
    if has_final or not folders:
        final = fetch(choose(source, settings.model, None, "adapter"), source)
        if final.checkpoint:
            findings += final.findings
        else:
            folders["final"] = str(final.folder)
    enforce(findings, settings.allow)
    return folders


def _read(read: Callable[[Record], _Read], record: Record, data: Path) -> _Read:
    try:
        return read(record)
    except RequestError as error:
        raise SettingsError(f"{data}, {record.place}: {error.message}") from None


def _table(scores: list[Score]) -> Table:
    table = Table("model", "loss", "perplexity", "over the best", box=None, caption=_CAPTION)
    if scores[0].exact_match is not None:
        table.add_column("exact match")
    for score in scores:
        over = f"{score.loss_over_best:+.4f}{_margin(score.loss_margin, '.4f')}"
        cells = [f"{score.loss:.4f}", f"{score.perplexity:.2f}", "best" if score.is_best else over]
        if score.exact_match is not None:
            cells.append(f"{score.exact_match:.1%}{_margin(score.exact_match_margin, '.1%')}")
        table.add_row(plain(score.name), *cells, style="bold" if score.is_best else None)
    return table


def _margin(margin: float | None, spec: str) -> str:
    return f" ± {margin:{spec}}" if margin else ""


def _draw(scores: list[Score], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.35 * len(scores)), layout="tight")
    axes = figure.subplots()
    for place, score in enumerate(scores):
        color = "#1f5fd1" if score.is_best else "#6b7686"
        axes.errorbar(score.loss, place, xerr=score.loss_margin, fmt="o", color=color)
    axes.set_yticks(range(len(scores)), [score.name for score in scores], parse_math=False)
    axes.set_xlabel("loss, with the 95% interval of its difference from the best")
    axes.invert_yaxis()
    try:
        figure.savefig(path)
    except ValueError as error:
        raise SettingsError(f"--plot: {error}") from None
