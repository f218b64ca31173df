"""`peft-serve eval`: score a run's base and checkpoints on a held-out file."""

import json
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.table import Table

from serve_app.cli.console import out, plain, progress, warn
from serve_app.cli.jsonl import Line, read_lines
from serve_app.endpoint_handler import EndpointHandler
from serve_app.errors import LoadError, RequestError, SettingsError
from serve_app.files.locate import checkpoint_names, locate
from serve_app.files.sources import open_source
from serve_app.files.weight_files import CONFIG_FILE
from serve_app.messages import BASE_NAME, Chat, Tools
from serve_app.offline.evaluation import Example, Score, evaluate
from serve_app.protocols.payload import Messages, Payload, Text


class _Row(Payload):
    text: Text | None = None
    prompt: Text | Messages | None = None
    completion: str | Messages | None = None
    messages: Messages | None = None
    tools: list[dict[str, Any]] | None = None


def print_scores(
    args: dict[str, Any], data: Path, exact_match: bool, plot: Path | None, as_json: bool
) -> None:
    if plot and not find_spec("matplotlib"):
        raise SettingsError("--plot needs matplotlib: pip install matplotlib.")
    examples = [_example(line, data) for line in read_lines(data)]
    if not examples:
        raise SettingsError(f"{data} has no rows.")
    if exact_match and all(example.answer is None for example in examples):
        raise SettingsError("--exact-match needs rows with `completion` or `messages`.")

    (first, folder), *others = _adapters_of(args["model"]).items()
    named = dict(others) | args.get("adapters", {})
    models = {BASE_NAME: BASE_NAME, first: None} | {name: name for name in named}
    with EndpointHandler(**args | {"model": folder, "adapters": named}) as handler:
        track = partial(progress, description="Scoring", total=len(models) * len(examples))
        batch_rows = handler.settings.batching.max_running_rows
        scores = evaluate(handler.host, models, examples, exact_match, batch_rows, track)

    if as_json:
        print(json.dumps({"ok": True, "results": [asdict(each) for each in scores]}, indent=2))
    else:
        out.print(_table(scores))
    if plot:
        _draw(scores, plot)


def _adapters_of(run: str) -> dict[str, str]:
    """The run's checkpoints, oldest first, and then what it saved at its end."""
    folders, source = {}, open_source(run, None)
    for name in reversed(checkpoint_names(source)):
        try:
            folders[name] = str(locate(run, checkpoint=name, wanted="adapter").folder)
        except LoadError as error:
            warn(f"{name} is left out. {error}")
    if not folders or CONFIG_FILE["adapter"] in source.files:
        locate(run, wanted="adapter")
        folders["final"] = run
    return folders


def _example(line: Line, data: Path) -> Example:
    try:
        row = _Row.parse(line.parse())
        if isinstance(row.prompt, str) and isinstance(row.completion, str):
            return Example(line.number, row.prompt + row.completion, row.prompt, row.completion)
        if isinstance(row.prompt, list) and isinstance(row.completion, list):
            row.messages = row.prompt + row.completion
        if row.messages:
            *given, last = messages = [message.plain() for message in row.messages]
            if not given or last["role"] != "assistant":
                raise RequestError("A chat should have a question, and end with the assistant.")
            tools = Tools(row.tools) if row.tools else None
            whole = Chat(messages, add_generation_prompt=False, tools=tools)
            answer = None if "tool_calls" in last else "".join(last["content"])
            return Example(line.number, whole, Chat(given, tools=tools), answer)
        if row.text:
            return Example(line.number, row.text)
        raise RequestError("A row needs `text`, `messages`, or `prompt` with `completion`.")
    except RequestError as error:
        raise SettingsError(f"{data}, line {line.number}: {error.message}") from None


def _table(scores: list[Score]) -> Table:
    caption = "± is the 95% interval of the difference from the best, paired by example."
    table = Table("model", "loss", "perplexity", "over the best", box=None, caption=caption)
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
