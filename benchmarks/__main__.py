"""Run one benchmark, and append its figures to the record: python -m benchmarks NAME [--help]"""

import argparse
import importlib
from functools import wraps
from typing import Any

import typer

from benchmarks import record

# Each is a function that yields figures. Only its own module is imported.
_MODULES = {
    "compare": "compare",
    "families": "families",
    "steps": "steps",
    "devices": "devices",
    "embeddings": "encoders",
    "images": "images",
    "summaries": "seq2seq",
    "speech": "seq2seq",
    "moving": "moving",
    "replacements": "moving",
    "grpo": "moving",
    "speculation": "speculation",
    "evaluate": "offline",
    "batch": "offline",
    "prefix": "prefix",
    "first_step": "loading",
    "load_memory": "loading",
    "scheduling": "scheduler",
    "launches": "launches",
    "overlap": "overlap",
    "ranks": "ranks",
    "overload": "stress",
    "fairness": "fairness",
    "start_up": "starting",
    "soak": "stress",
    "many_adapters": "stress",
    "affinity": "stress",
    "growth": "stress",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, add_help=False)
    parser.add_argument("name", choices=_MODULES)
    chosen, options = parser.parse_known_args()
    module = importlib.import_module(f"benchmarks.{_MODULES[chosen.name]}")
    benchmark = getattr(module, chosen.name)
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

    @command.command()
    @wraps(benchmark)
    def run(**arguments: Any) -> None:
        record.append(chosen.name, benchmark(**arguments))

    command(options)


if __name__ == "__main__":
    main()
