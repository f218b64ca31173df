"""`/v1/responses` and `/v1/messages`, through their makers' clients."""

import json

import agents
import anthropic
import openai
import pydantic
import pytest

from tests.serving.http.conftest import KEY
from tests.support import sight, tiny
from tests.support.turns import CALLS, TOOLS

PROMPT = tiny.PROMPTS[0]
CHAT = [{"role": "user", "content": PROMPT}]
RENDERED = f"[user] {PROMPT}\n[assistant] "
FUNCTIONS = [tool["function"] for tool in TOOLS]
GREEDY = {"extra_body": {"temperature": 0}}


class Verdict(pydantic.BaseModel):
    ok: bool


def responses(server, prefix=""):
    url = f"{server.url}{prefix}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0).responses


def messages(server, prefix="", key="unused"):
    return anthropic.Anthropic(base_url=server.url + prefix, api_key=key, max_retries=0).messages


def both_responses(client, **asked):
    with client.stream(**asked, **GREEDY) as stream:
        return client.create(**asked, **GREEDY), stream.get_final_response()


def both_messages(client, **asked):
    with client.stream(**asked, **GREEDY) as stream:
        return client.create(**asked, **GREEDY), stream.get_final_message()


def test_a_response_of_text(server, references):
    client = responses(server)
    expected = references["one"].text(RENDERED)
    asked = {"model": "one", "input": PROMPT, "max_output_tokens": 12, "temperature": 0}
    whole = client.create(**asked)
    *events, last = client.create(**asked, stream=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert whole.output_text == "".join(deltas) == last.response.output_text == expected
    assert (whole.status, last.type) == ("incomplete", "response.incomplete")
    assert whole.usage.output_tokens == 12
    openai.types.responses.Response.model_validate(whole.to_dict())


def test_a_message_of_text(server, references):
    client = messages(server)
    expected = references["one"].text(RENDERED)
    counted = client.count_tokens(model="one", messages=CHAT).input_tokens
    for reply in both_messages(client, model="one", messages=CHAT, max_tokens=12):
        assert (reply.content[0].text, reply.stop_reason) == (expected, "max_tokens")
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        assert reply.usage.output_tokens == 12
    stop = expected[5:7]
    for reply in both_messages(
        client, model="one", messages=CHAT, max_tokens=12, stop_sequences=[stop]
    ):
        assert reply.content[0].text == expected[: expected.index(stop)]
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)


def test_a_response_with_reasoning_and_calls(server):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    for reply in both_responses(responses(server, "/tools"), model="base", input=CHAT, tools=tools):
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text) == ("Hmm", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS


def test_a_message_with_reasoning_and_calls_and_its_next_turn(server):
    client = messages(server, "/tools")
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in FUNCTIONS]
    asked = {"model": "base", "tools": tools, "max_tokens": 50}
    for reply in both_messages(client, messages=CHAT, **asked):
        thought, text, *calls = reply.content
        assert (thought.thinking, text.text) == ("Hmm", "One moment.")
        assert [(call.name, call.input) for call in calls] == CALLS
        assert reply.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": "sun"}
    more = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    again = client.create(messages=CHAT + more, **asked, **GREEDY)
    assert again.stop_reason == "tool_use"


def test_structured_output(server):
    response = responses(server).parse(
        model="one", input=PROMPT, text_format=Verdict, max_output_tokens=128
    )
    message = messages(server).parse(
        model="one", messages=CHAT, output_format=Verdict, max_tokens=128
    )
    assert isinstance(response.output_parsed, Verdict)
    assert isinstance(message.parsed_output, Verdict)


def test_images(server, sighted):
    folder, processor = sighted
    picture = sight.picture(2)
    ids, _ = sight.answer(sight.load(folder), processor, sight.question(picture, "what is it"))
    expected = processor.tokenizer.decode(ids, skip_special_tokens=True)
    url = sight.data_url(picture)

    parts = [
        {"type": "input_image", "image_url": url},
        {"type": "input_text", "text": "what is it"},
    ]
    asked = {"input": [{"role": "user", "content": parts}], "max_output_tokens": 6}
    assert responses(server, "/sighted").create(**asked, **GREEDY).output_text == expected

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    parts = [{"type": "image", "source": source}, {"type": "text", "text": "what is it"}]
    asked = {"model": "base", "messages": [{"role": "user", "content": parts}], "max_tokens": 6}
    assert messages(server, "/sighted").create(**asked, **GREEDY).content[0].text == expected


def test_errors(server):
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        responses(server).create(input="one", previous_response_id="resp_1")
    asked = {"messages": CHAT, "max_tokens": 1}
    with pytest.raises(anthropic.NotFoundError, match="no adapter named 'nobody'"):
        messages(server).create(model="nobody", **asked)
    with pytest.raises(anthropic.AuthenticationError):
        messages(server, "/guarded", "wrong").create(model="base", **asked)
    assert messages(server, "/guarded", KEY).create(model="base", **asked).usage.output_tokens == 1


def test_a_tool_loop_of_the_agents_sdk(server):
    """This model answers every turn with the same two calls, so `add` ends the loop."""
    cities = []

    @agents.function_tool(strict_mode=False)
    def weather(city: str) -> str:
        cities.append(city)
        return "sun"

    @agents.function_tool(strict_mode=False)
    def add(n: int) -> int:
        return n + 1

    def after_two_turns(context, results):
        return agents.ToolsToFinalOutputResult(len(cities) == 2, results[-1].output)

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{server.url}/tools/v1", api_key="unused")
    agent = agents.Agent(
        name="helper",
        instructions="Be brief.",
        model=agents.OpenAIResponsesModel("base", client),
        model_settings=agents.ModelSettings(temperature=0),
        tools=[weather, add],
        tool_use_behavior=after_two_turns,
    )
    assert str(agents.Runner.run_sync(agent, "hi").final_output) == "3"
    assert cities == ["Köln", "Köln"]
