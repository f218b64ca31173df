"""A blend gives the tokens of PEFT's `add_weighted_adapter` with `cat`."""

import warnings

import peft
import pytest

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from serve_app.protocols.native import NativeExchange
from tests.support import tiny

BLENDS = [{"a": 0.7, "b": 0.4}, {"b": -0.5, "c": 1.5, "a": 0.2}, {"c": 0.5}, {"a": 1, "b": 0}]


def blended(base, folders, weights):
    with warnings.catch_warnings(action="ignore"):
        model = peft.PeftModel.from_pretrained(tiny.load_model(base), folders["a"], "a")
        for name in ("b", "c"):
            model.load_adapter(folders[name], name)
        model.add_weighted_adapter(list(weights), list(weights.values()), "mix", "cat")
    model.set_adapter("mix")
    return model.eval()


def ask(handler, blends, prompt=tiny.PROMPTS[1]):
    payloads = ({"inputs": prompt, "adapters": each, "max_new_tokens": 8} for each in blends)
    rows = [row for each in payloads for row in NativeExchange(each, handler.settings).requests]
    return [[each.token.id for each in result.updates] for result in handler.host.complete(rows)]


@pytest.mark.parametrize("tuning", [True, False])
def test_different_blends_share_a_step(tmp_path, tuning, monkeypatch):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=False)
    configs = {
        "a": tiny.lora(),
        "b": tiny.lora(r=20, target_modules=["k_proj", "up_proj", "embed_tokens"]),
        "c": tiny.lora(r=3, use_rslora=True, target_modules=["v_proj", "o_proj", "lm_head"]),
    }
    folders = {
        name: tiny.save_adapter(tmp_path / name, base, config, seed)
        for seed, (name, config) in enumerate(configs.items())
    }
    with EndpointHandler(base, num_gpus=0, adapters=folders, tuning=tuning) as handler:
        runner, steps = handler.host.model.engines.default.runner, []
        run = runner.run
        monkeypatch.setattr(
            runner, "run", lambda chunks, named: steps.append(chunks) or run(chunks, named)
        )
        answers = ask(handler, BLENDS)
        load = handler.host.gauges()
    assert len({chunk.adapter for chunk in steps[0]}) == len(BLENDS)
    assert load["adapters_in_use"] == 0
    assert load["adapter_bytes_used"] == 0
    ids = tiny.make_tokenizer().encode(tiny.PROMPTS[1])
    assert answers == [tiny.generate(blended(base, folders, each), ids, 8) for each in BLENDS]


@pytest.mark.parametrize("tuning", [True, False])
def test_halves_of_a_lora_on_experts_make_the_whole(tmp_path, tuning):
    base = tiny.save_model(tmp_path / "base", "qwen3_moe")
    mine = tiny.save_adapter(tmp_path / "a", base, tiny.lora_on_experts(tiny.load_model(base)))
    with EndpointHandler(
        base, num_gpus=0, adapters={"a": mine, "b": mine}, tuning=tuning
    ) as handler:
        [answer] = ask(handler, [{"a": 0.25, "b": 0.75}])
    assert answer == tiny.Reference(base, mine).tokens(tiny.PROMPTS[1], 8)


def test_what_cannot_be_added_up_says_why(tmp_path, base, adapters):
    prompt = tiny.save_adapter(tmp_path / "p", base, peft.PromptTuningConfig(num_virtual_tokens=2))
    tiny.save_classifier(tmp_path / "judge", base)
    named = {**adapters, "prompt": prompt, "judge": tmp_path / "judge"}
    reasons = {
        "dora": "scales",
        "prompt": "virtual tokens",
        "judge": "does not generate text",
        "gone": "no adapter",
    }
    with EndpointHandler(base, num_gpus=0, adapters=named) as handler:
        for name, reason in reasons.items():
            with pytest.raises(RequestError, match=reason):
                ask(handler, [{"one": 1, name: 1}])
        assert handler.host.gauges()["adapters_in_use"] == 0
        with pytest.raises(RequestError, match="not both"):
            handler({"inputs": "one", "adapters": {"one": 1}, "adapter_id": "two"})
