"""Draw docs/throughput.svg from the last run of benchmarks.compare."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.fixtures import OUTPUT

SHOWN = {
    "peft-serve": "peft-serve",
    "llama.cpp": "llama.cpp",
    "padded": "padded engine",
    "handler": "handler.py",
}
TITLES = {"solo": "1 client", "single": "16 clients, 1 adapter", "mixed": "16 clients, 8 adapters"}


def main() -> None:
    report = json.loads((OUTPUT / "results.json").read_text())
    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 3, figsize=(9, 2.2), sharex=True, sharey=True, layout="tight")
    timed = [p for p in SHOWN if any(p in report["medians"][workload] for workload in TITLES)]
    panels[0].set_yticks(range(len(timed)), [SHOWN[peer] for peer in timed])
    panels[0].invert_yaxis()
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        peers = [peer for peer in timed if peer in report["medians"][workload]]
        speeds = [report["medians"][workload][peer]["tokens_per_s"] for peer in peers]
        colors = ["#1f5fd1" if peer == "peft-serve" else "#a3adbb" for peer in peers]
        bars = panel.barh([timed.index(peer) for peer in peers], speeds, color=colors)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=f"{workload}: {title}", xlabel="tokens per second")
        panel.title.set_size(10)
        panel.spines[["top", "right"]].set_visible(False)
        panel.margins(x=0.15)
    figure.savefig(
        Path(__file__).parent.parent / "docs" / "throughput.svg", metadata={"Date": None}
    )


if __name__ == "__main__":
    main()
