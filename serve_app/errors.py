"""The errors that users see. Each message names the cause and, where there is one, the cure."""

import difflib
import re
import traceback
from collections.abc import Collection, Iterable
from enum import Enum


class PeftServeError(Exception):
    """An error whose message is complete without a traceback."""


class SettingsError(PeftServeError):
    """The settings are wrong."""


class LoadError(PeftServeError):
    """A model, adapter or tokenizer cannot be served."""


class PassingError(LoadError):
    """The cause may pass, so asking again later may work."""


class UnsupportedError(Exception):
    """The continuous engine cannot serve a model or an adapter. The message follows 'because'."""


class Fault(Enum):
    """Why a request failed. Each dialect maps this to its own status and error type."""

    INVALID = "invalid"
    UNKNOWN_MODEL = "unknown_model"
    NO_ROUTE = "no_route"
    WRONG_METHOD = "wrong_method"
    TOO_LARGE = "too_large"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    OVERLOADED = "overloaded"
    RATE_LIMITED = "rate_limited"
    GENERATION = "generation"
    UNAVAILABLE = "unavailable"
    DEADLINE = "deadline"


class RequestError(PeftServeError):
    """One request failed. Its message goes to the client, so it holds no server path."""

    def __init__(
        self,
        message: str,
        fault: Fault = Fault.INVALID,
        field: str | None = None,
        code: str | None = None,
    ) -> None:
        """`code` is OpenAI's name for the cause, where its clients look for one."""
        super().__init__(message, fault, field, code)  # all, so that it survives pickling
        self.code = code
        self.message = message
        self.fault = fault
        self.field = field

    def __str__(self) -> str:
        return self.message


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    nearest = difflib.get_close_matches(word[:200], list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def listed(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, and a count of the rest."""
    ordered = sorted(names)
    rest = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(ordered[:limit]) + rest


def unknown_adapter(name: str, choices: Collection[str]) -> RequestError:
    message = f"There is no adapter named {name[:100]!r}.{did_you_mean(name, choices)}"
    if choices:
        message += f" The choices are {listed(choices, 10)}."
    return RequestError(message, Fault.UNKNOWN_MODEL, "model")


def summary(error: BaseException, limit: int = 400) -> str:
    """A library's exception on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:limit]}"


def without_paths(message: str) -> str:
    """Only the last part of each absolute path or bucket's URL, for a message to clients."""
    return re.sub(r"(?<![\w./:])(?!https?:)(?:\w+:/)?/(?:[^\s/]+/)+", "", message)


def for_the_log(error: BaseException) -> str:
    """An exception's type and frames. Its message is left out, since that may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{type(error).__name__}, raised at:\n{frames.rstrip()}"
