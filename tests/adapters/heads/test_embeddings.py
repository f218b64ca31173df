"""Vectors are those of sentence-transformers."""

import json

import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from serve_app import EndpointHandler
from serve_app.errors import LoadError, RequestError
from serve_app.files.locate import locate
from serve_app.files.versions import content_version
from serve_app.messages import RowSpec
from tests.support import encoders, tiny
from tests.support.encoders import TEXTS


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return encoders.save_encoder(tmp_path_factory.mktemp("encoders") / "bert")


def sentence_model(base, mode="mean", *stages, include_prompt=True, **options):
    transformer = modules.Transformer(str(base), max_seq_length=24)
    pooling = modules.Pooling(transformer.get_embedding_dimension(), mode, include_prompt)
    return SentenceTransformer(modules=[transformer, pooling, *stages], device="cpu", **options)


def serving(folder, **settings):
    return EndpointHandler(folder, num_gpus=0, **settings)


def assert_embeds(handler, expected, texts=TEXTS, **parameters):
    data = handler({"input": texts, "normalize": False, **parameters}, "/v1/embeddings")["data"]
    ours = torch.tensor([each["embedding"] for each in data])
    torch.testing.assert_close(ours, torch.as_tensor(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", encoders.ENCODERS)
def test_encoders(tmp_path, kind):
    base = encoders.save_encoder(tmp_path / "base", kind)
    model = encoders.train(sentence_model(base), tmp_path / "mine")
    with serving(tmp_path / "mine") as handler:
        assert_embeds(handler, model.encode(TEXTS))
        [info] = handler.host.info().adapters
    assert info.engine == ("padded" if kind in encoders.PADDED else "continuous")
    assert info.task == "embed"


def test_the_encoder_of_a_t5(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    torch.manual_seed(0)
    hf.T5EncoderModel(hf.T5Config(vocab_size=40, **sizes)).save_pretrained(tmp_path / "base")
    encoders.make_tokenizer(with_types=False).save_pretrained(tmp_path / "base")
    model = encoders.train(sentence_model(tmp_path / "base"), tmp_path / "mine")
    with serving(tmp_path / "mine") as handler:
        assert_embeds(handler, model.encode(TEXTS))
        assert [each.engine for each in handler.host.info().adapters] == ["continuous"]


@pytest.mark.parametrize("engine", ["continuous", "padded"])
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_every_stage_and_prompt(tmp_path, bert, base, kind, engine):
    if kind == "decoder":
        tokenizer = tiny.make_tokenizer(None)
        tokenizer.pad_token = "<pad>"
        tokenizer.save_pretrained(tiny.save_model(tmp_path / "base"))
        (tmp_path / "base" / "chat_template.jinja").unlink()
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    width = len(modes) * (32 if kind == "encoder" else 64)
    stages = [modules.Dense(width, 12, use_residual=True), modules.LayerNorm(12)]
    prompts = {"query": "query: ", "document": "passage: "}
    model = sentence_model(
        bert if kind == "encoder" else tmp_path / "base",
        modes,
        *stages,
        modules.Normalize(),
        include_prompt=False,
        prompts=prompts,
        default_prompt_name="document",
    )
    encoders.train(model, tmp_path / "mine")
    settings = {"engine": engine, "batching": {"max_step_tokens": 7}}
    with serving(tmp_path / "mine", **settings) as handler:
        for _ in range(2):
            assert_embeds(handler, model.encode(TEXTS))
        assert_embeds(handler, model.encode_query(TEXTS), prompt_name="query")
        for said in ({"input_type": "search_query"}, {"task": "retrieval.query"}):
            assert_embeds(handler, model.encode_query(TEXTS), **said)
        assert_embeds(handler, model.encode_document(TEXTS), input_type="passage")
        assert_embeds(handler, model.encode(TEXTS, prompt="the stone "), prompt="the stone ")
        with pytest.raises(RequestError, match="input_type: this model has no prompt 'clustering'"):
            handler({"inputs": "one", "input_type": "clustering"})
        with pytest.raises(RequestError, match="ignore_labels has no meaning for an embedding"):
            handler({"inputs": "one", "ignore_labels": []})
        short = model.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
        assert_embeds(handler, short, dimensions=5, normalize=None)
        with pytest.raises(RequestError, match="Did you mean 'query'"):
            handler({"inputs": "one", "prompt_name": "querry"})
        with pytest.raises(RequestError, match="vectors have 12"):
            handler({"inputs": "one", "dimensions": 13})
        with pytest.raises(RequestError, match="> 24 maximum"):
            handler({"inputs": TEXTS[1], "truncate": False})


def test_a_decoder_that_embeds_through_its_chat_template(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(tiny.save_model(tmp_path / "base"))
    model = sentence_model(tmp_path / "base", "lasttoken", prompts={"query": "the question"})
    model.max_seq_length = 48
    encoders.train(model, tmp_path / "mine")
    with serving(tmp_path / "mine") as handler:
        assert_embeds(handler, model.encode(TEXTS))
        assert_embeds(handler, model.encode_query(TEXTS[0])[None], TEXTS[0], prompt_name="query")
        chat = [{"role": "user", "content": TEXTS[0]}]
        [vector] = handler({"inputs": chat, "prompt_name": "query"})
        assert vector == pytest.approx(model.encode_query(TEXTS[0]), abs=2e-4)


def test_adapters_of_different_methods_share_a_step(tmp_path, bert, monkeypatch):
    configs = {
        "lora": tiny.lora(),
        "dora": tiny.lora(use_dora=True, bias="all"),
        "ia3": peft.IA3Config(target_modules=["key", "value"], feedforward_modules=[]),
        "lokr": peft.LoKrConfig(r=2, target_modules=["query"]),
        "oft": peft.OFTConfig(r=4, oft_block_size=0, target_modules=["value"]),
        "norms": peft.LNTuningConfig(target_modules=["LayerNorm"]),
        "embeddings": tiny.lora(target_modules=["word_embeddings", "position_embeddings"]),
    }
    models = {}
    for name, config in configs.items():
        encoder = hf.AutoModel.from_pretrained(bert)
        models[name] = tiny.trained(encoder, config, task="FEATURE_EXTRACTION")
        models[name].save_pretrained(tmp_path / name)
    with serving(bert, adapters={name: tmp_path / name for name in models}) as handler:
        encoder, steps = handler.host.model.engines.default.model.encoder, []
        run = encoder.hidden_states
        monkeypatch.setattr(
            encoder, "hidden_states", lambda *given: steps.append(given) or run(*given)
        )
        rows = [RowSpec(text, adapter=name, task="embed") for name in models for text in TEXTS]
        results = handler.host.complete(rows)
        assert len(steps) == 1
        [alone] = handler.host.complete([RowSpec(TEXTS[1], adapter="lora", task="embed")])
    assert alone.pooled.vector == results[1].pooled.vector
    for row, result in zip(rows, results, strict=True):
        inputs = encoders.make_tokenizer()(row.prompt, return_tensors="pt")
        expected = models[row.adapter](**inputs)[0][0].mean(0).tolist()
        assert result.pooled.values == pytest.approx(expected, abs=2e-4), row.adapter


def test_a_bare_adapter_has_its_bases_stages_or_else_the_librarys_default(tmp_path, bert, base):
    sentence_model(bert, "cls", modules.Normalize()).save(str(tmp_path / "base"))
    model = SentenceTransformer(str(tmp_path / "base"), device="cpu")
    encoders.train(model, tmp_path / "whole")
    model[0].auto_model.save_pretrained(tmp_path / "bare")
    with serving(tmp_path / "bare") as handler:
        assert_embeds(handler, model.encode(TEXTS))
        plain = SentenceTransformer(str(tmp_path / "base"), device="cpu")
        assert_embeds(handler, plain.encode(TEXTS), model="base")

    decoder = tiny.trained(
        hf.AutoModel.from_pretrained(base), tiny.lora(), task="FEATURE_EXTRACTION"
    )
    decoder.save_pretrained(tmp_path / "decoder")
    with serving(tmp_path / "decoder") as handler, torch.no_grad():
        ids = torch.tensor([tiny.make_tokenizer().encode(TEXTS[1])])
        assert_embeds(handler, decoder(input_ids=ids)[0][:, -1], TEXTS[1])


def test_a_full_decoder_without_its_head(tmp_path, adapters):
    tiny.make_model(tie_word_embeddings=False).model.save_pretrained(tmp_path)
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(tmp_path)
    with serving(tmp_path) as handler:
        assert_embeds(handler, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS))
        with pytest.raises(RequestError, match="cannot generate text. Use POST /v1/embeddings"):
            handler({"inputs": "one"}, "/generate")
    with pytest.raises(LoadError, match="its base cannot"):
        serving(adapters["one"], base_model=tmp_path)


def test_a_long_text_is_refused_unless_something_asks_to_cut_it(bert):
    long = "the river " * 100
    with serving(bert) as handler:
        for text in (long, long * 1000):
            with pytest.raises(RequestError, match="> 64 maximum"):
                handler({"inputs": text}, "/embed")
        start = handler({"inputs": long + "one", "truncate": True}, "/embed")
        assert start == handler({"inputs": "the river " * 31}, "/embed")
        left = {"truncate": True, "truncation_direction": "Left"}
        end = handler({"inputs": long + "a stone", **left}, "/embed")
        assert end == handler({"inputs": "the river " * 30 + "a stone"}, "/embed")
        assert torch.tensor(end).norm() == pytest.approx(1)


def test_a_stage_is_part_of_the_version_and_is_checked(tmp_path, bert):
    encoders.train(sentence_model(bert, "mean", modules.Dense(32, 8)), tmp_path)
    before = content_version(locate(str(tmp_path)))
    (tmp_path / "1_Pooling" / "config.json").write_text('{"pooling_mode": ["cls", "mean"]}')
    assert content_version(locate(str(tmp_path))) != before
    with pytest.raises(LoadError, match="do not fit the base"):
        serving(tmp_path)
    stages = json.loads((tmp_path / "modules.json").read_text())
    stages[2]["type"] = "sentence_transformers.models.LSTM"
    (tmp_path / "modules.json").write_text(json.dumps(stages))
    with pytest.raises(LoadError, match="not served: LSTM"):
        serving(tmp_path)


def test_openais_route_gives_vectors_of_length_one_and_keeps_a_texts_start(bert):
    model = sentence_model(bert)
    model.max_seq_length = 5
    with serving(bert) as handler:
        expected = model.encode(TEXTS, normalize_embeddings=True)
        assert_embeds(handler, expected, normalize=None, truncate_prompt_tokens=5)


def test_token_ids_are_taken_only_if_they_are_known_to_be_the_models_own(bert, base):
    ids = encoders.make_tokenizer().encode("the river")
    with serving(bert) as handler:
        expected = sentence_model(bert).encode(["the river"])
        assert_embeds(handler, expected, [ids])
        with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
            handler({"input": [ids[1:-1]]}, "/v1/embeddings")
        assert handler({"input": ids[1:-1], "add_special_tokens": False}, "/v1/embeddings")["data"]


def test_more_texts_than_may_generate_are_embedded(bert, base):
    with serving(bert) as handler:
        assert len(handler({"inputs": ["one"] * 200})) == 200
        with pytest.raises(RequestError, match="may ask for 2048"):
            handler({"inputs": ["one"] * 2049})
    with serving(base) as handler, pytest.raises(RequestError, match="generates may have 128"):
        handler({"inputs": ["one"] * 129})


def with_transformer_keys(folder, **keys):
    file = folder / "sentence_bert_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize(
    "keys", [{"query_length": 4, "document_length": 6}, {"tokenizer_args": {"model_max_length": 5}}]
)
def test_saved_lengths_are_applied(tmp_path, bert, keys):
    sentence_model(bert).save(str(tmp_path))
    with_transformer_keys(tmp_path, **keys)
    model = SentenceTransformer(str(tmp_path), device="cpu")
    assert abs(model.encode_query(TEXTS) - sentence_model(bert).encode(TEXTS)).max() > 0.01
    with serving(tmp_path) as handler:
        assert_embeds(handler, model.encode(TEXTS))
        assert_embeds(handler, model.encode_query(TEXTS), input_type="query")
        assert_embeds(handler, model.encode_document(TEXTS), input_type="document")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"config_args": {"num_hidden_layers": 1}}, "num_hidden_layers"),
        ({"model_kwargs": {"add_pooling_layer": False}}, "add_pooling_layer"),
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"of_a_later_release": 3}, "of_a_later_release"),
    ],
)
def test_a_saved_key_that_is_not_applied_is_refused(tmp_path, bert, keys, named):
    sentence_model(bert).save(str(tmp_path))
    with_transformer_keys(tmp_path, **keys)
    with pytest.raises(LoadError, match=f"set {named}, which cannot be applied"):
        serving(tmp_path)


@pytest.mark.hub
def test_minilm_from_the_hub(tmp_path):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    encoders.train(model, tmp_path, tiny.lora(target_modules=["query", "value"]))
    texts = [*TEXTS, "Where is my order? " * 100]
    with serving(tmp_path) as handler:
        assert_embeds(handler, model.encode(texts), texts)
        assert handler.host.info().engine == "continuous"
