"""A prompt's own log probabilities, against plain PEFT."""

import random
import threading

import peft
import pytest

from serve_app import EndpointHandler
from serve_app.engine.continuous.sequence import MOST_SCORED
from serve_app.errors import RequestError
from serve_app.protocols.openai import CompletionExchange
from tests.support import tiny
from tests.support.hosting import hosting, request
from tests.support.ray_server import wait_for

LONG = random.Random(0).choices(range(3, 300), k=MOST_SCORED + 70)
VIRTUAL = {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}
CONFIGS = {
    "dora": tiny.lora(use_dora=True),
    "lokr": peft.LoKrConfig(target_modules=["q_proj"]),
    "prompt": peft.PromptTuningConfig(**VIRTUAL),
    "prefix": peft.PrefixTuningConfig(**VIRTUAL),
    "alora": tiny.lora(alora_invocation_tokens=LONG[40:42], task_type="CAUSAL_LM"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, base):
    root = tmp_path_factory.mktemp("scored")
    return {name: tiny.save_adapter(root / name, base, each) for name, each in CONFIGS.items()}


@pytest.fixture(scope="module", params=["continuous", "padded"])
def handler(request, base, folders):
    settings = {"adapters": folders, "batching": {"max_step_tokens": 500}, "engine": request.param}
    with EndpointHandler(base, dtype="float32", num_gpus=0, **settings) as handler:
        yield handler


def scores(result):
    return [token.logprob for token in result.start.prompt_details]


def complete(handler, **payload):
    exchange = CompletionExchange({"temperature": 0, "echo": True, **payload}, handler.settings)
    return exchange.reply(handler.host.complete(exchange.requests))


def test_each_method_scores_as_peft_does_even_with_the_prompt_cached(handler, base, folders):
    asked = [
        (name, ids, n) for name in folders for ids, n in ((LONG, 1), (LONG, 99), (LONG[:3], 1))
    ]
    handler.host.complete([request(LONG, name, 1) for name in folders])
    results = handler.host.complete([request(ids, name, 4, score_from=n) for name, ids, n in asked])
    references = {name: tiny.Reference(base, folder) for name, folder in folders.items()}
    for (name, ids, first), result in zip(asked, results, strict=True):
        expected = [None] * first + references[name].scores(ids)[first - 1 :]
        assert scores(result) == pytest.approx(expected, abs=2e-4), name
        assert [u.token.id for u in result.updates] == references[name].tokens(ids, 4)


def test_echo_has_the_shape_that_evaluation_harnesses_read(handler, references):
    ids = [9, *references["base"].tokens([9], 2), 17]
    reply = complete(handler, prompt=[ids, [9]], max_tokens=1, logprobs=1)
    logprobs, lone = (choice["logprobs"] for choice in reply["choices"])
    own, top = logprobs["token_logprobs"], logprobs["top_logprobs"]
    assert own[:-1] == pytest.approx([None, *references["base"].scores(ids)], abs=1e-4)
    is_greedy = [own[i] == max(top[i].values()) for i in range(1, 5)]
    assert (top[0], is_greedy, len(lone["tokens"])) == (None, [True, True, False, True], 2)


def test_no_tokens_gives_the_prompt_alone(handler):
    reply = complete(handler, prompt="the river", max_tokens=0, logprobs=0)
    [choice], usage = reply["choices"], reply["usage"]
    assert (choice["text"], usage["completion_tokens"]) == ("the river", 0)
    assert len(choice["logprobs"]["token_logprobs"]) == usage["prompt_tokens"]


def test_decoder_input_details_are_scored(handler, references):
    [reply] = handler({"inputs": "the river", "decoder_input_details": True, "max_new_tokens": 1})
    ids, own = ([token[key] for token in reply["details"]["prefill"]] for key in ("id", "logprob"))
    assert own == pytest.approx([None, *references["base"].scores(ids)], abs=1e-4)


def test_rows_that_give_way_score_each_token_once_and_a_slice_at_a_time(base, references):
    batching = {"max_step_tokens": 512}
    with hosting(base, batching=batching, kv_cache_tokens=704, prefix_cache=False) as host:
        runner, sizes = host.model.engines.default.runner, []
        run = runner.run
        runner.run = lambda chunks, named: (
            sizes.extend(c.outputs for c in chunks) or run(chunks, named)
        )
        rows = [request(LONG[:300], None, 90, score_from=1, ignore_eos=True) for _ in range(3)]
        for result in host.complete(rows):
            assert scores(result)[1:] == pytest.approx(
                references["base"].scores(LONG[:300]), abs=2e-4
            )
    assert max(sizes) == MOST_SCORED


def test_an_encoder_decoder_cannot_score(tmp_path):
    with EndpointHandler(tiny.save_model(tmp_path, "t5"), num_gpus=0) as handler:
        with pytest.raises(RequestError, match="cannot score its prompt"):
            complete(handler, prompt="hi", logprobs=1)
        [reply] = handler({"inputs": "hi", "decoder_input_details": True, "max_new_tokens": 1})
    assert {token["logprob"] for token in reply["details"]["prefill"]} == {None}


def test_a_handler_streams_and_closing_frees_the_row(handler, references, monkeypatch):
    events = list(handler.stream({"inputs": "the river", "max_new_tokens": 12}))
    assert "".join(event["token"]["text"] for event in events) == references["base"].text(
        "the river"
    )
    steps = []
    engine = handler.host.model.engines.default
    step = engine.step
    is_closed = threading.Event()

    def after_the_first_token_wait_for_the_close():
        if any(steps):
            is_closed.wait(60)
        steps.append(step())
        return steps[-1]

    monkeypatch.setattr(engine, "step", after_the_first_token_wait_for_the_close)
    stream = handler.stream({"inputs": "the river", "max_new_tokens": 400, "ignore_eos": True})
    next(stream)
    stream.close()
    is_closed.set()
    wait_for(lambda: handler.host.rows == 0, "the row to end")
    assert sum(map(len, steps)) < 20
    assert handler.host.gauges().get("kv_tokens_used", 0) == 0


@pytest.mark.parametrize("prompt", ["the river", "Grüße, 世界! what"])
def test_each_echoed_token_stands_at_its_offset(handler, prompt):
    [choice] = complete(handler, prompt=prompt, logprobs=0, max_tokens=1)["choices"]
    bos, *placed = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert bos == ("<s>", 0)
    assert all(choice["text"].startswith(*each) for each in placed if "\ufffd" not in each[0])
    assert placed[-1][1] == len(prompt)


def test_prompt_logprobs_in_vllms_shape(base, references):
    ids = references["base"].tokenizer.encode(tiny.PROMPTS[2])
    asked = {"max_tokens": 1, "prompt_logprobs": 1}
    with EndpointHandler(base, dtype="float32") as handler:
        reply = handler({"token_ids": ids, "sampling_params": asked}, "/inference/v1/generate")
        [choice] = handler({"prompt": ids, "logprobs": 0, **asked}, "/v1/completions")["choices"]
    assert len(choice["logprobs"]["tokens"]) == 1
    likeliest = references["base"].logprobs(ids).argmax(1).tolist()
    for first, *entries in (reply["prompt_logprobs"], choice["prompt_logprobs"]):
        assert first is None
        assert [int(next(iter(entry))) for entry in entries] == ids[1:]
        own = [next(iter(entry.values()))["logprob"] for entry in entries]
        assert own == pytest.approx(references["base"].scores(ids), abs=1e-3)
        assert {entry[str(i)]["rank"] for entry, i in zip(entries, likeliest, strict=True)} == {1}
