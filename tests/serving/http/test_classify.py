"""An endpoint whose `model` is a classifier, with an adapter that generates beside it."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.support import tiny
from tests.support.http import at_once, payload
from tests.support.metrics import scrape

LABELS = ["bad", "fine", "good"]


def probabilities(judge, text):
    return tiny.class_logits(judge[1], text).softmax(0).tolist()


def test_vllms_shape(http, judge):
    reply = http.post("/judge/classify", json={"model": "moderator", "input": tiny.PROMPTS})
    body = reply.json()
    assert (body["object"], body["model"], reply.headers["x-adapter"]) == ("list", "judge", "judge")
    for index, (row, text) in enumerate(zip(body["data"], tiny.PROMPTS, strict=True)):
        expected = probabilities(judge, text)
        assert row.pop("probs") == pytest.approx(expected, abs=1e-4)
        label = LABELS[expected.index(max(expected))]
        assert row == {"index": index, "label": label, "num_classes": 3, "labels": LABELS}
    tokens = sum(len(tiny.make_tokenizer().encode(text)) for text in tiny.PROMPTS)
    assert body["usage"] == {
        "prompt_tokens": tokens,
        "completion_tokens": 0,
        "total_tokens": tokens,
    }
    assert scrape(http, "/judge/metrics")("tokens_total", adapter="judge", kind="generated") == []


def test_inference_client(server, judge):
    client = InferenceClient(f"{server.url}/judge/")
    expected = sorted(zip(probabilities(judge, "one"), LABELS, strict=True), reverse=True)
    found = [(each.score, each.label) for each in client.text_classification("one")]
    assert found == [(pytest.approx(score, abs=1e-4), label) for score, label in expected]
    [top] = client.text_classification("one", top_k=1, function_to_apply="none")
    assert top.score == pytest.approx(tiny.class_logits(judge[1], "one").max().item(), abs=1e-4)
    with pytest.raises(ValidationError, match="is a classifier, and cannot generate"):
        client.text_generation("one", max_new_tokens=5)


def test_classifying_and_generating_at_once(http, judge, references):
    calls = [("/judge/", payload("one", "one")), ("/judge/classify", {"input": "one"})] * 4
    replies = at_once(lambda call: http.post(call[0], json=call[1]).json(), calls)
    assert replies[::2] == [[{"generated_text": references["one"].text("one")}]] * 4
    for reply in replies[1::2]:
        assert reply["data"][0]["probs"] == pytest.approx(probabilities(judge, "one"), abs=1e-4)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/judge/generate", {"inputs": "hi"}, 422, "Use POST /classify"),
        ("/judge/v1/completions", {"prompt": "hi", "stream": True}, 400, "Use POST /classify"),
        ("/classify", {"input": "hi", "model": "one"}, 400, "is not a classifier"),
        ("/judge/classify", {"input": "hi", "model": "nope"}, 404, "no adapter named"),
        ("/judge/classify", {}, 400, "input or messages"),
        (
            "/judge/classify",
            {"inputs": "hi"},
            400,
            "inputs is not a parameter. Did you mean input?",
        ),
        ("/judge/classify", {"input": ["hi", "Z" * 600]}, 400, "601 tokens"),
        ("/judge/classify", {"input": "hi", "merged_adapters": ["x"]}, 400, "Use adapter_id"),
        ("/judge/classify", {"input": "hi", "lora_name": "x"}, 400, "Use adapter_id"),
    ],
)
def test_errors(http, path, body, status, message):
    reply = http.post(path, json=body)
    assert (reply.status_code, message in reply.text) == (status, True), reply.text
