"""Load someone's handler.py the way a Hugging Face endpoint does."""

import importlib.util
import logging
import re
import sys
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from serve_app.errors import Fault, LoadError, RequestError, for_the_log, summary
from serve_app.files.locate import Pin

logger = logging.getLogger(__name__)

_PATH = re.compile(r"(?<![\w.])(/[\w.@+-]+){2,}")


class UserHandler:
    def __init__(self, file: str, model: Pin) -> None:
        path = Path(file).expanduser().resolve()
        source = model.open()
        folder = source.fetch(sorted(source.files))
        sys.dont_write_bytecode = True  # its folder is usually the model's, which is only read
        sys.path.insert(0, str(path.parent))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        if spec is None or spec.loader is None:
            raise LoadError(f"{file} is not a Python file.")
        try:
            module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            self._handler = module.EndpointHandler(str(folder))
        except Exception as error:
            raise LoadError(
                f"The EndpointHandler class of {file} could not be started: {summary(error)}"
            ) from error

    def handle(self, payload: dict[str, Any]) -> bytes:
        """The handler's answer as JSON, with tensors and arrays as lists."""
        try:
            answer = self._handler(payload)
            return to_json(answer, inf_nan_mode="null", fallback=lambda value: value.tolist())
        except Exception as error:
            logger.error("The handler raised %s", for_the_log(error))
            cause = _PATH.sub("<path>", summary(error))
            raise RequestError(f"The handler raised {cause}", Fault.GENERATION) from None
