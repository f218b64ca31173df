"""The process that compiler.py starts. It writes one library, unless its parent ends first.

It is run by its path, since importing this package would load transformers and PEFT.
"""

import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path


def _publish(code: bytes, library: Path) -> None:
    """Other replicas may be looking for it, and must never find a part."""
    with tempfile.NamedTemporaryFile(dir=library.parent, delete=False) as file:
        file.write(code)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, library)


def _end_with_the_parent(scratch: str) -> None:
    """Its end of the pipe closes however it dies. It made this process the leader of a group."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _main(shape_json: str, library: str, scratch: str) -> None:
    threading.Thread(target=_end_with_the_parent, args=[scratch], daemon=True).start()
    sys.path.append(str(Path(__file__).parent))
    try:
        lone_layer = importlib.import_module("lone_layer")
        _publish(lone_layer.compile_layer(lone_layer.Shape(*json.loads(shape_json))), Path(library))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
