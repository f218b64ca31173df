"""Remember that a probe has passed, so that the next replica of the same kind need not run it."""

import hashlib
import os
import re
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

import torch

_SOURCE = Path(__file__).parent.parent
_CPU_FACTS = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*", re.MULTILINE)
_STEERING_VARIABLES = ("NUMBA_", "TRITON_", "TORCH_", "PYTORCH_", "ATEN_", "MKL_", "ONEDNN_")


class Proof:
    """It holds only for the same subject, code, libraries and device. A cache may be lost."""

    def __init__(self, subject: object, device: torch.device) -> None:
        facts = (subject, _code(), _libraries(), _hardware(device))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._file = cache / "peft-serve/proofs" / hashlib.sha256(ascii(facts).encode()).hexdigest()

    def read(self) -> str | None:
        """What the probe found, if it has passed."""
        with suppress(OSError, UnicodeError):
            return self._file.read_text() or None
        return None

    def write(self, found: str) -> None:
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(found)


def _code() -> list[str]:
    files = sorted(_SOURCE.rglob("*.py"))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _libraries() -> list[tuple[str, str]]:
    variables = [each for each in os.environ.items() if each[0].startswith(_STEERING_VARIABLES)]
    return sorted([*((str(each.name), each.version) for each in distributions()), *variables])


def _hardware(device: torch.device) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), _text_of("/proc/driver/nvidia/version")
    return sorted(set(_CPU_FACTS.findall(_text_of("/proc/cpuinfo")))), torch.get_num_threads()


def _text_of(file: str) -> str:
    return Path(file).read_text() if Path(file).exists() else ""
