"""Compile the lone layer in another process, so that start-up never waits, and keep the result."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from serve_app.engine.cpu import lone_layer
from serve_app.engine.forward import UnsupportedError

CompiledLayer = Callable[[list[Tensor]], list[Tensor]]
"""Takes LoneLayer's arguments as a list."""

NICENESS = 19  # requests come first


class Compilation:
    """Raises UnsupportedError wherever it finds that there will be no compiled layer."""

    def __init__(self, shape: lone_layer.Shape) -> None:
        self._package = package_path(shape)
        self._process: subprocess.Popen[bytes] | None = None
        if not self._package.exists():
            self._start(shape)

    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process:
            self._clean_up()

    def load(self) -> CompiledLayer:
        """For when it is no longer running."""
        if self._process:
            lines = self._log.read_text(errors="replace").strip().splitlines() or ["no message"]
            self._clean_up()
            if self._process.returncode:
                cause = next((line for line in lines if "error:" in line), lines[-1])
                raise UnsupportedError(f"compiling failed: {cause[-200:]}")
        try:
            # aoti_load_package would first run the compiler, to compare instruction sets.
            loader = torch._C._aoti.AOTIModelPackageLoader(str(self._package), "model", True, 1, -1)
        except RuntimeError:
            self._package.unlink(missing_ok=True)
            raise UnsupportedError(
                f"{self._package} cannot be loaded; the next start compiles it again"
            ) from None
        layer: CompiledLayer = loader.run
        return layer

    def _start(self, shape: lone_layer.Shape) -> None:
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:
            raise UnsupportedError(f"{compiler} is not installed")
        self._package.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.mkdtemp(prefix="peft-serve-")
        self._log = Path(scratch, "log")
        own = {"TORCHINDUCTOR_CACHE_DIR": scratch, "PYTHONPATH": os.pathsep.join(sys.path)}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", lone_layer.__file__, json.dumps(shape), self._package],
                env=os.environ | own | {"TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._clean_up = weakref.finalize(self, _clean_up, self._process, scratch)
        os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)


def package_path(shape: lone_layer.Shape) -> Path:
    """The code is for one kind of CPU, and nodes of several kinds may share a home folder."""
    cpu = sorted(torch.cpu.get_capabilities().items())
    origin = (shape, cpu, torch.__version__, Path(lone_layer.__file__).read_bytes())
    name = hashlib.sha256(repr(origin).encode()).hexdigest()[:32]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "peft-serve", f"{name}.pt2")


def _clean_up(process: subprocess.Popen[bytes], scratch: str) -> None:
    if process.poll() is None:
        for each in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
        process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
