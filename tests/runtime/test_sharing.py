"""Who reuses whose prefix. Reuse is what a client could time, so it is what is counted."""

from dataclasses import replace

import pytest

from serve_app.messages import Caller, Chat
from tests.support import tiny
from tests.support.hosting import hosting, request

SECRET = tiny.PROMPTS[1] * 2
OPERATORS = "Answer as the doctor would, in the letter that was sent. " * 4


@pytest.fixture
def host(base):
    with hosting(base, prefix_cache="scoped") as host:
        yield host


def reused(host, *prompts, **caller):
    """How many tokens a request reuses, and its first answer."""
    before = host.gauges()["prefix_tokens_reused"]
    results = host.complete([replace(request(each), caller=Caller(**caller)) for each in prompts])
    return host.gauges()["prefix_tokens_reused"] - before, results[0]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ({}, {}, False),
        ({"user": "ana"}, {}, False),
        ({}, {"user": "ana"}, False),
        ({"user": "ana"}, {"user": "ana"}, True),
        ({"user": "ana"}, {"user": "bo"}, False),
        ({"user": "ana", "cache_key": "k"}, {"user": "bo", "cache_key": "k"}, True),
        ({"cache_key": "k", "cache_salt": "s"}, {"cache_key": "k", "cache_salt": "t"}, False),
        ({"cache_salt": "s"}, {"cache_salt": "s", "user": "bo"}, True),
        ({"cache_salt": "s"}, {"user": "s"}, False),
    ],
)
def test_requests_share_within_their_scope(host, references, first, second, shares):
    reused(host, SECRET, **first)
    drafted = host.gauges()["draft_tokens_accepted"]
    count, result = reused(host, SECRET, **second)
    assert (count > 0) == shares
    assert (host.gauges()["draft_tokens_accepted"] > 2 * drafted) == shares
    assert result.text == references["base"].text(SECRET)


def test_true_shares_all_but_what_is_salted(base):
    with hosting(base, prefix_cache=True) as host:
        reused(host, SECRET, user="ana")
        assert reused(host, SECRET)[0] > 0
        assert reused(host, SECRET, cache_salt="s")[0] == 0


def test_the_rows_of_one_request_share(base):
    with hosting(base, prefix_cache="scoped", batching={"max_running_rows": 1}) as host:
        assert reused(host, SECRET, SECRET)[0] > 0


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"prompt_template": OPERATORS + "{inputs}"}, SECRET),
        ({"system_prompt": OPERATORS}, Chat([user(SECRET)])),
        ({"system_prompt": OPERATORS, "text_as_chat": True}, SECRET),
    ],
)
def test_strangers_share_the_operators_text_and_no_more(base, references, settings, prompt):
    length = len(references["base"].tokenizer.encode(OPERATORS))
    with hosting(base, prefix_cache="scoped", **settings) as host:
        reused(host, prompt)
        assert length - 32 < reused(host, prompt)[0] < length + 32


def test_a_conversation_reuses_its_earlier_turns_with_no_key(host, references):
    messages = [user(SECRET)]
    last_prompt = 0
    for question in ("and then", "why " * 20, "one more"):
        count, result = reused(host, Chat(list(messages)))
        assert count >= last_prompt // 32 * 32
        ids = references["base"].tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert [update.token.id for update in result.updates] == references["base"].tokens(ids)
        last_prompt = result.start.prompt_tokens
        messages += [assistant(result.text), user(question)]


def test_text_that_repeats_a_whole_turn_reuses_it(host):
    _, first = reused(host, SECRET)
    assert reused(host, f"{SECRET}{first.text} and then")[0] > 0
    assert reused(host, f"{SECRET} a guess at the answer")[0] == 0


def test_whoever_guesses_a_first_turn_learns_nothing_of_the_next(host):
    _, hello = reused(host, Chat([user("Hi")]))
    chat = Chat([user("Hi"), assistant(hello.text), user(SECRET)])
    reused(host, chat)
    assert reused(host, chat)[0] <= hello.start.prompt_tokens + len(hello.updates)


def test_a_turn_with_another_answer_is_not_continued(host):
    reused(host, Chat([user(SECRET)]))
    assert reused(host, Chat([user(SECRET), assistant("a guess"), user("so")]))[0] == 0


def test_whoever_guesses_the_words_learns_nothing_of_the_templates_arguments(base):
    template = "{{ note }}" + tiny.CHAT_TEMPLATE
    with hosting(base, prefix_cache="scoped", chat_template=template) as host:
        _, hello = reused(host, Chat([user("Hi")], template_arguments={"note": SECRET + " 1234"}))
        again = [user("Hi"), assistant(hello.text), user("so")]
        assert reused(host, Chat(again, template_arguments={"note": SECRET + " 0000"}))[0] == 0
        assert reused(host, Chat(again, template_arguments={"note": SECRET + " 1234"}))[0] > 0
