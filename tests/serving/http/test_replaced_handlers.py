"""Each handler config keeps its handler's behaviour, with only the weights swapped."""

import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.support import tiny
from tests.support.http import at_once

SAMPLING = {
    "gptj-8bit-qa": {"temperature": 0.7},
    "adapter-fp16": {"temperature": 0.7, "top_p": 0.9},
    "mistral-hub-adapter": {"temperature": 0.7, "top_p": 0.95},
    "full-model-cpu": {"temperature": 0.7, "top_p": 0.7},
    "trainer-checkpoint": {"temperature": 0.1, "top_p": 0.9},
}
FACTS = {  # dtype, quantization, and what the reply starts with
    "gptj-8bit-qa": ("float16", "8bit", "Question: the river\nAnswer:"),
    "adapter-fp16": ("float16", None, ""),
    "mistral-hub-adapter": ("float16", None, "the river"),
    "full-model-cpu": ("float32", None, "the river"),
    "trainer-checkpoint": ("bfloat16", None, ""),
}


def post(http, name, inputs, **parameters):
    return http.post(f"/{name}/", json={"inputs": inputs, "parameters": parameters})


@pytest.mark.parametrize("name", SAMPLING)
def test_it_samples_as_its_handler_did(http, replaced_handlers, name):
    dtype, quantization, echo = FACTS[name]
    info = http.get(f"/{name}/info").json()
    assert (info["dtype"], info["quantization"]) == (dtype, quantization)

    loading = {"dtype": dtype}
    if quantization:
        loading |= {
            "quantization_config": BitsAndBytesConfig(load_in_8bit=True),
            "device_map": "cpu",
        }
    reference = tiny.Reference(*replaced_handlers[name][1:], **loading)
    same, ours = 0, set()
    for seed in range(12):
        torch.manual_seed(seed)
        text = reference.text(echo or "the river", 2, do_sample=True, **SAMPLING[name])
        [reply] = post(http, name, "the river", seed=seed, max_new_tokens=2).json()
        ours.add(str(reply))
        same += reply == (echo + text if quantization else {"generated_text": echo + text})
    # Rounding in 16 bits may tip a draw; a wrong temperature or filter changes most of them.
    assert same >= (12 if dtype == "float32" else 10)
    assert len(ours) > 1 or SAMPLING[name]["temperature"] == 0.1


@pytest.mark.parametrize(
    ("name", "length", "prompt_tokens", "new_tokens"),
    [
        ("gptj-8bit-qa", 480, 492, 20),
        ("gptj-8bit-qa", 900, 496, 16),
        ("adapter-fp16", 1, 2, 510),  # 512, less what does not fit this small model's context
        ("mistral-hub-adapter", 1, 2, 50),
        ("full-model-cpu", 900, 512, 1024),
        ("trainer-checkpoint", 3000, 2048, 1000),
    ],
)
def test_its_lengths(http, name, length, prompt_tokens, new_tokens):
    [reply] = post(http, name, "Z" * length, ignore_eos=True, decoder_input_details=True).json()
    details = reply["details"]
    assert (details["prompt_tokens"], details["generated_tokens"]) == (prompt_tokens, new_tokens)
    ending = "".join(token["text"] for token in details["prefill"][-12:])
    assert ending.endswith("\nAnswer:") == (name == "gptj-8bit-qa")


@pytest.mark.parametrize("name", SAMPLING)
def test_it_has_none_of_the_handlers_faults(http, name):
    assert post(http, name, "").status_code == 422
    assert len(post(http, name, ["a", "b", "c"], max_new_tokens=2).json()) == 3


def test_an_existing_handler_runs_unchanged_one_request_at_a_time(http):
    bodies = [{"inputs": index, "anything": [None]} for index in range(6)]
    replies = at_once(lambda body: http.post("/bridge/", json=body).json(), bodies)
    assert [reply["echo"] for reply in replies] == bodies
    assert replies[0]["array"] == [0, 1]
    assert "adapter_config.json" in replies[0]["files"]
    failed = http.post("/bridge/", json={"inputs": "fail"})
    assert failed.status_code == 424
    assert "FileNotFoundError" in failed.text
    assert "secret" not in failed.text
