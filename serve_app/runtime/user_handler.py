"""Load someone's handler.py the way a Hugging Face endpoint does."""

import logging
import re
from typing import Any

from pydantic_core import to_json

from serve_app.errors import Fault, LoadError, RequestError, for_the_log, summary
from serve_app.files.locate import Pin
from serve_app.files.python_file import import_file

logger = logging.getLogger(__name__)

_PATH = re.compile(r"(?<![\w.])(/[\w.@+-]+){2,}")


class UserHandler:
    def __init__(self, file: str, model: Pin) -> None:
        source = model.open()
        folder = source.fetch(sorted(source.files))
        try:
            self._handler = import_file(file).EndpointHandler(str(folder))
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
