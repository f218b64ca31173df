"""Import a Python file that the settings name."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from serve_app.errors import LoadError


def import_file(file: str) -> ModuleType:
    """It may import the files beside it. Whatever it raises is passed on."""
    path = Path(file).expanduser().resolve()
    sys.dont_write_bytecode = True  # its folder is often the model's, which is only read
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise LoadError(f"{file} is not a Python file.")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
