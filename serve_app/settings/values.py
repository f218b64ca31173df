"""The kinds of values that settings have."""

import os
import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from serve_app import constraints as c

_BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss", "oci", "hdfs")


def is_bucket(source: str) -> bool:
    return source.partition("://")[0] in _BUCKET_PROTOCOLS and "://" in source


def has_credentials(source: str) -> bool:
    """Azure's URLs have an @ of their own, but no colon before it."""
    return is_bucket(source) and bool(re.search(r"://[^@/]*:[^@]*@|\?", source))


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_origin(value: str) -> str:
    """The origin, spelled as a browser sends it."""
    origin = value.rstrip("/").lower()
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
        raise ValueError("it should be a scheme and a host, such as https://app.example.com")
    return origin


def _as_weights(value: object) -> object:
    if not isinstance(value, Mapping | str | int | float):
        raise ValueError("it should be an adapter's name, or names with weights")
    return value if isinstance(value, Mapping) else {value: 1}


def _without_credentials(source: str) -> str:
    if has_credentials(source):
        raise ValueError("a bucket's URL may hold no key or query; set those in the environment")
    return source


Source = Annotated[
    str, Field(min_length=1), BeforeValidator(_path_as_text), AfterValidator(_without_credentials)
]
Origin = Annotated[str, AfterValidator(_as_origin)]
Resource = Annotated[float, Field(ge=0, allow_inf_nan=False), c.NUMBER]
Period = Annotated[c.Seconds, Field(gt=0)]
Weights = Annotated[dict[str, Annotated[Resource, Field(le=1e9)]], BeforeValidator(_as_weights)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}
