"""Requests generated from the OpenAPI document get no 5xx, and replies that it describes."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
CHAT = [{"role": "user", "content": "hi"}]
EXAMPLES = {
    "/": {"inputs": "hi", "decoder_input_details": True, "top_n_tokens": 2},
    "/generate": {"inputs": CHAT, "details": True},
    "/generate_stream": {"inputs": "hi", "details": True},
    "/v1/completions": {"prompt": "hi", "logprobs": 2, "echo": True},
    "/v1/chat/completions": {"messages": CHAT, "logprobs": True, "stream": True},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": CHAT, "stream": True},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/inference/v1/generate": {"token_ids": [5, 6], "sampling_params": {"logprobs": 1}},
    "/tokenize": {"inputs": "hi"},
    "/detokenize": {"tokens": [5, 6]},
}
LOOKUPS = ["/health", "/info", "/v1/models", "/tokenizer_info", "/metrics", "/server_info"]
OF_AN_ENCODER = {
    "/v1/embeddings": {"input": "one"},
    "/embed": {"inputs": "one"},
    "/predict": {"inputs": "one", "model": "tagger"},
    "/rerank": {"query": "one", "documents": ["yes"], "model": "ranker"},
    "/score": {"queries": "one", "documents": ["yes"], "model": "ranker"},
}
OTHERS = """/v1/models/{name} /classify /v1/rerank /v2/rerank /v1/score /pause /resume
    /v1/aliases/{name} /v1/audio/transcriptions /v1/audio/translations
    /load_lora_adapter /unload_lora_adapter /v1/load_lora_adapter /v1/unload_lora_adapter""".split()


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_the_document_is_valid_and_its_page_is_served(schema, http):
    schema.validate()
    assert set(schema) == {*EXAMPLES, *LOOKUPS, *OF_AN_ENCODER, *OTHERS}
    assert "/guarded/openapi.json" in http.get("/guarded/docs").text


@pytest.mark.parametrize("path", [*EXAMPLES, *LOOKUPS])
def test_a_good_reply_is_as_described(schema, path):
    if path in EXAMPLES:
        case = schema[path]["POST"].Case(body=EXAMPLES[path], media_type="application/json")
    else:
        case = schema[path]["GET"].Case()
    assert case.call_and_validate(checks=CHECKS).status_code == 200


@pytest.mark.parametrize("path", EXAMPLES)
def test_generated_requests(schema, path):
    send_generated_requests(schema[path]["POST"])


@pytest.mark.parametrize("path", ["/", "/classify"])
def test_a_classifiers_requests(server, path):
    url = f"{server.url}/judge"
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.config.update(base_url=url)
    body = {"inputs": "hi"} if path == "/" else {"input": "hi"}
    case = schema[path]["POST"].Case(body=body, media_type="application/json")
    assert "good" in case.call_and_validate(checks=CHECKS).text
    send_generated_requests(schema[path]["POST"])


@pytest.mark.parametrize("path", OF_AN_ENCODER)
def test_an_encoders_requests(server, path):
    url = f"{server.url}/encoder"
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.config.update(base_url=url)
    case = schema[path]["POST"].Case(body=OF_AN_ENCODER[path], media_type="application/json")
    assert case.call_and_validate(checks=CHECKS).status_code == 200
    send_generated_requests(schema[path]["POST"])


def send_generated_requests(operation):
    @settings(
        max_examples=25,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
    def check(case):
        case.call_and_validate(checks=CHECKS)

    check()
