"""Answers to questions, zero-shot labels and the entities of long texts, in both engines."""

import pytest
import torch
import transformers as hf

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from tests.support import encoders, tiny
from tests.support.encoders import TEXTS

QUESTION = "what is green"
LONG = " ".join([TEXTS[1], "one river yes no", TEXTS[2], "the passage is a document"] * 3)
ENTAILMENT = ("contradiction", "neutral", "entailment")
NAMES = ("input_ids", "token_type_ids", "attention_mask")
LABELS = ["river", "garden", "yellow light"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("documents")
    base = encoders.save_encoder(root / "bert")
    queries = tiny.lora(target_modules=["query"])
    return root, {
        "reader": encoders.save_classifier(root / "reader", base, queries, "QUESTION_ANS", "ab"),
        "tagger": encoders.save_classifier(root / "tagger", base, queries, "TOKEN_CLS"),
        "judge": encoders.save_classifier(root / "judge", base, labels=ENTAILMENT),
    }


@pytest.fixture(scope="module", params=["continuous", "padded"])
def ask(request, trained):
    root, models = trained
    adapters = {name: root / name for name in models}
    settings = {"adapters": adapters, "engine": request.param, "num_gpus": 0}
    with EndpointHandler(root / "bert", **settings) as handler:
        yield lambda name, inputs, **parameters: handler(
            {"model": name, "inputs": inputs, "parameters": parameters}
        )


@torch.no_grad()
def scored_spans(model, context, **windows):
    """Each span's probability, summed over the windows and places that have its text."""
    encoded = encoders.make_tokenizer()([QUESTION], [context], **windows)
    scores = {}
    for index, window in enumerate(encoded.encodings):
        output = model(**{key: torch.tensor([encoded[key][index]]) for key in NAMES})
        places = [n for n, part in enumerate(window.sequence_ids) if part == 1]
        starts = output.start_logits[0, [0, *places]].softmax(0)[1:]
        ends = output.end_logits[0, [0, *places]].softmax(0)[1:]
        found = [
            (float(starts[a] * ends[b]), window.offsets[places[a]][0], window.offsets[places[b]][1])
            for a in range(len(places))
            for b in range(a, min(a + 15, len(places)))
        ]
        score, start, end = max(found)
        scores[context[start:end]] = scores.get(context[start:end], 0) + score
    return scores


@pytest.mark.parametrize("context", [TEXTS[1], LONG], ids=["short", "long"])
def test_the_answer_is_the_likeliest_span_of_any_window(ask, trained, context):
    windows = {"max_length": 48, "stride": 10, "truncation": "only_second"}
    expected = scored_spans(
        trained[1]["reader"], context, return_overflowing_tokens=True, **windows
    )
    inputs = {"question": QUESTION, "context": context}
    reply = ask("reader", inputs, max_seq_len=48, doc_stride=10, align_to_words=False)
    assert (
        reply["answer"] == max(expected, key=expected.get) == context[reply["start"] : reply["end"]]
    )
    assert reply["score"] == pytest.approx(max(expected.values()), abs=1e-4)
    best = ask("reader", inputs, top_k=3)
    assert [each["score"] for each in best] == sorted((e["score"] for e in best), reverse=True)
    assert len({each["answer"] for each in best}) == 3


def test_a_question_needs_its_context(ask):
    with pytest.raises(RequestError, match="`question` and `context`"):
        ask("reader", QUESTION)
    with pytest.raises(RequestError, match="both need text"):
        ask("reader", {"question": QUESTION, "context": " "})


def test_the_entities_of_a_long_text(ask, trained):
    tokenizer = encoders.make_tokenizer()
    tokenizer.model_max_length = 64
    model = trained[1]["tagger"].get_base_model()
    pipeline = hf.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="simple")
    for stride, parameters in ((16, {}), (5, {"stride": 5})):
        expected = pipeline(LONG, stride=stride)
        assert expected[-1]["end"] > 0.8 * len(LONG)
        found = ask("tagger", LONG, **parameters)
        assert found == [pytest.approx(each, abs=2e-4) for each in expected]


def assert_zero_shot(found, pipeline, **parameters):
    expected = pipeline(TEXTS[1], LABELS, **parameters)
    assert [each["label"] for each in found] == expected["labels"]
    assert [each["score"] for each in found] == pytest.approx(expected["scores"], abs=2e-4)


@pytest.mark.parametrize(
    "parameters", [{}, {"multi_label": True}, {"hypothesis_template": "the stone is {}"}], ids=str
)
def test_zero_shot_labels(ask, trained, parameters):
    model = trained[1]["judge"].get_base_model()
    pipeline = hf.pipeline("zero-shot-classification", model, tokenizer=encoders.make_tokenizer())
    found = ask("judge", TEXTS[1], candidate_labels=LABELS, **parameters)
    assert_zero_shot(found, pipeline, **parameters)


def test_zero_shot_labels_from_bart(tmp_path):
    base = tiny.save_model(tmp_path / "base", "bart", pad_token_id=1, eos_token_id=2)
    encoders.make_tokenizer(with_types=False).save_pretrained(base)
    config = tiny.lora(target_modules=["q_proj"], modules_to_save=["classification_head"])
    model = encoders.save_classifier(tmp_path / "mine", base, config, labels=ENTAILMENT)
    pipeline = hf.pipeline("zero-shot-classification", model.get_base_model(), tokenizer=str(base))
    with EndpointHandler(tmp_path / "mine", num_gpus=0) as handler:
        found = handler({"inputs": TEXTS[1], "parameters": {"candidate_labels": LABELS}})
    assert_zero_shot(found, pipeline)
