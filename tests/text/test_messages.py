"""All that a chat says reaches the prompt, whichever shapes its template takes."""

import pytest
from trl import chat_template_utils as shipped

from serve_app import EndpointHandler
from serve_app.errors import RequestError
from serve_app.events import Token, Update
from serve_app.messages import Chat, Tools, text_part
from serve_app.settings.text import TextSettings
from serve_app.text.chat_template import ChatTemplate
from serve_app.text.turns import samples
from serve_app.text.turns.learning import turn_format
from serve_app.text.turns.parser import ChatTurnParser
from tests.support import tiny
from tests.support.hosting import chat
from tests.support.turns import TEMPLATES

FAMILIES = "qwen3 qwen3_vl qwen3_5_think gptoss gemma3 llama3_1 glm4moe deepseekv3".split()


def template_of(source):
    return ChatTemplate(getattr(shipped, f"{source}_chat_template", source), tiny.make_tokenizer())


def says(role, *texts):
    return {"role": role, "content": list(map(text_part, texts))}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "roles",
    [
        "system system user",
        "system user system",
        "system user assistant system user",
        "user system assistant user",
    ],
)
def test_no_system_message_and_no_part_is_lost(family, roles):
    messages = [says(role, f"A{at}.", f"B{at}.") for at, role in enumerate(roles.split())]
    prompt = template_of(family).render(Chat(messages))
    texts = [part["text"] for message in messages for part in message["content"]]
    assert [prompt.count(text) for text in texts] == [1] * len(texts)
    assert "'text'" not in prompt


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])
def test_a_chat_that_the_template_takes_is_left_as_it_is(family):
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    if family == "qwen3":
        messages.append({"role": "system", "content": "c"})
    else:
        messages[1] = says("user", "b", "c")
    source = getattr(shipped, f"{family}_chat_template")
    expected = tiny.make_tokenizer(source).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert template_of(family).render(Chat(messages)) == expected


def test_a_description_is_added_only_where_it_lacks_and_comes_last():
    source = (
        "{% for t in tools or [] %}{{ t.function.description + '' }}{{ t | tojson }}{% endfor %}"
    )
    functions = [{"name": "a", "description": "d"}, {"name": "b"}]
    tools = Tools([{"function": each} for each in functions])
    prompt = template_of(source).render(Chat([says("user", "q")], tools=tools))
    assert prompt.count('{"name": "a", "description": "d"}') == 1
    assert prompt.count('{"name": "b", "description": ""}') == 1


def test_other_keys_go_to_a_template_that_reads_them_and_are_else_refused(base):
    source = "{% for m in messages %}{{ m.mood }}:{{ m.content[0].lang }}{% endfor %}"
    message = {"role": "user", "mood": "calm", "content": [text_part("a") | {"lang": "it"}]}

    def prompt(handler, **more):
        body = {"inputs": [message | more], "return_full_text": True, "max_new_tokens": 1}
        return handler(body)[0]["generated_text"]

    with EndpointHandler(base, chat_template=source) as handler:
        assert prompt(handler).startswith("calm:it")
        with pytest.raises(RequestError, match="does not read the key 'tone'"):
            prompt(handler, tone="dry")
        with pytest.raises(RequestError, match="does not read the key 'max_pixels'"):
            prompt(handler, content=[text_part("a") | {"max_pixels": 1}])
    with EndpointHandler(base, chat_template=source, unknown_keys="ignore") as handler:
        assert prompt(handler, tone="dry").startswith("calm:it")


def turn_template(answer, opening="", thought_is_needed=False):
    """`answer` is Jinja for the assistant's turn, with `t` for its thought and `calls`."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% set t = m.reasoning %}"
        + ("{{ raise_exception('no thought') if not t }}" if thought_is_needed else "")
        + "{% set calls %}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}"
        "</tool_call>{% endfor %}{% endset %}" + answer + "{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + opening + "{% endif %}"
    )


IN_TAGS = "<t>{{ t }}</t>{{ m.content }}{{ calls }}"
CALL = '<tool_call>{"name": "second_tool", "arguments": {}}</tool_call>'
ODD_TEMPLATES = {
    "its prompt ends in an empty thought": (turn_template(IN_TAGS, "<t></t>"), f"Hi{CALL}", ""),
    "it insists on a thought": (turn_template(IN_TAGS, "<t>", True), f"Hm</t>Hi{CALL}", "Hm"),
    "it writes thoughts only beside calls": (
        turn_template("{{ '<t>' ~ t ~ '</t>' if t and calls }}{{ m.content }}{{ calls }}"),
        f"<t>Hm</t>Hi{CALL}",
        "Hm",
    ),
    "it always opens the next turn": (
        turn_template(IN_TAGS).replace("if add_generation_prompt", "if true"),
        f"<t>Hm</t>Hi{CALL}",
        "Hm",
    ),
    "an answer names its recipient": (
        turn_template("{{ 'all\\n' ~ m.content if m.content }}{{ calls }}"),
        f"all\nHi{CALL}",
        "",
    ),
}


@pytest.mark.parametrize(("source", "said", "thought"), ODD_TEMPLATES.values(), ids=ODD_TEMPLATES)
def test_odd_templates_are_learned_rightly(source, said, thought):
    template = template_of(source)
    turns = turn_format(template, None, {}, TextSettings())
    parser = ChatTurnParser(turns, samples.TOOLS, template.render(Chat([says("user", "q")])))
    read = parser.parse(Update("", Token(0, ""), said, finish="eos_token"))
    calls = [call.name for call in read.tool_calls]
    assert (read.reasoning, read.text, calls) == (thought, "Hi", ["second_tool"])


@pytest.mark.parametrize(
    "answer",
    [
        "{{ t ~ '|' if t }}{{ m.content }}{{ calls }}",
        "{{ m.content ~ ' then' if m.content and calls else m.content }}{{ calls }}",
        "{{ m.content }}{{ calls | replace('><', '>and<') }}",
    ],
    ids=["a thought", "text before a call", "two calls"],
)
def test_a_format_is_not_trusted_if_one_kind_of_turn_is_misread(answer):
    assert turn_format(template_of(turn_template(IN_TAGS)), None, {}, TextSettings()).tools
    assert turn_format(template_of(turn_template(answer)), None, {}, TextSettings()).tools is None


def test_reasoning_ends_at_its_budget(tmp_path):
    pieces = ["<think>", "One. ", "Two. ", "Three. ", "</think>", "Done"]
    tiny.save_parrot(tmp_path, pieces, TEMPLATES["hermes"])
    with EndpointHandler(tmp_path) as handler:
        for budget, thought in ((None, "One. Two. Three."), (2, "One.")):
            body = {"messages": [says("user", "q")], "thinking_token_budget": budget}
            message = chat(handler, body)["choices"][0]["message"]
            assert (message["reasoning"], message["content"]) == (thought, "Done")
