"""Remember what has matched PEFT, so that the next replica of its kind need not check it again."""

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


class Proofs:
    """Each holds only for the same subject, code, libraries and device. A cache may be lost."""

    def __init__(self, subject: str, device: torch.device) -> None:
        """`subject` names the weights, and all that was done to them."""
        facts = (subject, _code(), _libraries(), _hardware(device))
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        self._folder = cache / "peft-serve/proofs" / _digest(facts)

    @property
    def are_from_an_earlier_start(self) -> bool:
        return os.path.isdir(self._folder)

    def read(self, claim: object) -> str | None:
        """What was found, if the claim has been proved. Its `repr` must say all of it."""
        with suppress(OSError, UnicodeError):
            return (self._folder / _digest(claim)).read_text() or None
        return None

    def write(self, claim: object, found: str) -> None:
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _digest(claim)).write_text(found)


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _code() -> list[str]:
    files = sorted(_SOURCE.rglob("*.py"))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def _libraries() -> list[tuple[str, str]]:
    variables = [each for each in os.environ.items() if each[0].startswith(_STEERING_VARIABLES)]
    described = (each.metadata for each in distributions())  # each access reads a file
    return sorted([*((str(each["Name"]), each["Version"]) for each in described), *variables])


def _hardware(device: torch.device) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), _text_of("/proc/driver/nvidia/version")
    return sorted(set(_CPU_FACTS.findall(_text_of("/proc/cpuinfo")))), torch.get_num_threads()


def _text_of(file: str) -> str:
    return Path(file).read_text() if Path(file).exists() else ""
