"""Real clients, unchanged."""

import json
import os
import subprocess

import openai
import pytest
from huggingface_hub import InferenceClient, errors
from langchain_huggingface import ChatHuggingFace, HuggingFaceEndpoint
from langchain_openai import ChatOpenAI

from tests.support import tiny
from tests.support.ray_server import BIN
from tests.support.recipes import blocks
from tests.support.tiny import PROMPTS
from tests.support.turns import CALLS, TOOLS

PROMPT = tiny.PROMPTS[0]
CHAT = [{"role": "user", "content": PROMPT}]
RENDERED = f"[user] {PROMPT}\n[assistant] "
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture
def hub(server):
    return InferenceClient(server.url)


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def test_inference_client_text_generation(hub, references):
    asked, expected = {"adapter_id": "one", "max_new_tokens": 12}, references["one"].text(PROMPT)
    assert hub.text_generation(PROMPT, **asked) == expected
    assert "".join(hub.text_generation(PROMPT, stream=True, **asked)) == expected
    details = hub.text_generation(PROMPT, details=True, **asked).details
    assert [token.id for token in details.tokens] == references["one"].tokens(PROMPT)
    assert details.finish_reason == "length"
    with pytest.raises(errors.ValidationError, match="no adapter named 'nobody'"):
        hub.text_generation(PROMPT, adapter_id="nobody", stream=True)


def test_inference_client_chat(server, references):
    hub, asked = InferenceClient(base_url=server.url), {"max_tokens": 12, "temperature": 0}
    expected = references["base"].text(RENDERED)
    assert hub.chat_completion(CHAT, **asked).choices[0].message.content == expected
    chunks = hub.chat_completion(CHAT, stream=True, **asked)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    reply = hub.chat_completion(CHAT, response_format=shape, max_tokens=128)
    assert json.loads(reply.choices[0].message.content).keys() == {"ok"}


def test_langchain(server, references):
    model = HuggingFaceEndpoint(
        endpoint_url=server.url, max_new_tokens=12, model_kwargs={"adapter_id": "two"}
    )
    expected = references["two"].text(PROMPT)
    assert model.invoke(PROMPT) == "".join(model.stream(PROMPT)) == expected
    stop = expected[5:7]
    assert model.invoke(PROMPT, stop=[stop]) == expected[: expected.index(stop)]
    with pytest.raises(errors.ValidationError, match="> 511 maximum"):
        model.invoke("Z" * 600)


def test_openai_completions(client, references):
    reference, prompts = references["one"], tiny.PROMPTS[:2]
    asked = {"model": "one", "prompt": prompts, "temperature": 0, "n": 2, "logprobs": 2}
    reply = client.completions.create(**asked)
    expected = [reference.text(prompt, 12) for prompt in prompts for _ in range(2)]
    assert [choice.text for choice in reply.choices] == expected
    assert reply.usage.prompt_tokens == sum(len(reference.tokenizer.encode(p)) for p in prompts)
    assert reply.usage.completion_tokens == sum(len(c.logprobs.tokens) for c in reply.choices)

    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(c.text for c in choices if c.index == i) for i in range(4)] == expected
    assert (last.choices, last.usage) == ([], reply.usage)


def test_openai_token_ids_echo_and_stop(client, references):
    ids, whole = references["base"].tokenizer.encode(PROMPT), references["base"].text(PROMPT, 16)
    stop = whole[6:9]
    asked = {"model": "base", "prompt": ids, "temperature": 0, "stop": stop, "echo": True}
    [choice] = client.completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == (PROMPT + whole[: whole.index(stop)], "stop")
    chunks = client.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_openai_chat(client, references):
    asked = {"model": "dora", "messages": CHAT, "max_completion_tokens": 12, "temperature": 0}
    reply = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    assert (reply.model, choice.message.content) == ("dora", references["dora"].text(RENDERED))
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {3}
    with client.chat.completions.stream(**asked) as stream:
        message = (
            [event for event in stream if event.type == "chunk"][-1].snapshot.choices[0].message
        )
    assert (message.role, message.content) == ("assistant", choice.message.content)


def test_openai_samples_by_default_and_a_seed_repeats_each_choice(client):
    def choices():
        reply = client.chat.completions.create(model="", messages=CHAT, n=3, seed=1, max_tokens=9)
        return [choice.message.content for choice in reply.choices]

    first = choices()
    assert (len(set(first)), choices()) == (3, first)


@pytest.mark.parametrize("stream", [False, True])
def test_openai_errors(client, stream):
    with pytest.raises(openai.NotFoundError, match="no adapter named 'gpt-4'"):
        client.chat.completions.create(model="gpt-4", messages=CHAT, stream=stream)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="one", prompt="hi", top_p=7, stream=stream)
    assert caught.value.param == "top_p"


def test_openai_retrieves_a_model(client):
    assert client.models.retrieve("two").parent == client.models.retrieve("base").id
    with pytest.raises(openai.NotFoundError, match="no model named 'org/none'"):
        client.models.retrieve("org/none")


def test_the_tokenizer_can_be_used_from_afar(http):
    assert http.get("/tokenizer_info").json()["eos_token"] == "</s>"
    asked = {"prompt": "Köln</s>", "add_special_tokens": False}
    ids = http.post("/tokenize", json=asked).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "Köln</s>"}
    assert "9999 is not a token id" in http.post("/detokenize", json={"tokens": [9999]}).text


def assert_both_calls(calls):
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS
    assert len({call.id for call in calls}) == 2


def test_openai_tools(server):
    client = openai.OpenAI(base_url=f"{server.url}/tools/v1", api_key="unused", max_retries=0)
    asked = {"model": "base", "tools": TOOLS, "temperature": 0}
    [whole] = client.chat.completions.create(messages=CHAT, **asked).choices
    with client.chat.completions.stream(messages=CHAT, **asked) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        assert_both_calls(choice.message.tool_calls)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
        assert choice.message.reasoning == choice.message.reasoning_content == "Hmm"
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "sun"}
    again = client.chat.completions.create(messages=[*CHAT, whole.message, result], **asked)
    assert again.choices[0].finish_reason == "tool_calls"


def test_inference_client_tools(server):
    hub, asked = InferenceClient(base_url=f"{server.url}/tools"), {"tools": TOOLS, "temperature": 0}
    assert_both_calls(hub.chat_completion(CHAT, **asked).choices[0].message.tool_calls)
    deltas = [chunk.choices[0].delta for chunk in hub.chat_completion(CHAT, stream=True, **asked)]
    assert_both_calls([call for delta in deltas for call in delta.tool_calls or ()])


def test_langchain_tools(server):
    url = f"{server.url}/tools"
    models = [
        ChatOpenAI(base_url=f"{url}/v1", api_key="unused", model="base", temperature=0),
        ChatHuggingFace(llm=HuggingFaceEndpoint(endpoint_url=url), model_id="base"),
    ]
    for model in (each.bind_tools(TOOLS) for each in models):
        first, *rest = model.stream("hi")
        for reply in (model.invoke("hi"), sum(rest, first)):
            assert [(call["name"], call["args"]) for call in reply.tool_calls] == CALLS


def test_the_agent_recipe(server, capsys):
    """This model answers everything with a real call and a made-up one, and so never ends."""
    [code] = blocks(
        "An agent with tools", "python", {"http://localhost:8000": f"{server.url}/tools"}
    )
    exec(code, variables := {})
    results = [each["content"] for each in variables["messages"][1:] if isinstance(each, dict)]
    assert results == ["It is sunny in Köln.", "That call is not valid: KeyError('add')"] * 4
    assert capsys.readouterr().out == "One moment.\n"


def test_lm_evaluation_harness_agrees_with_its_own_backend(server, base, adapters, tmp_path):
    rows = [{"q": text, "c": ["green", "the letter", "one"], "a": 1} for text in PROMPTS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "mine", "dataset_path": "json", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}, "test_split": "test"}
    task |= {"doc_to_text": "q", "doc_to_choice": "c", "doc_to_target": "a"}
    (tmp_path / "mine.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
    url = f"{server.url}/v1/completions"
    backends = {
        "local-completions": f"model=one,base_url={url},tokenizer_backend=remote",
        "hf": f"pretrained={base},peft={adapters['one']},add_bos_token=False",
    }
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    scores = []
    for name, arguments in backends.items():
        command = [BIN / "lm_eval", "--model", name, "--model_args", arguments, "--device", "cpu"]
        command += [
            "--include_path",
            ".",
            "--tasks",
            "mine",
            "--log_samples",
            "--output_path",
            name,
        ]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
        [samples] = (tmp_path / name).rglob("samples_*.jsonl")
        answers = (json.loads(line)["filtered_resps"] for line in samples.read_bytes().splitlines())
        scores.append([float(score) for choices in answers for score, _ in choices])
    assert len(set(scores[0])) == 12
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
