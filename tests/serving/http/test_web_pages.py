"""A browser lets any page send requests to a server on its own machine."""

import pytest

from tests.serving.http.conftest import ORIGIN
from tests.support.http import payload


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_a_server_without_a_key(http, headers, status):
    assert http.post("/", json=payload("hi", count=1), headers=headers).status_code == status
    models = http.get("/v1/models", headers=headers)
    assert models.status_code == status
    if status == 403:
        assert models.json()["error"]["type"] == "permission_error"


def test_a_server_with_a_key_answers_under_any_name(guarded):
    assert guarded.get("/info", headers={"host": "llm.example"}).status_code == 200
    assert guarded.get("/info", headers={"origin": "https://other.example"}).status_code == 403


def test_an_allowed_page_passes_its_preflight_and_can_read_the_headers(http, guarded):
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = http.options("/guarded/", headers={"origin": ORIGIN, **asks})
    assert preflight.headers["access-control-allow-origin"] == ORIGIN
    assert preflight.status_code == 200
    other = http.options("/guarded/", headers={"origin": "https://other.example", **asks})
    assert other.status_code == 403
    reply = guarded.post("/", json=payload("hi", count=1), headers={"origin": ORIGIN})
    assert "x-finish-reason" in reply.headers["access-control-expose-headers"]
