"""What a trainer reads from a reply: token ids, and the probabilities that they were drawn with."""

import pytest
import torch
import transformers as hf

from serve_app import EndpointHandler
from tests.support import tiny

PROMPT = tiny.PROMPTS[0]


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
