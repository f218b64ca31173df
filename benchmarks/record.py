"""The one record of all benchmarks: JSON Lines, each with what it was measured on."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

RECORD = Path(__file__).with_name("results.jsonl")
_LIBRARIES = ("torch", "transformers", "peft", "ray", "numba", "triton", "bitsandbytes")
_VECTORS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")


def append(benchmark: str, results: Iterable[Figures], file: Path = RECORD) -> None:
    """Each line is written as soon as it is known, so that a run that fails loses nothing."""
    conditions = {
        "run": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": commit_of(Path(__file__).parent),
        "cpu": _cpu(),
        "versions": {
            each.name: version(each.name) for each in distributions() if each.name in _LIBRARIES
        },
    }
    for figures in results:
        rounded = json.loads(
            json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}")
        )
        print(json.dumps(rounded), flush=True)
        with file.open("a") as out:
            print(json.dumps({"benchmark": benchmark, **rounded, **conditions}), file=out)


def read(benchmark: str, file: Path = RECORD) -> list[Figures]:
    lines = map(json.loads, file.read_text().splitlines())
    return [line for line in lines if line["benchmark"] == benchmark]


def commit_of(folder: Path) -> str:
    found = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=folder, capture_output=True)
    return found.stdout.decode().strip() or "unknown"


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    name = facts.get("model name", platform.machine())
    generation = f"family {facts.get('cpu family')}, model {facts.get('model')}"
    vectors = [each for each in _VECTORS if each in facts.get("flags", "").split()]
    return f"{name} ({generation}), {os.cpu_count()} cores, {' '.join(vectors)}"
