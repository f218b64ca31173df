"""Two hosts that share a store stand for two replicas. tests/test_training.py has real ones."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import transformers as hf

from serve_app import EndpointHandler
from serve_app.errors import Fault, RequestError
from serve_app.messages import Load
from serve_app.runtime.catalog.store import MemoryStore
from serve_app.runtime.host import ModelHost
from serve_app.settings import parse_settings
from tests.support import tiny
from tests.support.hosting import request, tokens

PROMPT = tiny.PROMPTS[0]


@pytest.fixture
def root(tmp_path, adapters):
    for name, folder in adapters.items():
        shutil.copytree(folder, tmp_path / "root" / name)
    return tmp_path / "root"


@pytest.fixture
def replica(base, root, adapters):
    store = MemoryStore()

    def start(**more):
        named = {"fixed": adapters["one"]}
        settings = parse_settings({"model": base, "load_roots": [root], "adapters": named, **more})
        return closing(ModelHost(settings, 0, store=store))

    return start


def load(host, name, path, replaces=True):
    return host.catalog.load_by_request(Load(name, str(path), replaces))


def test_every_replica_follows_without_the_trainers_files(replica, root, references):
    with replica() as first, replica() as second:
        for name in ("one", "dora", "two"):
            version = load(first, "policy", root / name)
            shutil.rmtree(root / name)
            for host in (second, first):
                [result] = host.complete([request(PROMPT, "policy")])
                assert [u.token.id for u in result.updates] == references[name].tokens(PROMPT)
                assert result.start.version == version
        with replica() as later:
            assert "policy" in later.info().adapter_names
            assert tokens(later, request(PROMPT, "policy")) == [references["two"].tokens(PROMPT)]
        second.catalog.on_demand.requested.withdraw("policy")
        with pytest.raises(RequestError, match="no adapter named 'policy'"):
            tokens(first, request(PROMPT, "policy"))


def test_a_load_that_is_refused_changes_nothing(replica, root, tmp_path, adapters, references):
    (root / "link").symlink_to(adapters["two"])
    shutil.copytree(root / "two", root / "inner")
    (root / "inner" / "adapter_model.safetensors").unlink()
    (root / "inner" / "adapter_model.safetensors").symlink_to(
        adapters["two"] / "adapter_model.safetensors"
    )
    shutil.copytree(root / "two", tmp_path / "root-beside")
    (root / "dora" / "adapter_model.safetensors").write_bytes(b"cut short")
    tiny.save_adapter(root / "other", tiny.save_model(tmp_path / "gpt2", "gpt2"))
    refusals = [
        (("policy", root / "link"), Fault.FORBIDDEN),
        (("policy", root / "inner"), Fault.FORBIDDEN),
        (("policy", root / ".." / "root-beside"), Fault.FORBIDDEN),
        (("policy", "org/name"), Fault.FORBIDDEN),
        (("policy", root / "gone"), Fault.NO_ROUTE),
        (("policy", root / "dora"), Fault.INVALID),
        (("policy", root / "other"), Fault.INVALID),
        (("policy", root / "two", False), Fault.INVALID),
        (("fixed", root / "two"), Fault.INVALID),
        (("base", root / "two"), Fault.INVALID),
    ]
    with replica(max_loaded_bytes=60_000) as host:
        load(host, "policy", root / "one")
        for arguments, fault in [*refusals, (("second", root / "one"), Fault.TOO_LARGE)]:
            with pytest.raises(RequestError) as refused:
                load(host, *arguments)
            assert refused.value.fault is fault, arguments
            assert str(tmp_path) not in refused.value.message
        assert tokens(host, request(PROMPT, "policy")) == [references["one"].tokens(PROMPT)]


def test_processed_log_probabilities_are_those_that_were_drawn_from(base, references):
    ids = tiny.make_tokenizer().encode(tiny.PROMPTS[1])
    sampling = {"temperature": 0.7, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.3}
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(1.3),
        hf.TemperatureLogitsWarper(0.7),
        hf.TopKLogitsWarper(30),
        hf.TopPLogitsWarper(0.8),
    ]
    params = {**sampling, "n": 4, "seed": 1, "logprobs": 0, "max_tokens": 5}
    settings = {"logprobs_mode": "processed", "prefix_cache": "scoped"}
    with EndpointHandler(base, num_gpus=0, **settings) as handler:
        reply = handler({"token_ids": ids, "sampling_params": params}, "/inference/v1/generate")
        reused = handler.host.gauges()["prefix_tokens_reused"]
    assert reused == 3 * ((len(ids) - 1) // 32 * 32) > 0
    for choice in reply["choices"]:
        history = list(ids)
        for entry in choice["logprobs"]["content"]:
            scores = references["base"].model(torch.tensor([history])).logits[:, -1]
            scores = hf.LogitsProcessorList(processors)(torch.tensor([history]), scores)
            expected = scores.log_softmax(-1)[0, entry["token_id"]].item()
            assert entry["logprob"] == pytest.approx(expected, abs=1e-3)
            history.append(entry["token_id"])
        assert history[len(ids) :] == choice["token_ids"]


def test_token_ids_in_a_chat(base, references):
    chat = [{"role": "user", "content": PROMPT}]
    asked = {"messages": chat, "return_token_ids": True, "temperature": 0, "max_tokens": 12}
    with EndpointHandler(base, num_gpus=0) as handler:
        reply = handler(asked, "/v1/chat/completions")
    ids = tiny.make_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert reply["prompt_token_ids"] == ids
    assert reply["choices"][0]["token_ids"] == references["base"].tokens(ids)


def test_a_slow_load_does_not_undo_a_later_one(replica, root, references):
    slow = Load("policy", str(root / "one"), replaces=True)
    with replica() as host:
        load(host, "policy", root / "two")
        with pytest.raises(RequestError, match="overtaken"):
            host.catalog.load_by_request(slow)
        with pytest.raises(RequestError, match="deadline"):
            host.catalog.load_by_request(replace(slow, name="other", asked_at=0))
        assert tokens(host, request(PROMPT, "policy")) == [references["two"].tokens(PROMPT)]


def test_files_that_a_crash_left_make_room(base, root):
    store = MemoryStore()
    store.put("files/lost/0/4000000000", b"")
    settings = parse_settings({"model": base, "load_roots": [root]})
    with closing(ModelHost(settings, 0, store=store)) as host:
        load(host, "policy", root / "one")
    assert ["lost" in key for key in store.list("files/")] == [False]


def test_a_cleaner_of_temporary_files_stops_no_load(replica, root, references):
    with replica() as host:
        shutil.rmtree(host.catalog.on_demand.requested._copies)
        load(host, "policy", root / "two")
        assert tokens(host, request(PROMPT, "policy")) == [references["two"].tokens(PROMPT)]
