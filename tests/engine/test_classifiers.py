"""SEQ_CLS adapters give the logits of PEFT on transformers' own classifier classes."""

import json

import peft
import pytest
import torch
import transformers as hf
from tokenizers.processors import TemplateProcessing

from serve_app import EndpointHandler
from serve_app.adapters.heads.kinds import Classifier
from serve_app.errors import LoadError, RequestError
from serve_app.messages import RowSpec
from serve_app.protocols.classify import ClassifyExchange
from tests.support import tiny
from tests.support.folders import config, edit_json, tensors
from tests.support.hosting import Watcher, hosting, request

METHODS = {
    "lora": tiny.lora(),
    "dora": tiny.lora(use_dora=True),
    "saved embedding": tiny.lora(modules_to_save=["embed_tokens"]),
    "ia3": peft.IA3Config(),
    "lokr": peft.LoKrConfig(r=4, target_modules=["q_proj", "v_proj"]),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=5),
    "prefix": peft.PrefixTuningConfig(num_virtual_tokens=5),
}
ENDS_IN_PADDING = [1, 40, 0, 41, 0, 0]
FILLS_THE_CONTEXT = [1, *range(10, 310), *range(10, 221)]


def logits(host, *prompts, adapter=None):
    results = host.complete([RowSpec(each, adapter=adapter, task="classify") for each in prompts])
    return torch.tensor([result.classification.logits for result in results])


def assert_same(host, model, prompts, adapter=None):
    expected = torch.stack([tiny.class_logits(model, prompt) for prompt in prompts])
    torch.testing.assert_close(logits(host, *prompts, adapter=adapter), expected, atol=2e-4, rtol=0)


def classify(handler, **payload):
    exchange = ClassifyExchange(payload, handler.settings)
    return exchange.reply(handler.host.complete(exchange.requests))["data"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "mine"


@pytest.fixture
def model(folder, base):
    return tiny.save_classifier(folder, base)


@pytest.mark.parametrize("engine", ["continuous", "padded"])
@pytest.mark.parametrize("method", METHODS)
def test_methods(folder, base, method, engine):
    model = tiny.save_classifier(folder, base, METHODS[method])
    with hosting(folder, engine=engine) as host:
        for _ in range(2):  # the second time from the prefix cache
            assert_same(host, model, [*tiny.PROMPTS, ENDS_IN_PADDING])
        [info] = host.info().adapters
    assert (info.engine, info.tensors_applied) == (engine, info.tensors_saved)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "gemma2", "opt", "gpt_neox", "bloom"])
def test_architectures(tmp_path, folder, architecture):
    base = tiny.save_model(tmp_path / "base", architecture)
    model = tiny.save_classifier(folder, base)
    with hosting(folder) as host:
        assert_same(host, model, [tiny.make_tokenizer().encode(text) for text in tiny.PROMPTS])
        assert host.info().adapters[0].engine == (
            "padded" if architecture == "bloom" else "continuous"
        )


def test_more_labels_than_tokens_and_a_full_context(folder, base):
    model = tiny.save_classifier(folder, base, labels=[f"class {i}" for i in range(400)])
    with hosting(folder) as host:
        assert_same(host, model, ["one", FILLS_THE_CONTEXT])


def test_it_shares_a_step_with_rows_that_generate(
    folder, model, base, adapters, references, monkeypatch
):
    with hosting(base, adapters={"one": adapters["one"], "judge": folder}) as host:
        runner, steps = host.model.engines.default.runner, []
        run = runner.run
        monkeypatch.setattr(
            runner, "run", lambda chunks, named: steps.append(chunks) or run(chunks, named)
        )
        logits = runner.logits
        head_lines = []
        monkeypatch.setattr(
            runner, "logits", lambda h, *more: head_lines.append(len(h)) or logits(h, *more)
        )
        rows = [request("one", "one"), RowSpec("one", adapter="judge", task="classify")]
        rows.append(request("one", seed=3, temperature=1))
        written, judged, _ = host.complete(rows)
    assert len({chunk.adapter for chunk in steps[0]}) == 3
    assert head_lines[0] == 2
    assert [update.token.id for update in written.updates] == references["one"].tokens("one")
    expected = tiny.class_logits(model, "one").tolist()
    assert judged.classification.logits == pytest.approx(expected, abs=2e-4)


def test_the_wrong_task_is_a_clear_error_and_fails_alone(folder, model, base, references):
    with hosting(base, adapters={"judge": folder}) as host:
        watcher = Watcher(host)
        rows = [request("one", "judge"), RowSpec("one", adapter="judge", task="either")]
        rows += [RowSpec("one", task="classify"), request("one")]
        watcher.submit(*rows)
        *errors, fine = map(watcher.outcome, rows)
    assert all("is a classifier, and cannot generate" in str(error) for error in errors[:2])
    assert "is not a classifier" in str(errors[2])
    assert fine == references["base"].tokens("one")


@pytest.mark.parametrize(
    ("labels", "problem_type"),
    [
        (["bad", "fine", "good"], None),
        (["spam", "rude"], "multi_label_classification"),
        (["reward"], None),
        (["stars"], "regression"),
    ],
)
def test_post_gives_what_the_pipeline_gives(folder, base, labels, problem_type):
    model = tiny.save_classifier(folder, base, labels=labels, problem_type=problem_type)
    pipeline = hf.pipeline("text-classification", model, tokenizer=tiny.make_tokenizer())
    with EndpointHandler(folder, num_gpus=0) as handler:
        for parameters in ({}, {"top_k": 1}, {"function_to_apply": "none"}):
            ours = handler({"inputs": tiny.PROMPTS, "parameters": parameters})
            theirs = pipeline(tiny.PROMPTS, **{"top_k": None, **parameters})
            assert ours == [[pytest.approx(each, abs=2e-4) for each in row] for row in theirs]
        for cut in ({"truncation": True, "max_length": 9}, {"truncation": True}):
            [ours] = handler({"inputs": "the river " * 400, "parameters": cut})
            theirs = pipeline("the river " * 400, top_k=None, **{"max_length": 512, **cut})
            assert ours == [pytest.approx(each, abs=2e-4) for each in theirs]
        for asks_for_text in ({"max_new_tokens": 5}, {"stream": False}):
            with pytest.raises(RequestError, match="cannot generate"):
                handler({"inputs": "one", **asks_for_text})
        assert "generated_text" in handler({"inputs": "one", "adapter_id": "base"})[0]


def test_a_reward_for_a_chat_and_templates_that_are_for_other_adapters(folder, base):
    model, tokenizer = tiny.save_classifier(folder, base, labels=["reward"]), tiny.make_tokenizer()
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "the river"}]
    cases = [
        ({"messages": chat}, tokenizer.apply_chat_template(chat)["input_ids"]),
        ({"input": "one"}, tokenizer.encode("one")),
        ({"input": "one", "add_special_tokens": False}, tokenizer.encode("one")[1:]),
        ({"input": [1, 50, 60, 70], "truncate_prompt_tokens": 2}, [1, 50]),
        ({"input": [1, 50, 60], "truncate": 2, "truncation_side": "left"}, [50, 60]),
    ]
    settings = {"text_as_chat": True, "prompt_template": "Q: {inputs}", "system_prompt": "Be kind."}
    with EndpointHandler(base, num_gpus=0, adapters={"r": folder}, **settings) as handler:
        for payload, ids in cases:
            [row] = classify(handler, model="r", use_activation=False, **payload)
            assert row["probs"] == pytest.approx(tiny.class_logits(model, ids).tolist(), abs=2e-4)
    with hosting(folder, prompt_template="Q: {inputs}") as host:
        assert logits(host, "one")[0] == pytest.approx(tiny.class_logits(model, "Q: one"), abs=2e-4)


def test_an_eos_that_the_tokenizer_appends_is_kept(folder, model):
    tokenizer = tiny.make_tokenizer()
    ending = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = ending
    tokenizer.save_pretrained(folder)
    assert (ids := tokenizer.encode("one"))[-1] == 2
    with hosting(folder) as host:
        assert logits(host, "one")[0] == pytest.approx(tiny.class_logits(model, ids), abs=2e-4)


def test_where_the_labels_names_come_from(tmp_path, base):
    def labels():
        with hosting(tmp_path) as host:
            return list(host.info().adapters[0].labels)

    tiny.save_classifier(checkpoint := tmp_path / "checkpoint-5", base)
    (checkpoint / "config.json").rename(tmp_path / "config.json")
    assert labels() == ["bad", "fine", "good"]
    (tmp_path / "config.json").unlink()
    assert labels() == ["LABEL_0", "LABEL_1", "LABEL_2"]
    (tmp_path / "config.json").write_text('{"id2label": {"0": "LABEL_0", "1": "LABEL_1"}}')
    assert labels() == ["LABEL_0", "LABEL_1", "LABEL_2"]
    config(id2label={"2": "ü", "0": "a", "1": "b"}, task_type=None)(checkpoint)
    assert labels() == ["a", "b", "ü"]


BROKEN = {
    "labels": (lambda f: edit_json(f / "config.json", id2label={"0": "a"}), "ids 0 to 2"),
    "width": (
        tensors(lambda t: t | {"base_model.model.score.weight": torch.ones(3, 7)}),
        "another base",
    ),
    "lora on the head": (
        tensors(lambda t: t | {"base_model.model.score.lora_A.weight": torch.ones(3, 7)}),
        "without the head among its target_modules",
    ),
    "alora": (config(alora_invocation_tokens=[5]), "is an aLoRA"),
    "token classifier": (config(task_type="TOKEN_CLS"), "TOKEN_CLS"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_classifier_is_refused(folder, model, fault):
    damage, message = BROKEN[fault]
    damage(folder)
    with pytest.raises(LoadError, match=message):
        EndpointHandler(folder, num_gpus=0)


@pytest.mark.parametrize("where", ["tokenizer", "config", "text_config", "the run's config"])
def test_the_pad_token_is_the_one_that_it_was_trained_with(tmp_path, where):
    """The base pads with its EOS. Training had a real pad token, and so read the closing EOS."""
    base = tiny.save_model(tmp_path / "base", pad_token_id=2)
    folder = tmp_path / "run" / "checkpoint-1"
    model = tiny.save_classifier(folder, base, pad_token_id=0)
    (folder / "config.json").unlink()
    if where == "tokenizer":
        tokenizer = tiny.make_tokenizer()
        tokenizer.pad_token = "<pad>"
        tokenizer.save_pretrained(folder)
    else:
        saved = (
            {"text_config": {"pad_token_id": 0}} if where == "text_config" else {"pad_token_id": 0}
        )
        place = folder.parent if where == "the run's config" else folder
        (place / "config.json").write_text(json.dumps(saved))
    ids = [1, 40, 41, 2]
    with hosting(folder) as host:
        [result] = host.complete([RowSpec(ids, task="classify")])
    expected = tiny.class_logits(model, ids).tolist()
    assert result.classification.logits == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_a_head_that_raises_fails_only_its_row(
    folder, model, base, references, monkeypatch, engine
):
    with hosting(base, adapters={"judge": folder}, engine=engine) as host:
        monkeypatch.setattr(Classifier, "__call__", lambda *_: 1 / 0)
        watcher = Watcher(host)
        judged = RowSpec("one", adapter="judge", task="classify")
        written = request("one")
        watcher.submit(judged, written)
        assert "ZeroDivisionError" in watcher.outcome(judged).message
        assert watcher.outcome(written) == references["base"].tokens("one")


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_a_classifier_of_tokens_on_a_decoder(tmp_path, architecture):
    base = tiny.save_model(tmp_path / "base", architecture)
    labels = dict(enumerate(["O", "B-X", "I-X"]))
    model = hf.AutoModelForTokenClassification.from_pretrained(base, id2label=labels)
    adapted = tiny.trained(
        model, tiny.lora(target_modules=r".*\.(q_proj|c_attn)"), task="TOKEN_CLS"
    )
    adapted.save_pretrained(tmp_path / "mine")
    model.config.save_pretrained(tmp_path / "mine")
    merged = adapted.merge_and_unload()
    merged.save_pretrained(tmp_path / "full")
    tiny.make_tokenizer().save_pretrained(tmp_path / "full")
    options = {"aggregation_strategy": "none", "ignore_labels": []}
    pipeline = hf.TokenClassificationPipeline(model=merged, tokenizer=tiny.make_tokenizer())
    expected = pipeline(tiny.PROMPTS[1], **options)
    for folder in ("mine", "full"):
        with EndpointHandler(
            tmp_path / folder, dtype="float32", batching={"max_step_tokens": 7}
        ) as handler:
            found = handler({"inputs": tiny.PROMPTS[1], **options})
        assert [each["entity"] for each in found] == [each["entity"] for each in expected]
        scores = [each["score"] for each in expected]
        assert [each["score"] for each in found] == pytest.approx(scores, abs=1e-3)
