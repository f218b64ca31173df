"""Run real servers whose Ray talks to this machine only, and leave no process behind."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import yaml

from serve_app.serving.driver.controller import CONTROLLER_OPTIONS
from tests import support

BIN = Path(sys.executable).parent
_FAILED = re.compile("DEPLOY_FAILED|Failed to update the deployments|Deploying app .* failed")


def loopback_environment(home):
    """Ray asks cloud metadata addresses who its provider is, unless this file is in its home."""
    assert not support.RAY_IS_BARRED, "give this test the mark `ray`"
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    own = {"HOME": str(home), "RAY_TMPDIR": str(home), "HF_MODULES_CACHE": f"{home}/code"}
    return support.LOOPBACK | own | {"XDG_CACHE_HOME": cache, "XDG_STATE_HOME": f"{home}/state"}


def short_temporary_folder():
    """Ray's socket paths must stay under 104 bytes."""
    return tempfile.TemporaryDirectory(prefix="ps", dir="/tmp", ignore_cleanup_errors=True)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=180):
    """The first true value of `condition`. The limit is for hangs, not for timing."""
    end, pause = time.monotonic() + seconds, 0.05
    while not (value := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)  # asking takes CPU time from what is waited for
    return value


class Server:
    def __init__(self, process, port, home):
        self.process, self.port, self.home = process, port, Path(home)
        self.url = f"http://127.0.0.1:{port}"
        self._seen = set()

    @property
    def log(self):
        return (self.home / "output.log").read_text(errors="replace")

    def processes(self):
        """Every live process that the command has been seen to start."""
        with suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [process for process in self._seen if _title(process)]

    def replicas(self, title):
        return [process for process in self.processes() if title in _title(process)]

    def wait_until_healthy(self, prefix=""):
        def healthy():
            if self.process.poll() is not None or _FAILED.search(self.log):
                raise RuntimeError(f"the server failed:\n{self.log[-5000:]}")
            with suppress(httpx2.TransportError):
                return client.get(f"{self.url}{prefix}/health").status_code == 200

        try:
            with httpx2.Client(timeout=30) as client:
                wait_for(healthy, f"{prefix}/health", 600)
        except TimeoutError as error:
            error.add_note(self.log[-5000:])
            raise

    def kill(self):
        processes = self.processes()
        self.process.kill()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: not self.processes(), "the server's processes to end")


def _title(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""


@contextmanager
def running(command, port, env=None, cwd=None):
    with short_temporary_folder() as home, open(Path(home, "output.log"), "w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | loopback_environment(home) | (env or {}),
            cwd=cwd,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        server = Server(process, port, home)
        try:
            yield server
        finally:
            server.kill()


def application(name, args, prefix=None):
    return {
        "name": name,
        "route_prefix": prefix or f"/{name}",
        "import_path": "serve_app:build",
        "args": args,
    }


@contextmanager
def serve_run(config, *flags, env=None, cwd=None):
    """`serve run` on a config, moved to a free port."""
    port = free_port()
    quiet = {"enable_access_log": False}
    config = {"logging_config": quiet, "controller_options": CONTROLLER_OPTIONS, **config}
    config["http_options"] = {**config.get("http_options", {}), "host": "127.0.0.1", "port": port}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config, file, sort_keys=False)
        file.flush()
        command = [BIN / "serve", "run", file.name, "--address", "local", *flags]
        with running(command, port, env, cwd) as server:
            yield server
