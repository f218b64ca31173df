"""Grammars that are too large to compile safely, and a container's memory."""

import json

import pytest

from serve_app.engine.memory import available_bytes
from serve_app.errors import Fault, RequestError
from serve_app.messages import Grammar
from serve_app.text.grammar_limits import MAX_DEPTH, MAX_OPERATORS
from tests.support.hosting import hosting, request


def chain(length, link, last=None, reference="#/$defs/{}"):
    links = {str(i): link({"$ref": reference.format(i + 1)}) for i in range(length)}
    links[str(length)] = last or {"type": "boolean"}
    if "$defs" not in reference:
        for name, schema in links.items():
            schema["$anchor"] = f"a{name}"
    return Grammar("json", json.dumps({"$ref": reference.format(0), "$defs": links}))


def in_object(inner):
    return {"type": "object", "properties": {"next": inner}}


@pytest.fixture(scope="module")
def host(base):
    with hosting(base) as host:
        yield host


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        (chain(1400, in_object), "levels deep"),
        (chain(1400, in_object, last={"$ref": "#"}), "levels deep"),
        (chain(1400, in_object, reference="#a{}"), "levels deep"),
        (chain(3000, dict), "levels deep"),
        (Grammar("json", '{"items":' * 5000 + "{}" + "}" * 5000), "not valid JSON"),
        (Grammar("regex", "a?" * 40_000), "quantifiers"),
        (Grammar("regex", "(a|)" * 20_000), "quantifiers"),
        (Grammar("json", json.dumps({"type": "string", "pattern": "a?" * 40_000})), "quantifiers"),
    ],
    ids=range(8),
)
def test_too_large(host, grammar, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        host.complete([request("hi", grammar=grammar)])
    assert caught.value.fault is Fault.INVALID


@pytest.mark.parametrize(
    "grammar",
    [
        chain(MAX_DEPTH // 3 - 1, in_object),
        chain(MAX_DEPTH - 2, dict),
        chain(MAX_DEPTH // 2 - 1, lambda inner: {"type": "array", "items": inner}),
        chain(50, in_object, last={"$ref": "#"}),
        Grammar("regex", "a?" * MAX_OPERATORS + "b"),
        Grammar("regex", "|".join(f"label{i}[?*+]" for i in range(5000))),
    ],
    ids=range(6),
)
def test_the_largest_that_are_allowed_work(host, grammar):
    assert host.complete([request("hi", count=3, grammar=grammar)])[0].text


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "inactive_file 100"}),
        (
            "0::/pod/box",
            {"pod/memory.max": 900, "pod/memory.current": 400, "pod/memory.stat": "anon 1"}
            | {"pod/box/memory.max": "max", "pod/box/memory.current": 1, "pod/box/memory.stat": ""},
        ),
        (
            "3:cpu:/\n4:memory:/docker/abc",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 500}
            | {"memory/memory.stat": "total_inactive_file 100"},
        ),
    ],
)
def test_free_memory_is_the_containers(tmp_path, membership, files):
    assert available_bytes(tmp_path) > 10**6
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert available_bytes(tmp_path) == 500
