"""A short request is not held up by a large one. Time is counted in steps."""

import pytest

from serve_app.adapters.peft.lowering import whole_model
from serve_app.engine.assembly import plain_kernels
from serve_app.engine.options import EngineOptions
from serve_app.engine.padded.call import hand_over_decoding
from serve_app.engine.padded.engine import PaddedEngine
from tests.support import tiny
from tests.support.bare import adapter_of, make_row, unchecked


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(num_hidden_layers=1)


def continuous(model, **options):
    return unchecked(model, EngineOptions(512, **options), plain_kernels)


def padded():
    return PaddedEngine(EngineOptions(512, max_adapters=1, max_padded_rows=4), 512)


def rows(adapter, count, length, new_tokens, request_id):
    made = [make_row(adapter, [9 + i, *[5] * length], new_tokens) for i in range(count)]
    for row in made:
        row.request_id = request_id
    return made


def steps_until_each_ends(engine, *requests):
    """Each request arrives three steps after the one before."""
    ends, step = {}, 0
    while len(ends) < len(requests):
        if step % 3 == 0 and step // 3 < len(requests):
            for row in requests[step // 3]:
                engine.add(row)
        engine.step()
        step += 1
        for index, each in enumerate(requests):
            if all(row.finished for row in each):
                ends.setdefault(index, step - 3 * index)
    return [ends[index] for index in range(len(requests))]


@pytest.mark.parametrize(
    ("options", "count", "length", "new_tokens"),
    [
        ({"max_rows": 8}, 32, 3, 40),
        ({"kv_tokens": 512}, 32, 20, 40),
        ({"step_tokens": 16}, 1, 480, 2),
    ],
    ids=["rows", "KV blocks", "prompt tokens"],
)
def test_beside_a_request_that_takes_all_the(model, options, count, length, new_tokens):
    base = adapter_of(model, model)
    large, short = rows(base, count, length, new_tokens, "large"), rows(base, 1, 3, 4, "short")
    assert steps_until_each_ends(continuous(model, **options), large, short)[1] == 4
    for row in (large[0], large[-1], *short):
        assert row.task.answer == tiny.generate(
            model, row.prompt, len(row.task.answer), eos_token_id=None
        )


@pytest.fixture(scope="module")
def loras(model):
    trained = (tiny.trained(tiny.make_model(num_hidden_layers=1), tiny.lora(), s) for s in (1, 2))
    return [adapter_of(each, model) for each in trained]


def test_behind_a_row_that_waits_for_an_adapters_place(model, loras):
    one, two = loras
    requests = rows(one, 1, 3, 60, "long"), rows(two, 1, 3, 4, "waits"), rows(one, 1, 3, 4, "short")
    long, waits, short = steps_until_each_ends(continuous(model, max_adapters=1), *requests)
    assert long == 60
    assert waits > 55
    assert short == 4


def test_that_row_is_not_overtaken_for_ever(model, loras):
    one, two = loras
    stream = [rows(one, 1, 3, 5, str(index)) for index in range(90)]
    requests = stream[0], rows(two, 1, 3, 2, "waits"), *stream[1:]
    assert steps_until_each_ends(continuous(model, max_adapters=1), *requests)[1] < 3 * 70


def test_beside_a_long_padded_answer(base):

    reference = tiny.Reference(base)
    model = tiny.load_model(base)
    hand_over_decoding(model)
    adapter = whole_model(model, "base")
    large, short = rows(adapter, 6, 3, 40, "large"), rows(adapter, 1, 3, 4, "short")
    assert steps_until_each_ends(padded(), large, short)[1] == 4
    for row in (*large, *short):
        assert row.task.answer == reference.tokens(
            row.prompt, len(row.task.answer), eos_token_id=None
        )


def test_no_row_gives_way_unless_that_makes_enough_room(model):
    base, engine = adapter_of(model, model), continuous(model, kv_tokens=512, prefix_cache=False)
    large, wide, runs = rows(base, 4, 70, 20, "large"), rows(base, 1, 450, 1, "wide"), []
    run = engine.runner.run
    engine.runner.run = lambda chunks, named: (
        runs.extend(c.start for c in chunks) or run(chunks, named)
    )
    steps_until_each_ends(engine, large, wide)
    assert runs.count(0) == 5


def test_overlapping_padded_calls_do_not_keep_another_adapter_out(base):
    model = tiny.load_model(base)
    hand_over_decoding(model)
    one, two = whole_model(model, "one"), whole_model(model, "two")
    stream = [rows(one, 1, 3, 7, str(index)) for index in range(40)]
    requests = stream[0], rows(two, 1, 3, 2, "waits"), *stream[1:]
    assert steps_until_each_ends(padded(), *requests)[1] < 3 * 22


def single_rows(adapter, count, new_tokens, **owner):
    """Each is a request of its own."""
    made = [rows(adapter, 1, 3, new_tokens, f"{owner} {n}")[0] for n in range(count)]
    for row in made:
        vars(row).update(owner)
    return made


@pytest.mark.parametrize("owner", [{"key": "other"}, {"priority": -1}], ids=str)
def test_another_key_or_a_higher_priority_takes_a_place_from_many_requests(model, owner):
    base = adapter_of(model, model)
    many = single_rows(base, 24, 40)
    [usual] = steps_until_each_ends(continuous(model, max_rows=4), single_rows(base, 1, 4))
    ends = steps_until_each_ends(
        continuous(model, max_rows=4), many, single_rows(base, 1, 4, **owner)
    )
    assert ends[1] == usual
    expected = tiny.generate(model, many[0].prompt, 40, eos_token_id=None)
    assert [row.task.answer for row in many] == [expected] * 24


@pytest.mark.parametrize("owner", [{"key": "other"}, {"priority": -1}], ids=str)
def test_they_pass_the_rows_that_wait_for_the_padded_engine(model, owner):
    hand_over_decoding(model)
    base = whole_model(model, "base")
    many, late = steps_until_each_ends(
        padded(), single_rows(base, 64, 8), single_rows(base, 1, 4, **owner)
    )
    assert late < many / 2


def test_a_lower_priority_does_not_starve(model):
    base = adapter_of(model, model)
    urgent = single_rows(base, 300, 2)
    ends = steps_until_each_ends(
        continuous(model, max_rows=2), urgent, single_rows(base, 1, 10, priority=1)
    )
    assert ends[0] / 6 < ends[1] < ends[0] / 3


def test_bulk_work_sits_out_one_step_for_a_new_request_but_never_two(model):
    engine = continuous(model)
    base = adapter_of(model, model)
    bulk, few = rows(base, 5, 3, 40, "bulk"), rows(base, 4, 3, 40, "few")
    for row in (*bulk, *few):
        engine.add(row)
    engine.step()
    lengths = []
    for number in range(4):
        engine.add(new := rows(base, 1, 3, 2, f"new {number}")[0])
        engine.step()
        lengths.append([len(row.task.answer) for row in (bulk[0], few[0], new)])
    assert lengths == [[1, 2, 1], [2, 3, 1], [2, 4, 1], [3, 5, 1]]
