import json
import re
from functools import partial
from itertools import product

import jsonschema
import pytest
import torch
import transformers as hf

from serve_app.engine.assembly import cpu_kernels, plain_kernels
from serve_app.engine.tasks.sampling import Sampler, choose
from serve_app.errors import RequestError
from serve_app.messages import Grammar, Options
from tests.support import tiny
from tests.support.hosting import Watcher, request, seeded, tokens

PROMPT = tiny.PROMPTS[2]
SAMPLED = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 5},
    {"top_p": 0.6, "top_k": 0},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.3},
    {"typical_p": 0.5},
    {"min_p": 0.2, "top_k": 0},
    {"temperature": 2.0, "no_repeat_ngram_size": 1},
]


def test_seeded_rows_in_one_batch_draw_what_transformers_draws_alone(host, references):
    rows = [request(PROMPT, "one", 20, seed=seed, **o) for seed, o in enumerate(SAMPLED)]
    draw = partial(references["one"].tokens, PROMPT, 20, do_sample=True)
    expected = [seeded(host, row, partial(draw, **o)) for row, o in zip(rows, SAMPLED, strict=True)]
    assert tokens(host, *rows) == expected
    assert tokens(host, rows[3]) == [expected[3]]


def test_unseeded_rows_differ_and_report_a_seed_that_repeats_them(host):
    first, second = host.complete([request(PROMPT, temperature=2, ignore_eos=True) for _ in "ab"])
    again = request(PROMPT, temperature=2, ignore_eos=True, seed=first.start.seed)
    assert host.complete([again])[0].text == first.text != second.text


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "do_sample": True},
        {"temperature": 2, "do_sample": False},
        {"top_p": 1e-50},
    ],
)
def test_greedy_wins(host, references, options):
    assert tokens(host, request(PROMPT, **options)) == [references["base"].tokens(PROMPT)]


def test_eos_min_new_tokens_and_ignore_eos(host):
    ends = {"logit_bias": {2: 100}}
    rows = [{}, {"min_new_tokens": 4}, {"ignore_eos": True}]
    results = host.complete([request(PROMPT, count=8, **ends, **row) for row in rows])
    assert [(len(r.updates), r.finish) for r in results] == [
        (1, "eos_token"),
        (5, "eos_token"),
        (8, "length"),
    ]


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-1, -1)])
def test_openai_penalties(host, references, frequency, presence):
    reference, answer = references["base"], []
    for _ in range(25):
        ids = torch.tensor([reference.tokenizer.encode(PROMPT) + answer])
        logits = reference.model(ids).logits[0, -1].detach()
        for token in set(answer):
            logits[token] -= frequency * answer.count(token) + presence
        answer.append(int(logits.argmax()))
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "ignore_eos": True}
    assert tokens(host, request(PROMPT, count=25, **options)) == [answer]


def test_logprobs(host, references):
    reference = references["two"]
    logits = reference.model(torch.tensor([reference.tokenizer.encode(PROMPT)])).logits[0, -1]
    best = logits.log_softmax(-1).topk(3)
    rows = [request(PROMPT, "two", 1, top_logprobs=count) for count in (3, 0, None)]
    three, zero, unasked = (result.updates[0].token for result in host.complete(rows))
    assert [token.id for token in three.alternatives] == best.indices.tolist()
    assert [t.logprob for t in three.alternatives] == pytest.approx(best.values.tolist(), abs=1e-4)
    assert (zero.logprob, zero.alternatives) == (pytest.approx(three.logprob, abs=1e-4), [])
    assert unasked.logprob is None


def test_each_row_has_its_own_stop_string(host, references):
    whole = references["one"].text(PROMPT, 40, eos_token_id=None)
    stop = re.findall(r"[a-z ]{2}", whole)[-1]
    options = {"count": 40, "ignore_eos": True, "adapter": "one"}
    cut, kept, free = host.complete(
        [
            request(PROMPT, stop=[stop], **options),
            request(PROMPT, stop=[stop], keep_stop_text=True, **options),
            request(PROMPT, **options),
        ]
    )
    before = whole[: whole.index(stop)]
    assert (cut.text, kept.text, free.text) == (before, before + stop, whole)
    assert (cut.finish, free.finish) == ("stop_sequence", "length")


def test_constrained_rows_share_a_batch_with_free_ones(host, references):
    properties = {"size": {"enum": ["S", "XL"]}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    rows = [
        request(PROMPT, "one", 60, grammar=Grammar("json", json.dumps(schema)), temperature=1),
        request(PROMPT, "dora", 60, grammar=Grammar("regex", r"[0-9]{3}-(é|ü)")),
        request(PROMPT, "two"),
    ]
    as_json, as_regex, free = host.complete(rows)
    jsonschema.validate(json.loads(as_json.text), schema)
    assert re.fullmatch(r"[0-9]{3}-(é|ü)", as_regex.text)
    assert as_json.finish == as_regex.finish == "eos_token"
    assert free.text == references["two"].text(PROMPT)


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("regex", "(unclosed"),
        Grammar("json", "{not json"),
        Grammar("json", '{"type": "nonsense"}'),
        Grammar("json", '{"$ref": "#/nowhere"}'),
        Grammar("json", '{"type": "array", "minItems": 3, "maxItems": 2}'),
    ],
)
def test_a_bad_grammar_fails_its_own_row(host, references, grammar):
    watcher, bad, good = Watcher(host), request(PROMPT, grammar=grammar), request(PROMPT)
    watcher.submit(bad, good)
    error = watcher.outcome(bad)
    assert isinstance(error, RequestError)
    assert error.message.startswith("grammar: the")
    assert watcher.outcome(good) == references["base"].tokens(PROMPT)


def test_an_answer_has_128_tokens_where_nothing_sets_a_length(host):
    [answer] = tokens(host, request(PROMPT, count=None, ignore_eos=True))
    assert len(answer) == 128


@pytest.mark.parametrize("make_kernels", [plain_kernels, cpu_kernels])
def test_a_wide_batch_draws_what_transformers_filters_and_multinomial_draw(make_kernels):
    kernels, random = make_kernels(tiny.make_model()), torch.Generator().manual_seed(0)
    settings = list(product([0.4, 1.3], [0.05, 0.9, 1], [0, 0.01], [0, 40]))
    samplers, generators = [], []
    for row, (temperature, top_p, min_p, top_k) in enumerate(settings):
        how = {"temperature": temperature, "top_p": top_p, "min_p": min_p, "top_k": top_k}
        samplers.append(Sampler(Options(do_sample=True, seed=2**40 + row, **how), [], 5003))
        generators.append(torch.Generator().manual_seed(2**40 + row))
    for _ in range(8):
        logits = 2 * torch.randn(len(settings), 5003, generator=random)
        for row, choice in enumerate(choose(samplers, logits, kernels).read()):
            temperature, top_p, min_p, top_k = settings[row]
            scores = hf.TopKLogitsWarper(top_k or 5003)(None, logits[row, None] / temperature)
            scores = hf.MinPLogitsWarper(min_p)(None, hf.TopPLogitsWarper(top_p)(None, scores))
            assert choice.token == torch.multinomial(
                scores.softmax(-1), 1, generator=generators[row]
            )
            samplers[row].accept(choice)
