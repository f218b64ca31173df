"""Value ranges and validation messages that settings and requests share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1000
_LARGEST = 2**31 - 1


def _not_a_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number, not true or false")
    return value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


NUMBER = BeforeValidator(_not_a_boolean)

Count = Annotated[int, Field(ge=0, le=_LARGEST), NUMBER]
Positive = Annotated[int, Field(ge=1, le=_LARGEST), NUMBER]
Temperature = Annotated[float, Field(ge=0, le=100, allow_inf_nan=False), NUMBER]
TopK = Annotated[int, Field(ge=-1, le=_LARGEST), NUMBER]
Mass = Annotated[float, Field(gt=0, le=1, allow_inf_nan=False), NUMBER]
Probability = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), NUMBER]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100, allow_inf_nan=False), NUMBER]
Penalty = Annotated[float, Field(ge=-2, le=2, allow_inf_nan=False), NUMBER]
Seed = Annotated[int, Field(ge=-(2**63), le=2**64 - 1), NUMBER]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
MAX_BEAMS = 32
Beams = Annotated[int, Field(ge=1, le=MAX_BEAMS), NUMBER]
Priority = Annotated[int, Field(ge=-(2**31), le=2**31), NUMBER]
LengthPenalty = Annotated[float, Field(ge=-10, le=10, allow_inf_nan=False), NUMBER]
EarlyStopping = bool | Literal["never"]

StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_StopList = Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)]
Stops = Annotated[
    _StopList, BeforeValidator(as_list, json_schema_input_type=StopString | _StopList)
]


def location(problem: Mapping[str, Any]) -> str:
    """Where pydantic found a problem, as a dotted path. Union tags, in <>, are left out."""
    parts = [str(part)[:80] for part in problem["loc"]]
    return ".".join(part for part in parts if not part.startswith("<"))


def cause(problem: Mapping[str, Any]) -> str:
    """What pydantic found, without the value itself, which may be a prompt."""
    if problem["type"] == "model_type":
        return "Input should be an object of keys and values"
    return str(problem["msg"]).removeprefix("Value error, ")
