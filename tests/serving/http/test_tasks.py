"""Real clients, for the models that embed, rank, label, read images and hear."""

import openai
import pytest
import torch
import transformers as hf
from huggingface_hub import InferenceClient

from tests.support import encoders, sight, speech
from tests.support.encoders import TEXTS
from tests.support.http import at_once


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


def test_questions_and_zero_shot_labels(url, encoder_tasks):
    answer = InferenceClient(f"{url}/?model=reader").question_answering("what is green", TEXTS[1])
    assert answer.answer == TEXTS[1][answer.start : answer.end] != ""
    model = encoder_tasks[1]["entailer"].get_base_model()
    pipeline = hf.pipeline("zero-shot-classification", model, tokenizer=encoders.make_tokenizer())
    expected = pipeline(TEXTS[1], ["river", "stone"])
    client = InferenceClient(f"{url}/?model=entailer")
    found = client.zero_shot_classification(TEXTS[1], ["river", "stone"])
    assert [each.score for each in found] == pytest.approx(expected["scores"], abs=1e-4)


def test_two_whisper_adapters_at_once(server, hearing):
    root, models = hearing
    samples = speech.sound(1.5)
    file = ("sound.flac", speech.encoded(samples, "flac"))
    expected = {name: speech.heard(models[name], root / "whisper", samples) for name in models}
    assert expected["one"] != expected["two"]
    client = openai.OpenAI(base_url=f"{server.url}/hearing/v1", api_key="unused", max_retries=0)
    create = client.audio.transcriptions.create
    texts = at_once(lambda name: create(model=name, file=file).text, [*models] * 3)
    assert texts == [*expected.values()] * 3

    *deltas, done = create(model="two", file=file, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == expected["two"]
    assert create(model="two", file=file, response_format="vtt").startswith("WEBVTT")
    verbose = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    assert create(model="two", file=file, **verbose).words[-1].end <= 1.5
    english = speech.heard(models["two"], root / "whisper", samples, task="translate")
    assert client.audio.translations.create(model="two", file=file).text == english
    with pytest.raises(openai.BadRequestError, match="damaged"):
        create(model="two", file=("notes.wav", b"no sound"))

    hub = InferenceClient(f"{server.url}/hearing")
    assert hub.automatic_speech_recognition(file[1]).text == expected["one"]
    timed = hub.automatic_speech_recognition(file[1], extra_body={"return_timestamps": True})
    assert timed.chunks
