"""Time what users meet on a GPU, on random models that are loaded from disk.

It needs torch, triton, transformers, peft, bitsandbytes and psutil: no Ray, and no download. Each
part runs in a process of its own, under a time limit, so one that fails or hangs spares the others.
`--small` rehearses it on tiny models, on any machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import record
from benchmarks.fixtures import OUTPUT
from benchmarks.gpu_parts import DEVICE, dense, encoder, image, padded_peft, usual
from serve_app.engine.process import prepare_for_gpus

_ALL_SECONDS = 470
# With the most seconds that each may take.
_PARTS = {
    "dense": (dense, 170),
    "hybrid": (usual("qwen3_5"), 70),
    "mixture": (usual("qwen3_moe"), 70),
    "encoder": (encoder, 50),
    "image": (image, 40),
    "peft": (padded_peft, 50),
    "4-bit": (usual("mistral", "4bit"), 60),
    "int4": (usual("mistral", "int4"), 70),
    "int8": (usual("mistral", "int8"), 70),
    "int4 mixture": (usual("qwen3_moe", "int4"), 70),
}


def _run_part(part: str, folder: Path, small: bool) -> None:
    card = "CPU"
    if DEVICE == "cuda":
        prepare_for_gpus()
        card = torch.cuda.get_device_name()
    timings = _PARTS[part][0](folder, small)
    figures = ({"card": card, "part": part, "timed": name, "ms": ms} for name, ms in timings)
    with torch.no_grad():
        record.append("gpu", figures, folder / "rehearsal.jsonl" if small else record.RECORD)


def _run_all(folder: str) -> list[str]:
    """Returns the parts that failed."""
    failed = []
    end = time.monotonic() + _ALL_SECONDS
    for part, (_, most_seconds) in _PARTS.items():
        command = ["benchmarks.gpu", "--part", part, "--folder", folder, *sys.argv[1:]]
        seconds = max(1, min(most_seconds, end - time.monotonic()))
        try:
            subprocess.run([sys.executable, "-m", *command], check=True, timeout=seconds)
        except subprocess.SubprocessError as error:
            print(f"The part {part!r} failed: {error}", flush=True)
            failed.append(part)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--part", choices=_PARTS, help="run only this, in this process")
    parser.add_argument("--folder", type=Path, help="where a part finds or saves its model")
    arguments = parser.parse_args()
    if not arguments.small and DEVICE != "cuda":
        raise SystemExit("torch sees no GPU.")
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUTPUT) as folder:
        if arguments.part:
            _run_part(arguments.part, arguments.folder or Path(folder), arguments.small)
        elif failed := _run_all(folder):
            raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
