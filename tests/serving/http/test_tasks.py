"""Real clients, for the models that embed, rank, label and read images."""

import openai
import pytest
import torch
import transformers as hf
from huggingface_hub import InferenceClient

from tests.support import encoders, sight
from tests.support.encoders import TEXTS


@pytest.fixture
def url(server):
    return f"{server.url}/encoder"


def test_embeddings(url, encoder_tasks):
    model = encoder_tasks[1]["embedder"]
    expected = model.encode(TEXTS)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    reply = client.embeddings.create(model="embedder", input=TEXTS)
    for each, vector in zip(
        reply.data, model.encode(TEXTS, normalize_embeddings=True), strict=True
    ):
        assert each.embedding == pytest.approx(vector, abs=1e-4)
    hub = InferenceClient(url)
    assert hub.feature_extraction(TEXTS[0])[0] == pytest.approx(expected[0], abs=1e-4)
    similarities = model.similarity(expected[:1], expected[1:])[0].tolist()
    assert hub.sentence_similarity(TEXTS[0], TEXTS[1:]) == pytest.approx(similarities, abs=1e-4)


def test_reranking(http, encoder_tasks):
    pairs = encoders.make_tokenizer()(
        [TEXTS[0]] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = encoder_tasks[1]["ranker"](**pairs).logits[:, 0].sigmoid()
    body = {"model": "ranker", "query": TEXTS[0], "documents": TEXTS}
    results = http.post("/encoder/rerank", json=body).json()["results"]
    assert [each["index"] for each in results] == expected.argsort(descending=True).tolist()
    best = results[0]["relevance_score"]
    assert best == pytest.approx(expected.max().item(), abs=1e-4)


def test_entities(http, encoder_tasks):
    model = encoder_tasks[1]["tagger"].get_base_model()
    pipeline = hf.pipeline("ner", model, tokenizer=encoders.make_tokenizer(), device="cpu")
    expected = pipeline(TEXTS[1], aggregation_strategy="simple")
    found = http.post("/encoder/", json={"inputs": TEXTS[1], "model": "tagger"}).json()
    assert expected
    assert [(e["word"], e["entity_group"]) for e in found] == [
        (e["word"], e["entity_group"]) for e in expected
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_in_a_chat(server, sighted, stream):
    folder, processor = sighted
    messages = sight.question(sight.picture(1), "what is it")
    ids, _ = sight.answer(sight.load(folder), processor, messages)
    client = openai.OpenAI(base_url=f"{server.url}/sighted/v1", api_key="unused", max_retries=0)
    asked = {"model": "base", "messages": messages, "max_tokens": 6, "temperature": 0}
    reply = client.chat.completions.create(**asked, stream=stream)
    if stream:
        text = "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    else:
        text = reply.choices[0].message.content
    assert text == processor.tokenizer.decode(ids, skip_special_tokens=True)
