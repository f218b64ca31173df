"""Kill this process if it freezes. Ray asks a replica to exit, and a frozen one cannot.

Run as a script, this file is the watchdog itself, so it imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time

_BEAT_S = 1
_LEAST_PATIENCE_S = 10


def start_watchdog(patience_s: float) -> None:
    command = [
        sys.executable,
        "-I",
        "-S",
        __file__,
        str(os.getpid()),
        str(max(patience_s, _LEAST_PATIENCE_S)),
    ]
    watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def beat() -> None:
        while watchdog.stdin and watchdog.poll() is None:
            watchdog.stdin.write(b".")
            time.sleep(_BEAT_S)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()


def _watch(process: int, patience_s: float) -> None:
    """Missed beats are counted, not timed, so a pause of the whole machine kills nothing."""
    missed = 0
    while missed * _BEAT_S < patience_s:
        if not select.select([0], [], [], _BEAT_S)[0]:
            missed += 1
        elif os.read(0, 4096):
            missed = 0
        else:
            return  # the process has ended
    os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
