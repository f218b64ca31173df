"""Labels, entities and reranking are those of transformers' pipelines and of CrossEncoder."""

import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder

from serve_app import EndpointHandler
from serve_app.errors import LoadError, RequestError
from serve_app.messages import Pair, RowSpec
from tests.support import encoders, tiny
from tests.support.encoders import TEXTS
from tests.support.hosting import request

QUERY = "what is the river"
RERANKER_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'query' %}Q: {{ m.content }}"
    "{% elif m.role == 'document' %} D: {{ m.content }}{% endif %}{% endfor %} answer:"
)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.save_encoder(tmp_path_factory.mktemp("encoders") / "bert")


def serving(folder, **settings):
    return EndpointHandler(folder, num_gpus=0, **settings)


def approximately(answers):
    return [[pytest.approx(each, abs=2e-4) for each in row] for row in answers]


def assert_classifies(handler, model, base):
    pipeline = hf.pipeline("text-classification", model, tokenizer=str(base), top_k=None)
    assert handler({"inputs": TEXTS}) == approximately(pipeline(TEXTS))
    pair = {"text": TEXTS[0], "text_pair": TEXTS[2]}
    assert handler({"inputs": [pair]}) == approximately(pipeline([pair]))
    assert [handler({"inputs": list(pair.values())}, "/predict")] == approximately(pipeline([pair]))


def assert_reranks(handler, model):
    expected = model.predict([(QUERY, text) for text in TEXTS]).tolist()
    scored = handler({"text_1": QUERY, "text_2": TEXTS}, "/score")["data"]
    assert [each["score"] for each in scored] == pytest.approx(expected, abs=2e-4)
    ranked = handler({"query": QUERY, "texts": TEXTS})
    assert [each["index"] for each in ranked] == torch.tensor(expected).neg().argsort().tolist()


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "distilbert", "modernbert", "albert"])
def test_a_classifier_whose_head_has_several_layers(tmp_path, kind):
    auto = hf.AutoModelForMaskedLM if kind not in ("bert", "albert") else hf.AutoModelForPreTraining
    base = encoders.save_encoder(tmp_path / "base", kind, auto)
    model = encoders.save_classifier(tmp_path / "mine", base)
    with serving(tmp_path / "mine") as handler:
        assert_classifies(handler, model, base)
        [info] = handler.host.info().adapters
    assert info.engine == "continuous"
    assert info.tensors_applied == info.tensors_saved


def test_a_head_that_was_not_saved_is_refused(tmp_path):
    base = encoders.save_encoder(tmp_path / "base", "deberta-v2")
    queries = ["query_proj"]
    encoders.save_classifier(tmp_path / "lost", base, tiny.lora(target_modules=queries))
    with pytest.raises(LoadError, match="needs pooler.dense.bias"):
        serving(tmp_path / "lost")
    config = tiny.lora(target_modules=queries, modules_to_save=["pooler"])
    model = encoders.save_classifier(tmp_path / "mine", base, config)
    with serving(tmp_path / "mine") as handler:
        assert_classifies(handler, model, base)


def test_virtual_tokens_on_an_encoder_run_in_peft(tmp_path, bert):
    model = encoders.save_classifier(tmp_path, bert, peft.PromptTuningConfig(num_virtual_tokens=3))
    with serving(tmp_path) as handler:
        assert_classifies(handler, model, bert)
        assert handler.host.info().adapters[0].engine == "padded"


@pytest.mark.parametrize("kind", ["bert", "deberta-v2", "decoder"])
def test_a_full_classifier(tmp_path, base, kind):
    auto = hf.AutoModelForSequenceClassification
    if kind == "decoder":
        tiny.load_classifier(base).save_pretrained(tmp_path)
        tiny.make_tokenizer().save_pretrained(tmp_path)
    else:
        encoders.save_encoder(tmp_path, kind, auto, id2label={0: "no", 1: "yes"})
    with serving(tmp_path) as handler:
        assert_classifies(handler, auto.from_pretrained(tmp_path), tmp_path)
        for route, payload in {"/embed": "inputs", "/generate": "inputs"}.items():
            with pytest.raises(RequestError, match="Use POST /classify or /predict"):
                handler({payload: "one"}, route)
        with pytest.raises(RequestError, match="is not a reranker"):
            handler({"query": "one", "texts": ["one"]})


@pytest.mark.parametrize("is_merged", [False, True])
def test_entities(tmp_path, bert, is_merged):
    config = tiny.lora(target_modules=["query", "dense"])
    model = encoders.save_classifier(tmp_path / "mine", bert, config, task="TOKEN_CLS")
    folder = tmp_path / "mine"
    if is_merged:
        model = model.merge_and_unload()
        model.save_pretrained(folder := tmp_path / "merged")
        encoders.make_tokenizer().save_pretrained(folder)
    pipeline = hf.pipeline("token-classification", model, tokenizer=str(bert))
    with serving(folder) as handler:
        for strategy in ("none", "simple", "first", "average", "max"):
            options = {"aggregation_strategy": strategy, "ignore_labels": []}
            expected = approximately(pipeline(TEXTS, **options))
            assert handler({"inputs": TEXTS, "parameters": options}) == expected
        [expected] = approximately([pipeline(TEXTS[1], aggregation_strategy="simple")])
        assert expected
        assert handler({"inputs": TEXTS[1]}) == expected
        assert handler({"inputs": TEXTS[1]}, "/predict") == expected
        assert handler({"input": TEXTS[1]}, "/classify")["data"][0]["entities"] == expected


@pytest.mark.parametrize("activation", [torch.nn.Sigmoid(), torch.nn.Identity()], ids=str)
def test_a_cross_encoder_and_its_adapter(tmp_path, bert, activation):
    torch.manual_seed(0)
    model = CrossEncoder(str(bert), max_length=20, activation_fn=activation, device="cpu")
    model.save(str(tmp_path / "full"), create_model_card=False)
    with serving(tmp_path / "full") as handler:
        assert_reranks(handler, model)
    model = CrossEncoder(str(tmp_path / "full"), device="cpu")
    encoders.train(model, tmp_path / "mine", tiny.lora(target_modules=["query", "dense"]))
    with serving(tmp_path / "mine") as handler:
        assert_reranks(handler, model)
        reply = handler({"query": QUERY, "documents": TEXTS, "top_n": 2}, "/v2/rerank")
        assert len(handler({"query": QUERY, "texts": TEXTS, "top_k": 1}, "/rerank")) == 1
    best = model.rank(QUERY, TEXTS, top_k=2)
    assert [each["document"]["text"] for each in reply["results"]] == [
        TEXTS[each["corpus_id"]] for each in best
    ]


@pytest.fixture(scope="module")
def asking_base(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("decoders") / "base", vocab_size=322)
    tokenizer = tiny.make_tokenizer(RERANKER_TEMPLATE)
    tokenizer.pad_token = "<pad>"
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_a_decoder_that_answers_yes_or_no(tmp_path, asking_base, engine):
    model = CrossEncoder(str(asking_base), max_length=36, device="cpu")
    encoders.train(model, tmp_path, task="CAUSAL_LM")
    with serving(tmp_path, engine=engine) as handler:
        assert_reranks(handler, model)
    with serving(asking_base, engine=engine) as handler:
        assert_reranks(handler, CrossEncoder(str(asking_base), device="cpu"))


def test_five_tasks_share_one_step_of_a_decoder(tmp_path, asking_base, monkeypatch):
    reranker = encoders.train(CrossEncoder(str(asking_base), device="cpu"), tmp_path / "rerank")
    encoder = hf.AutoModel.from_pretrained(asking_base)
    embedder = tiny.trained(encoder, tiny.lora(use_dora=True), task="FEATURE_EXTRACTION")
    embedder.save_pretrained(tmp_path / "embed")
    guard = tiny.save_classifier(tmp_path / "guard", asking_base, peft.IA3Config())
    reward = tiny.save_classifier(tmp_path / "reward", asking_base, labels=["reward"])
    writer = tiny.Reference(asking_base, tiny.save_adapter(tmp_path / "write", asking_base))
    ids = [1, 40, 41, 42]
    rows = [
        RowSpec(Pair(QUERY, TEXTS[0]), adapter="rerank", task="rerank"),
        RowSpec(ids, adapter="embed", task="embed"),
        RowSpec(ids, adapter="guard", task="classify"),
        RowSpec(ids, adapter="reward", task="classify"),
        request(ids, "write"),
    ]
    folders = {folder.name: folder for folder in tmp_path.iterdir()}
    with serving(asking_base, adapters=folders) as handler:
        runner, steps = handler.host.model.engines.default.runner, []
        run = runner.run
        monkeypatch.setattr(
            runner, "run", lambda chunks, named: steps.append(chunks) or run(chunks, named)
        )
        ranked, embedded, guarded, rewarded, written = handler.host.complete(rows)
    assert len({chunk.adapter for chunk in steps[0]}) == 5
    logit = reranker.predict([(QUERY, TEXTS[0])], activation_fn=torch.nn.Identity())
    assert ranked.pooled.logits == pytest.approx(logit.tolist(), abs=2e-4)
    vector = embedder(input_ids=torch.tensor([ids]))[0][0, -1]
    assert embedded.pooled.values == pytest.approx(vector.tolist(), abs=2e-4)
    assert guarded.pooled.logits == pytest.approx(tiny.class_logits(guard, ids).tolist(), abs=2e-4)
    assert rewarded.pooled.logits == pytest.approx(
        tiny.class_logits(reward, ids).tolist(), abs=2e-4
    )
    assert [update.token.id for update in written.updates] == writer.tokens(ids)


def test_a_request_overrules_how_a_classifier_cuts(tmp_path, bert):
    encoders.save_classifier(tmp_path, bert)
    text = "one " + "the river " * 10 + "a stone"
    with serving(tmp_path, max_input_tokens=8) as handler:

        def scores(inputs, **more):
            return handler({"inputs": inputs, **more}, "/predict")

        assert scores(text) == scores("one the river the river the")
        assert scores(text, truncation_direction="left") == scores("the river the river a stone")
        assert scores(text, truncation=True, max_length=5) == scores("one the river")
        with pytest.raises(RequestError, match="> 8 maximum"):
            scores(text, truncate=False)


def test_an_empty_document_is_still_a_pair(tmp_path, bert):
    model = encoders.save_classifier(tmp_path, bert, labels=["score"])
    expected = model(**encoders.make_tokenizer()([QUERY], [""], return_tensors="pt")).logits
    with serving(tmp_path) as handler:
        [found] = handler({"query": QUERY, "texts": [""], "raw_scores": True}, "/rerank")
    assert found["score"] == pytest.approx(expected.item(), abs=2e-4)


def test_a_reranker_keeps_its_template_beside_one_that_is_set(tmp_path, asking_base):
    model = encoders.train(CrossEncoder(str(asking_base), device="cpu"), tmp_path)
    settings = {"adapters": {"rank": tmp_path}, "chat_template": "{{ messages[0].role }}"}
    with serving(asking_base, **settings) as handler:
        body = {"model": "rank", "queries": QUERY, "documents": TEXTS[0]}
        [found] = handler(body, "/score")["data"]
    assert found["score"] == pytest.approx(model.predict([(QUERY, TEXTS[0])])[0], abs=2e-4)


def test_a_rerankers_instruction_and_its_limits_for_documents(tmp_path):
    kind = hf.AutoModelForSequenceClassification
    encoders.save_encoder(tmp_path / "base", auto=kind, num_labels=1)
    model = CrossEncoder(str(tmp_path / "base"), device="cpu")
    model.save(str(tmp_path / "mine"))

    def expected(query, document, **options):
        return pytest.approx(model.predict([(query, document)], **options)[0], abs=1e-5)

    def score(query, document, **more):
        reply = handler({"query": query, "documents": [document], **more}, "/rerank")
        return reply["results"][0]["relevance_score"]

    long = "the river " * 50
    with EndpointHandler(tmp_path / "mine", dtype="float32") as handler:
        for key in ("instruction", "instruct"):
            assert score("one", "a stone", **{key: "the "}) == expected(
                "one", "a stone", prompt="the "
            )
        assert score("a stone", long, max_tokens_per_doc=2) == expected("a stone", "the river")
        assert score("one", "a stone", max_tokens_per_doc=4096) == expected("one", "a stone")
        cut = {"truncation": "only_second", "max_length": 8}
        assert score("a stone a stone", long, **cut) == expected("a stone a stone", "the")
        with pytest.raises(RequestError, match="only_first cannot cut"):
            score("one", long, truncation="only_first")
