"""`peft-serve check`: what a folder is, how it would be served, and whether its adapter acts."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from serve_app.cli.console import out, plain
from serve_app.errors import SettingsError
from serve_app.files.audio import read_file
from serve_app.files.resolve import resolve
from serve_app.messages import Audio
from serve_app.settings import parse_settings

if TYPE_CHECKING:
    from serve_app.offline.inspection import Report

_NEW_TOKENS = 40


def print_report(args: dict[str, Any], prompt: str, audio: Path | None, as_json: bool) -> None:
    settings = parse_settings(args)
    if settings.handler:
        raise SettingsError("`handler` loads its own model, so there is nothing to check.")
    speech = Audio(read_file(audio, settings.limits)) if audio else None
    resolved = resolve(settings)  # before torch's slow import
    from serve_app.offline.inspection import inspect

    report = inspect(settings, resolved, prompt, _NEW_TOKENS, speech)
    if as_json:
        print(json.dumps({"ok": True, **asdict(report)}, indent=2))
    else:
        out.print(_facts(report), "", _answers(report))


def print_fit(args: dict[str, Any], card_gb: float, as_json: bool) -> bool:
    settings = parse_settings(args)
    from serve_app.offline.sizing import plan_for_card

    sizing = plan_for_card(settings, int(card_gb * 2**30))  # a "24 GB" card has 24 GiB
    plan = sizing.plan
    engine = "padded" if sizing.why_padded else "continuous"
    if as_json:
        report = {"ok": True, "fits": plan.fits, "engine": engine, "memory_plan": asdict(plan)}
        report |= {"why_padded": sizing.why_padded, "cards_needed": sizing.cards_needed}
        print(json.dumps(report, indent=2))
    else:
        verdict = "It fits" if plan.fits else "It does not fit"
        reason = f", because {sizing.why_padded}" if sizing.why_padded else ""
        cards = f"{sizing.cards} cards" if sizing.cards > 1 else "a card"
        fit = f"{verdict} {cards} of {card_gb:g} GB, in the {engine} engine{reason}."
        out.print(plain(f"{fit} Memory {plan}."))
        if sizing.cards_needed and not plan.fits:
            count = sizing.cards_needed
            out.print(plain(f"It needs {count} such cards: set `num_gpus: {count}`."))
    return plan.fits


def _facts(report: "Report") -> Table:
    model = report.model
    kind = "an adapter" if report.kind == "adapter" else "a full model"
    where = f", in {report.checkpoint} of a Trainer's output" if report.checkpoint else ""
    precision = ", ".join(filter(None, (model.dtype, model.quantization)))
    memory = f"{decimal(report.weights_bytes)} of weights"
    if report.kv_bytes_per_token:
        memory += f", and {decimal(report.kv_bytes_per_token)} of KV cache for each token in flight"
    rows = [
        ("Holds", kind + where),
        ("Task", model.task + (", and it reads images" if model.reads_images else "")),
        ("Base", f"{model.base_model} ({model.architecture}, {precision}, on {model.device})"),
        ("Engine", f"{model.engine}, because {model.engine_reason}"),
        ("Memory", memory),
        *([("Plan", str(report.memory_plan))] if report.memory_plan else []),
        ("Context", f"{model.max_total_tokens} tokens"),
    ]
    for adapter in report.adapters:
        rank = f" of rank {adapter.rank}" if adapter.rank else ""
        rows += [
            ("", ""),
            ("Adapter", f"{adapter.name}: {adapter.method}{rank}, {decimal(adapter.memory_bytes)}"),
            ("Task", adapter.task),
            ("Version", adapter.version),
            *([("Labels", ", ".join(adapter.labels))] if adapter.labels else []),
            ("Tensors", f"{adapter.tensors_applied} applied of {adapter.tensors_saved} saved"),
            ("Engine", f"{adapter.engine}, because {adapter.engine_reason}"),
            ("Logits", f"differ from the base's by up to {adapter.logit_difference:.3g}"),
        ]
    rows += [("Finding", str(finding)) for finding in report.findings]
    how = "as a user's chat message" if report.sent_as_chat else "as text"
    rows += [("", ""), ("Prompt", report.prompt)]
    if model.task != "transcribe":
        rows.append(("Sent", f"{how}, as the server sends it"))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    for label, value in rows:
        table.add_row(label, plain(value))
    return table


def _answers(report: "Report") -> Table:
    table = Table(expand=True, show_lines=True)
    table.add_column("sent")
    for name in ("base", *(adapter.name for adapter in report.adapters)):
        table.add_column(plain(name), ratio=1, overflow="fold")
    served = [report.base_answer, *(adapter.answer for adapter in report.adapters)]
    others = [report.base_other_answer, *(adapter.other_answer for adapter in report.adapters)]
    forms = ["as a chat", "as text"] if report.sent_as_chat else ["as text", "as a chat"]
    table.add_row("audio" if report.model.task == "transcribe" else forms[0], *map(_cell, served))
    if any(answer is not None for answer in others):
        table.add_row(forms[1], *map(_cell, others))
        switch = str(not report.sent_as_chat).lower()
        table.caption = (
            f"The server gives the first row. For the second, set text_as_chat={switch}."
        )
    return table


def _cell(answer: str | None) -> Text:
    return plain("" if answer is None else answer or "(it ends at once)")
