"""Compile the lone layer in another process, so that start-up never waits, and keep the result."""

import hashlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from serve_app.engine.cpu import compile_program, lone_layer
from serve_app.engine.forward import UnsupportedError
from serve_app.errors import summary

CompiledLayer = Callable[[list[Tensor]], list[Tensor]]
"""Takes LoneLayer's arguments as a list. It trusts their sizes, strides and dtypes."""

NICENESS = 19  # requests come first


class Compilation:
    """Raises UnsupportedError wherever it finds that there will be no compiled layer."""

    def __init__(self, shape: lone_layer.Shape) -> None:
        self._library = library_path(shape)
        self._process: subprocess.Popen[bytes] | None = None
        if not self._library.exists():
            self._start(shape)

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process:
            self._clean_up()

    def load(self) -> CompiledLayer:
        """For when it is no longer running."""
        if self._process and self._process.returncode:
            self._log.seek(0)
            lines = self._log.read().strip().splitlines() or ["no message"]
            cause = next((line for line in lines if "error:" in line), lines[-1])
            raise UnsupportedError(f"compiling failed: {cause[-200:]}")
        try:
            # aoti_load_package would run the compiler first, and unpack into a folder of its own.
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(self._library), 1)
        except RuntimeError as error:
            raise UnsupportedError(
                f"{self._library} cannot be loaded ({summary(error, 200)}). "
                "Delete it to have it compiled again"
            ) from None
        layer: CompiledLayer = runner.run
        return layer

    def _start(self, shape: lone_layer.Shape) -> None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:
            raise UnsupportedError(f"{compiler} is not installed")
        try:
            self._library.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._library.parent).close()
        except OSError:
            raise UnsupportedError(f"{self._library.parent} cannot be written to") from None
        scratch = tempfile.mkdtemp(prefix="peft-serve-")
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        own = {"TORCHINDUCTOR_CACHE_DIR": scratch, "TMPDIR": scratch}
        program = [sys.executable, "-P", compile_program.__file__]
        self._process = subprocess.Popen(
            [*program, json.dumps(shape), self._library, scratch],
            env=os.environ | own | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        )
        self._clean_up = weakref.finalize(self, _clean_up, self._process, scratch)
        os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)


def library_path(shape: lone_layer.Shape) -> Path:
    """The code is for one kind of machine, and nodes of several kinds may share a home folder."""
    machine = sorted(torch.cpu.get_capabilities().items()), platform.libc_ver()
    origin = (shape, machine, torch.__version__, Path(lone_layer.__file__).read_bytes())
    name = hashlib.sha256(repr(origin).encode()).hexdigest()[:32]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "peft-serve", f"{name}.so")


def _clean_up(process: subprocess.Popen[bytes], scratch: str) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
