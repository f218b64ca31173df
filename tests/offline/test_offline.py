"""`peft-serve eval` and `peft-serve batch`."""

import fcntl
import json
import math
import shutil
import statistics

import pytest
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.offline.bulk import complete_in_order
from tests.support import tiny
from tests.support.hosting import hosting, request

PROMPTS = [*tiny.PROMPTS, "the sea"]


def invoke(*arguments):
    options = ["--dtype=float32", "--set=num_gpus=0"]
    return CliRunner().invoke(app, [*map(str, arguments), *options], catch_exceptions=False)


def save(path, rows):
    """As Notepad would, with blank lines."""
    lines = (row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory, adapters):
    folder = tmp_path_factory.mktemp("run")
    for name, place in {"one": "checkpoint-20", "two": "checkpoint-100", "dora": ""}.items():
        shutil.copytree(adapters[name], folder / place, dirs_exist_ok=True)
    (folder / "checkpoint-120").mkdir()
    (folder / "checkpoint-120" / "rng_state.pth").write_text("still being saved")
    return folder


def test_eval_gives_pefts_losses_and_paired_intervals(tmp_path, run, references):
    tokenizer, chat = references["base"].tokenizer, [{"role": "user", "content": "the river"}]
    whole = [*chat, {"role": "assistant", "content": "runs"}]
    rows = [
        {"text": "the sea", "weight": math.nan},
        {"prompt": "the", "completion": " river"},
        {"messages": whole},
    ]
    rows.append({"prompt": chat, "completion": whole[1:]})
    template = {"return_dict": False, "add_generation_prompt": True}
    given = len(tokenizer.apply_chat_template(chat, **template))
    spans = [
        (tokenizer.encode("the sea"), 1),
        (tokenizer.encode("the river"), len(tokenizer.encode("the"))),
    ]
    spans += [(tokenizer.apply_chat_template(whole, return_dict=False), given)] * 2

    result = invoke("eval", run, "--data", save(tmp_path / "rows", rows), "--json")
    scores = json.loads(result.stdout)["results"]
    assert [each["name"] for each in scores] == ["base", "checkpoint-20", "checkpoint-100", "final"]
    assert "checkpoint-120 is left out" in result.stderr
    logprobs = [[each.scores(ids)[n - 1 :] for ids, n in spans] for each in references.values()]
    losses = [-statistics.mean(value for row in own for value in row) for own in logprobs]
    assert [each["loss"] for each in scores] == pytest.approx(losses, abs=1e-4)
    assert [each["is_best"] for each in scores] == [loss == min(losses) for loss in losses]

    best, worst = (losses.index(pick(losses)) for pick in (min, max))
    gap, pairs = losses[worst] - losses[best], zip(logprobs[best], logprobs[worst], strict=True)
    residuals = [sum(good) - sum(bad) - gap * len(good) for good, bad in pairs]
    error = statistics.stdev(residuals) * math.sqrt(len(rows)) / scores[0]["tokens"]
    assert scores[worst]["loss_margin"] == pytest.approx(1.96 * error, rel=0.01)


def test_eval_counts_exact_matches_and_draws(tmp_path):
    parrot = tiny.save_parrot(tmp_path / "parrot", [" yes"])
    adapter = tiny.save_adapter(tmp_path / "adapter", parrot, strength=1e-3)
    rows = [{"prompt": "so?", "completion": text} for text in ("yes\n", " yes", "yes", "yes sir")]
    data, plot = save(tmp_path / "rows", [*rows, {"text": "no answer"}]), tmp_path / "loss.svg"
    table = invoke("eval", adapter, "--data", data, "--exact-match", "--plot", plot).stdout
    assert (table.count("75.0%"), "best" in table, "final" in plot.read_text()) == (2, True, True)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("{'text': 1}", "line 3: This line is not valid JSON"),
        ({"question": "?"}, "line 3: A row needs `text`"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "end with the assistant"),
        ({"text": "Z" * 600}, "Line 3, on base: The prompt has 60"),
    ],
)
def test_eval_names_a_bad_row(tmp_path, adapters, row, cause):
    result = invoke(
        "eval", adapters["one"], "--data", save(tmp_path / "rows", [{"text": "a b"}, row])
    )
    assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr


@pytest.fixture(scope="module")
def answered(tmp_path_factory, adapters):
    """The command, and what it wrote."""
    folder = tmp_path_factory.mktemp("batch")
    rows = [{"inputs": p, "max_new_tokens": 12 - n, "id": n} for n, p in enumerate(PROMPTS)]
    rows += ["{", "[]", '{"inputs": "K\udcf6ln"}', {"inputs": "hi", "adapter_id": "none"}]
    rows += [{"inputs": PROMPTS[:2], "adapter_id": "base", "max_new_tokens": 12, "stream": True}]
    command = ["batch", adapters["one"], "--data", save(folder / "in", rows), "--output"]
    result = invoke(*command, folder / "out", "--set=batching.max_running_rows=2")
    assert (result.exit_code, "10 rows, of which 4 are errors" in result.stderr) == (0, True)
    return command, folder / "out"


def test_batch_answers_in_order_and_a_bad_row_fails_alone(answered, references):
    rows = read(answered[1])
    assert [row["line"] for row in rows] == list(range(1, 20, 2))
    expected = [(n, references["one"].text(p, 12 - n)) for n, p in enumerate(PROMPTS)]
    assert [(row["id"], row["generated_text"]) for row in rows[:5]] == expected
    causes = ["not valid JSON", "one JSON object", "in UTF-8", "no adapter named 'none'"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[5:9], strict=True))
    assert rows[9]["outputs"] == [
        {"generated_text": references["base"].text(p)} for p in PROMPTS[:2]
    ]


@pytest.mark.parametrize(("rows", "extra"), [(0, 4), (3, 0), (6, 30), (10, -1), (10, 0)])
def test_batch_resumes_wherever_it_was_killed(tmp_path, answered, rows, extra):
    whole = answered[1].read_bytes().replace(b'"id": 0', b'"id": 7', rows > 0)  # to see it kept
    cut = sum(map(len, whole.splitlines(keepends=True)[:rows])) + extra
    (tmp_path / "out").write_bytes(whole[:cut])
    assert invoke(*answered[0], tmp_path / "out").exit_code == 0
    assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.parametrize("content", [b"my notes", b'{"line": 1, "input_hash": "0"}\n{"li', b"[]\n"])
def test_batch_leaves_another_file_alone(tmp_path, answered, content):
    (tmp_path / "out").write_bytes(content)
    assert "cannot be resumed" in invoke(*answered[0], tmp_path / "out").stderr
    assert (tmp_path / "out").read_bytes() == content


def test_two_batches_cannot_write_one_file(answered):
    with answered[1].open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another process is writing" in invoke(*answered[0], answered[1]).stderr


def test_a_long_answer_holds_back_a_bounded_number_of_rows(base):
    taken = []
    jobs = (
        (taken.append(n), [request("hi", count=1 if n else 400, ignore_eos=True)])
        for n in range(10**6)
    )
    with hosting(base) as host:
        _, [first] = next(complete_in_order(host, jobs, batch_rows=2))
    assert len(first.updates) == 400
    assert len(taken) <= 32
