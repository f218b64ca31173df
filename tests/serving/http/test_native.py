"""The main job, through `serve run` and HTTP."""

from pathlib import Path

import pytest

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from tests.support import tiny
from tests.support.http import at_once, events, payload

PROMPT = tiny.PROMPTS[2]


def test_concurrent_requests_get_plain_pefts_answers(http, references):
    cases = [(prompt, name) for prompt in tiny.PROMPTS for name in references]
    replies = at_once(lambda case: http.post("/", json=payload(*case)).json(), cases)
    assert replies == [[{"generated_text": references[n].text(p)}] for p, n in cases]


def test_requests_are_grouped_and_a_short_one_does_not_wait_for_a_long_one(guarded):
    def send(count):
        body = payload(PROMPT, "one", count, ignore_eos=True)
        if count == 2:
            return guarded.post("/", json=body)
        return guarded.send(
            guarded.build_request("POST", "/generate_stream", json=body), stream=True
        )

    long, *short = at_once(send, [90_000, 2, 2, 2])
    assert [reply.headers["x-batch-size"] for reply in (long, *short)] == ["4"] * 4
    assert [reply.headers["x-generated-tokens"] for reply in short] == ["2"] * 3
    assert guarded.get("/info").json()["load"]["rows_running"] == 1
    long.close()


def test_a_list_gets_one_result_for_each_item_as_the_handler_class_gives(http, base, adapters):
    chat = [{"role": "user", "content": "hi"}]
    body = payload(["one", chat, "the river"], "two", return_full_text=True)
    reply = http.post("/", json=body).json()
    starts = ["one", "<s>[user] hi", "the river"]
    assert all(r["generated_text"].startswith(s) for r, s in zip(reply, starts, strict=True))
    with EndpointHandler(base, adapters=adapters) as handler:
        assert handler(body) == reply
        with pytest.raises(RequestError, match="no adapter"):
            handler(payload("one", "three"))


@pytest.mark.parametrize("adapter", ["one", "dora"])
@pytest.mark.parametrize("route", ["/", "/generate_stream"])
def test_a_stream_joins_to_the_plain_reply(http, adapter, route):
    body = payload(PROMPT, adapter, 60, seed=5, temperature=1.5, details=True, top_n_tokens=2)
    whole = http.post("/generate", json=body).json()
    response = http.post(route, json={**body, "stream": True})
    stream = list(events(response))
    assert response.content.isascii()
    assert not whole["generated_text"].isascii()
    assert "".join(event["token"]["text"] for event in stream) == whole["generated_text"]
    assert [event["generated_text"] for event in stream[-2:]] == [None, whole["generated_text"]]
    assert stream[-1]["details"].items() <= whole["details"].items()
    assert [len(event["top_tokens"]) for event in stream] == [2] * len(whole["details"]["tokens"])


def test_info_and_models(http):
    info = http.get("/info").json()
    engines = {each["name"]: each["engine"] for each in info["adapters"]}
    assert engines == {"one": "continuous", "two": "continuous", "dora": "continuous"}
    assert info["adapters"][0]["tensors_applied"] == 28
    names = [card["id"] for card in http.get("/v1/models").json()["data"]]
    assert names == ["tiny-llama", "one", "two", "dora"]


def test_tokenize(http):
    ids = tiny.make_tokenizer().encode("the river")
    spans = http.post("/tokenize", json={"inputs": "the river"}).json()
    assert [token["id"] for token in spans] == ids
    assert "".join("the river"[token["start"] : token["stop"]] for token in spans) == "the river"
    counted = http.post("/tokenize", json={"prompt": "the river"}).json()
    assert counted == {"count": len(ids), "max_model_len": 512, "tokens": ids}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (payload("hi", "onee"), "no adapter named 'onee'. Did you mean 'one'"),
        (payload("Z" * 600), "601 tokens > 511 maximum"),
        (payload("hi", temperature=-1), "parameters.temperature"),
        (payload("hi", grammar={"type": "regex", "value": "("}), "grammar"),
    ],
)
def test_a_refusal_comes_before_any_stream(http, body, cause, stream):
    reply = http.post("/", json={**body, "stream": stream})
    assert (reply.status_code, reply.json()["error_type"]) == (422, "validation")
    assert cause in reply.json()["error"]


def test_errors_outside_the_payload_have_the_dialects_shape(http):
    replies = [http.get("/nowhere"), http.get("/"), http.post("/", content=b" " * 100_001)]
    assert [(r.status_code, type(r.json()["error"])) for r in replies] == [
        (404, str),
        (405, str),
        (413, str),
    ]
    assert http.get("/v1/nowhere").json()["error"]["type"] == "not_found_error"


def test_the_ingress_never_loads_torch(server, http):
    assert http.post("/", json=payload("hi")).status_code == 200
    for name, loads_torch in (("Ingress", False), ("Model", True)):
        [replica] = server.replicas(f"ServeReplica:main:{name}")
        assert ("libtorch" in Path(f"/proc/{replica.pid}/maps").read_text()) == loads_torch


def test_a_whole_reply_says_why_each_answer_ended(http, references):
    body = {"inputs": ["the river", "one"], "stop": references["base"].text("one")[:2]}
    assert http.post("/", json=body).headers["x-finish-reason"] == "length, stop_sequence"
