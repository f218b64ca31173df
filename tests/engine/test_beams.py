"""Beams and encoder-decoders give transformers' sequences and scores, beside other rows."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf

from serve_app import EndpointHandler
from serve_app.engine.model.runner import Runner
from serve_app.errors import RequestError
from tests.support import tiny
from tests.support.hosting import GPUS, KERNELS

ENDS = [2, *range(40, 56)]  # so many that some answers end early
COUNT = 40  # past a block's edge, and the windows'
SEARCHES = [
    {},
    {"num_beams": 2, "bad_words_ids": [[100], [7, 8]], "suppress_tokens": list(range(200, 260))},
    {"num_beams": 4, "early_stopping": True, "num_return_sequences": 2},
    {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_new_tokens": 35},
    {
        "num_beams": 3,
        "early_stopping": "never",
        "repetition_penalty": 1.3,
        "forced_eos_token_id": 2,
    },
    {"num_beams": 2, "renormalize_logits": True, "eos_token_id": [9], "min_length": 6},
]
TIGHT = {"kv_cache_tokens": 480, "batching": {"max_step_tokens": 30, "max_running_rows": 10}}


def serving(base, **settings):
    return EndpointHandler(base, **{"dtype": "float32", "num_gpus": GPUS, **settings})


def save_base(folder, family, **generation):
    # The usual tiny T5 is so sharp that it magnifies the kernels' rounding past the probe's limit.
    softer = {"initializer_factor": 2.0} if family == "t5" else {}
    base = tiny.save_model(folder / "base", family, **softer)
    config = hf.GenerationConfig.from_pretrained(base)
    config.update(eos_token_id=ENDS, _from_model_config=False, **generation)
    config.save_pretrained(base)
    return base


def expected(reference, prompt, search):
    ids = torch.tensor([reference.tokenizer.encode(prompt)])
    output = reference.model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        return_dict_in_generate=True,
        output_scores=True,
        **{"max_new_tokens": COUNT, "do_sample": False} | search,
    )
    ends = search.get("eos_token_id", ENDS)
    answers = []
    for row in output.sequences[
        :, 1 if reference.model.config.is_encoder_decoder else ids.shape[1] :
    ].tolist():
        answers.append(row[: next((n + 1 for n, each in enumerate(row) if each in ends), None)])
    scores = getattr(output, "sequences_scores", None)
    return answers, [None] if scores is None else pytest.approx(scores.tolist(), abs=1e-3)


def found(handler, name, prompt, search):
    parameters = {"adapter_id": name, "max_new_tokens": COUNT, "details": True} | search
    details = [each["details"] for each in handler({"inputs": prompt, "parameters": parameters})]
    return [[token["id"] for token in each["tokens"]] for each in details], [
        each.get("score") for each in details
    ]


def assert_as_transformers(handler, references, searches=SEARCHES):
    jobs = list(itertools.product(references, tiny.PROMPTS[:2], searches))
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda job: found(handler, *job), jobs))
    for (name, *asked), answer in zip(jobs, answers, strict=True):
        assert answer == expected(references[name], *asked), (name, asked)


def with_a_lora(folder, family, **generation):
    base = save_base(folder, family, **generation)
    lora = tiny.lora(target_modules=tiny.linear_targets(tiny.load_model(base)))
    adapters = {"mine": tiny.save_adapter(folder / "mine", base, lora)}
    return (
        base,
        adapters,
        {"base": tiny.Reference(base), "mine": tiny.Reference(base, adapters["mine"])},
    )


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen3_next", "deepseek_v3", "t5", "flan_t5", "bart", "nllb", "marian"],
)
def test_beams_share_a_full_batch_and_give_way(tmp_path, family, monkeypatch):
    base, adapters, references = with_a_lora(tmp_path, family)
    with serving(base, adapters=adapters, **TIGHT) as handler:
        engine = handler.host.model.engines.default
        assert KERNELS in engine.reason
        assert "replayed" in engine.reason
        resumed = []
        preempt = engine.scheduler._preempt
        monkeypatch.setattr(
            engine.scheduler,
            "_preempt",
            lambda lead: resumed.append(lead.has_branched) or preempt(lead),
        )
        assert_as_transformers(handler, references)
        assert any(resumed)
        assert engine.scheduler.caches.is_consistent([])


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("settings", [{"engine": "padded"}, {"tuning": False}], ids=str)
def test_the_padded_engine_and_the_plain_kernels(tmp_path, family, settings):
    base, adapters, references = with_a_lora(tmp_path, family)
    with serving(base, adapters=adapters, **settings) as handler:
        assert_as_transformers(handler, {"mine": references["mine"]})


def test_beams_with_a_pool_for_windows_late_tokens_and_failed_steps(tmp_path, monkeypatch):
    base, adapters, references = with_a_lora(tmp_path, "gemma4")
    batching = {"max_step_tokens": 30, "max_running_rows": 8}
    with serving(base, adapters=adapters, speculation=False, batching=batching) as handler:
        engine = handler.host.model.engines.default
        assert engine.limits.memory_plan.window_tokens
        monkeypatch.setattr(engine.model.kernels, "runs_late", True)
        run = Runner.run
        calls = itertools.count()

        def sometimes_fails(runner, chunks, named):
            hidden = run(runner, chunks, named)
            if next(calls) % 5 == 0 and len(chunks) > 1:
                raise torch.OutOfMemoryError
            return hidden

        monkeypatch.setattr(Runner, "run", sometimes_fails)
        assert_as_transformers(handler, references)
        assert engine.scheduler.caches.is_consistent([])


@pytest.mark.parametrize("family", ["bart", "nllb"])
def test_virtual_tokens_beside_absolute_positions(tmp_path, family):
    base = save_base(tmp_path, family)
    configs = {"prompts": peft.PromptTuningConfig, "prefix": peft.PrefixTuningConfig}
    adapters = {
        name: tiny.save_adapter(tmp_path / name, base, kind(num_virtual_tokens=4))
        for name, kind in configs.items()
    }
    references = {name: tiny.Reference(base, folder) for name, folder in adapters.items()}
    with serving(base, adapters=adapters) as handler:
        assert_as_transformers(handler, references, [{}, {"num_beams": 3}])


def test_the_methods_of_pefts_examples_on_an_encoder_decoder(tmp_path):
    base = save_base(tmp_path, "t5")
    configs = {
        "ia3": peft.IA3Config(),
        "prompts": peft.PromptTuningConfig(num_virtual_tokens=4),
        "prefix": peft.PrefixTuningConfig(num_virtual_tokens=4),
        "oft": peft.OFTConfig(oft_block_size=8, target_modules=["q", "v"]),
        "ends": tiny.lora(target_modules=["embed_tokens", "q"], modules_to_save=["lm_head"]),
        "biases": tiny.lora(target_modules=["q"], modules_to_save=["relative_attention_bias"]),
    }
    adapters = {
        name: tiny.save_adapter(tmp_path / name, base, each) for name, each in configs.items()
    }
    references = {name: tiny.Reference(base, folder) for name, folder in adapters.items()}
    with serving(base, adapters=adapters) as handler:
        assert_as_transformers(handler, references, [{}, {"num_beams": 3}])
        padded = [each.name for each in handler.host.info().adapters if each.engine == "padded"]
    assert padded == ["biases"]


@pytest.mark.parametrize("engine", ["continuous", "padded"])
def test_forced_tokens_win_over_every_other_rule(tmp_path, engine):
    base = save_base(tmp_path, "bart", forced_eos_token_id=2)
    exact = {"min_new_tokens": 5, "max_new_tokens": 5}
    searches = [exact, exact | {"num_beams": 2}, exact | {"no_repeat_ngram_size": 1}]
    with serving(base, engine=engine, batching={"max_running_rows": 4}) as handler:
        assert_as_transformers(handler, {"base": tiny.Reference(base)}, searches)
        forced = {"max_new_tokens": 2, "forced_bos_token_id": 7, "num_return_sequences": 2}
        assert found(handler, "base", "one", forced | {"num_beams": 2})[0] == [[7, 2]] * 2
        with pytest.raises(RequestError, match="at most 4 rows"):
            found(handler, "base", "one", {"num_beams": 5})


def test_a_generation_configs_beams_and_lengths(tmp_path):
    saved = {"num_beams": 3, "length_penalty": 2.0, "min_length": 7, "max_length": 12}
    base = save_base(tmp_path, "bart", forced_bos_token_id=1, forced_eos_token_id=2, **saved)
    unset = {"max_new_tokens": None}
    with serving(base) as handler:
        searches = [unset, unset | {"num_beams": 1}, unset | {"max_length": 9}]
        assert_as_transformers(handler, {"base": tiny.Reference(base)}, searches)
        with pytest.raises(RequestError, match="3 beams by default"):
            handler({"prompt": "one", "n": 2}, "/v1/completions")


def test_a_decoders_saved_max_length_ends_its_answer(tmp_path):
    base = save_base(tmp_path, "llama", max_length=60, num_beams=2)
    unset = {"max_new_tokens": None}
    with serving(base) as handler:
        assert_as_transformers(handler, {"base": tiny.Reference(base)}, [unset, {}])
        usage = handler({"prompt": [5, 6, 7], "ignore_eos": True}, "/v1/completions")["usage"]
        assert usage["total_tokens"] == 60
        with pytest.raises(RequestError, match="so 60 leaves none"):
            handler({"prompt": [5] * 60}, "/v1/completions")


def test_a_max_length_that_repeats_the_context_sets_no_length(tmp_path):
    context = tiny.make_model().config.max_position_embeddings
    with serving(save_base(tmp_path, "llama", max_length=context)) as handler:
        usage = handler({"prompt": [5, 6, 7], "ignore_eos": True}, "/v1/completions")["usage"]
    assert usage["completion_tokens"] == 16


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    base = save_base(tmp_path_factory.mktemp("beams"), "llama")
    with serving(base, kv_cache_tokens=256, batching={"max_running_rows": 8}) as handler:
        yield handler, tiny.Reference(base)


def test_sampled_beams_draw_what_transformers_draws(llama):
    handler, reference = llama
    search = {
        "num_beams": 3,
        "do_sample": True,
        "temperature": 0.8,
        "top_k": 30,
        "eos_token_id": [2],
    }
    torch.manual_seed(5)
    assert found(handler, "base", "one", search | {"seed": 5}) == expected(reference, "one", search)


def test_openais_n_is_the_best_beams_and_a_stream_comes_whole(llama):
    handler, reference = llama
    answers, _ = expected(reference, "one", {"num_beams": 3, "num_return_sequences": 2})
    body = {"prompt": "one", "num_beams": 3, "n": 2, "max_tokens": COUNT, "return_token_ids": True}
    reply = handler(body, "/v1/completions")
    assert [choice["token_ids"] for choice in reply["choices"]] == answers
    assert reply["usage"]["prompt_tokens"] == len(reference.tokenizer.encode("one"))
    events = handler.stream(
        {"inputs": "one", "parameters": {"num_beams": 3, "max_new_tokens": COUNT}}
    )
    assert [event["token"]["id"] for event in events] == answers[0]


def test_a_stop_string_ends_a_beam(llama):
    handler, reference = llama
    search = {"num_beams": 3, "stop_strings": ["e"], "length_penalty": 0.0, "eos_token_id": [2]}
    [theirs], score = expected(reference, "one", search | {"tokenizer": reference.tokenizer})
    assert found(handler, "base", "one", search) == ([theirs], score)
    assert len(theirs) < COUNT


def test_several_samples_are_several_rows(llama):
    handler, _ = llama
    answers, _ = found(
        handler, "base", "one", {"num_return_sequences": 3, "temperature": 1, "seed": 1}
    )
    assert len(set(map(tuple, answers))) == 3


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ({"num_beams": 33}, "less than or equal to 32"),
        ({"num_beams": 9}, "at most 8 rows"),
        ({"num_beams": 2, "num_return_sequences": 3}, "2 beams cannot give 3"),
        ({"num_beams": 2, "grammar": {"type": "regex", "value": "a+"}}, "held to a grammar"),
        ({"num_beams": 8, "max_new_tokens": 240, "min_new_tokens": 240}, "more of the KV cache"),
        ({"suppress_tokens": [320]}, "320 is not a token id"),
    ],
)
def test_refusals(llama, search, cause):
    handler, _ = llama
    with pytest.raises(RequestError, match=cause):
        found(handler, "base", "one", search)
    assert found(handler, "base", "one", {"num_beams": 2})
