"""Describe routes that read their own bodies, from the types that parse and build them."""

from typing import Any

from fastapi import FastAPI, Response
from pydantic import TypeAdapter

from serve_app.protocols.dialect import Dialect

_SCHEMAS = "x-schemas"
_REFERENCE = "#/components/schemas/{model}"


def documented(
    dialect: Dialect,
    reply: object = None,
    body: object = None,
    event: object = None,
    takes_a_form: bool = False,
) -> dict[str, Any]:
    """Arguments for a route's decorator."""
    schemas: dict[str, Any] = {}

    def content(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        if kind is None:
            return {}
        schema = TypeAdapter(kind).json_schema(ref_template=_REFERENCE)
        schemas.update(schema.pop("$defs", {}))
        return {media_type: {"schema": schema}}

    success: dict[str, Any] = {"description": "Success.", "content": content(reply)}
    if event:
        data = content(event)["application/json"]["schema"]
        line = {"type": "string", "contentSchema": data}
        success["content"] |= {
            "text/event-stream": {"schema": {"type": "object", "properties": {"data": line}}}
        }
    error = {"description": "An error.", "content": content(dialect.error_shape)}
    extra: dict[str, Any] = {_SCHEMAS: schemas}
    if body:
        media_type = "multipart/form-data" if takes_a_form else "application/json"
        extra["requestBody"] = {"required": True, "content": content(body, media_type)}
    responses = {200: success, **dict.fromkeys(dialect.statuses(), error)}
    return {"responses": responses, "openapi_extra": extra, "response_class": Response}


def complete_document(app: FastAPI) -> None:
    """Move each route's schemas to where their references point."""
    document = app.openapi()  # FastAPI keeps this, and serves it from then on
    components = document.setdefault("components", {})
    for operations in document["paths"].values():
        for operation in operations.values():
            components.setdefault("schemas", {}).update(operation.pop(_SCHEMAS))
