"""Drafts save steps, and change no token."""

from functools import partial

import pytest

from serve_app.engine.continuous.drafts import AnswerHistory, Drafter
from serve_app.messages import Grammar
from tests.support import tiny
from tests.support.hosting import GPUS, hosting, request, seeded, tokens

PROMPT = tiny.PROMPTS[2]
LONG = {"count": 60, "ignore_eos": True}


def drafts(host):
    load = host.gauges()
    return load["draft_tokens"], load["draft_tokens_accepted"]


@pytest.mark.parametrize("name", ["base", "dora"])
def test_an_earlier_answer_drafts_the_next_one(base, adapters, references, name):
    expected = references[name].tokens(PROMPT, 60, eos_token_id=None)
    with hosting(base, adapters=adapters) as host:
        assert tokens(host, request(PROMPT, name, **LONG)) == [expected]
        before = drafts(host)[1]
        assert tokens(host, request(PROMPT, name, **LONG)) == [expected]
        assert drafts(host)[1] - before > 30
        assert host.gauges()["kv_tokens_used"] == 0


def test_a_seed_gives_the_same_text_with_right_and_wrong_drafts(base, references):
    options = {"temperature": 0.3, "top_p": 0.9, "repetition_penalty": 1.05}
    draw = partial(references["base"].tokens, PROMPT, 60, do_sample=True, eos_token_id=None)
    with hosting(base) as host, hosting(base, speculation=False) as without_drafts:
        for seed in (1, 1, 2, 3, 2):
            row = request(PROMPT, seed=seed, **LONG, **options)
            assert tokens(host, row) == [seeded(without_drafts, row, partial(draw, **options))]
        drafted, accepted = drafts(host)
    assert drafted > accepted > 30


def test_an_answer_ends_inside_a_draft_where_it_would_without_one(base):
    with hosting(base) as host:
        [whole] = tokens(host, request(PROMPT, **LONG))
        for end in range(20, 28):
            cut = whole[: whole.index(whole[end]) + 1]
            assert tokens(host, request(PROMPT, stop_token_ids=[whole[end]], **LONG)) == [cut]
            assert tokens(host, request(PROMPT, count=end, ignore_eos=True)) == [whole[:end]]


def test_a_grammar_drafts_what_it_forces(base):
    row = request(PROMPT, count=60, grammar=Grammar("regex", "[ab]#%&#%&#%&#%&[cd]"))
    answers = {}
    for speculation in (True, False):
        with hosting(base, speculation=speculation, prefix_cache=False) as host:
            answers[speculation] = tokens(host, row), drafts(host)[1]
    assert answers[True][0] == answers[False][0]
    assert (answers[True][1] > 6, answers[False][1]) == (True, 0)


def test_answers_are_shared_only_within_an_adapter_and_with_the_prefix_cache(base, adapters):
    def second_answers_drafts(first, **settings):
        with hosting(base, adapters=adapters, **settings) as host:
            if first:
                tokens(host, request(PROMPT, first, **LONG))
            before = drafts(host)[0]
            tokens(host, request(PROMPT, "one", **LONG))
            return drafts(host)[0] - before

    alone = second_answers_drafts(None)
    assert second_answers_drafts("one", prefix_cache=False) == second_answers_drafts("two") == alone
    assert second_answers_drafts("one") > alone


def test_a_full_batch_gets_no_drafts(base):
    with hosting(base) as host:
        for _ in range(2):
            tokens(host, *(request(PROMPT, **LONG) for _ in range(33 if GPUS else 9)))
        assert drafts(host) == (0, 0)


def test_a_row_drafts_from_its_prompt():
    drafter = Drafter([4, 5, 6, 7, 8, 9, 1, 4, 5], AnswerHistory(), is_sampled=False)
    drafter.accept([6])
    assert drafter.propose(2) == [7, 8]


def test_drafting_stops_while_it_is_refused_and_resumes_when_it_would_be_right():
    history = AnswerHistory()

    def try_once(truth):
        drafter = Drafter([4, 5, 6, 7, 4, 5], history, is_sampled=False)
        drafter.accept([6])
        draft = drafter.propose(1)
        drafter.accept([truth])
        return draft

    refused = [try_once(9) for _ in range(20)]
    assert (refused[0], refused[-1]) == ([7], [])
    assert [try_once(7) for _ in range(20)][-1] == [7]


def test_the_history_forgets_its_oldest_answers():
    history = AnswerHistory()

    def answer(tokens):
        drafter = Drafter([1], history, False)
        drafter.accept(tokens)
        drafter.close()

    def guess():
        drafter = Drafter([1], history, False)
        drafter.accept([5, 6, 7])
        return drafter.propose(1)

    answer([5, 6, 7, 8])
    assert guess() == [8]
    for _ in range(100):
        answer([9] * 1000)
    assert guess() == []
