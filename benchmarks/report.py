"""Write the manual's table and chart from the record: python -m benchmarks.report"""

import re
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks import record
from benchmarks.record import Figures

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_BEGIN = "<!-- Written by benchmarks/report.py. -->"
_TABLE = re.compile(rf"(?<={re.escape(_BEGIN)}\n\n)(\|.*\n)*")
_OURS = "peft-serve"
_CHARTED = {_OURS: "#1f5fd1", "llama.cpp": "#9aa3b0"}

Results = dict[tuple[str, str, str], list[Figures]]
"""By model, workload and peer: the figures of each round."""


def latest() -> Results:
    """Of each model's last run alone, since figures of two runs cannot be compared."""
    lines = record.read("compare")
    last_runs = {line["model"]: line["run"] for line in lines}
    results: Results = defaultdict(list)
    for line in lines:
        if line["run"] == last_runs[line["model"]] and line["peer"] != "checkout":
            results[line["model"], line["workload"], line["peer"]].append(line)
    groups = list(dict.fromkeys(key[:2] for key in results))
    return dict(sorted(results.items(), key=lambda item: groups.index(item[0][:2])))


def _mean(rounds: list[Figures]) -> float:
    return statistics.fmean(each["tokens_per_s"] for each in rounds)


def table(results: Results) -> str:
    """Tokens per second, with a column for each server."""
    peers = list(dict.fromkeys(peer for *_, peer in results))
    rows = [["Model", "Workload", *peers], ["---"] * (2 + len(peers))]
    for model, workload in dict.fromkeys(key[:2] for key in results):
        rounds = (results.get((model, workload, peer)) for peer in peers)
        speeds = [f"{_mean(each):.1f}" if each else "" for each in rounds]
        short = model.removeprefix("SmolLM2-").removesuffix("-Instruct")
        rows.append([short, f"`{workload}`", *speeds])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_table(page: str) -> str:
    return _TABLE.sub(lambda _: table(latest()), page)


def draw(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure

    model = next(iter(results))[0]
    workloads = [w for m, w, peer in results if m == model and peer == "llama.cpp"]
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for index, (peer, colour) in enumerate(_CHARTED.items()):
        speeds = [_mean(results[model, workload, peer]) for workload in workloads]
        places = [place + 0.4 * index - 0.2 for place in range(len(workloads))]
        axes.bar_label(axes.bar(places, speeds, 0.38, label=peer, color=colour), fmt="%.0f")
    axes.set_xticks(range(len(workloads)), workloads)
    axes.set(ylabel="tokens per second", title=f"{model} on two CPU cores")
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
    draw(latest(), PAGE.with_suffix(".png"))
