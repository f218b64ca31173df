"""`peft-serve eval` and `peft-serve batch`."""

import csv
import fcntl
import gzip
import json
import math
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from serve_app.cli import app
from serve_app.engine.model.runner import Runner
from serve_app.offline.bulk import complete_in_order
from tests.support import tiny
from tests.support.hosting import hosting, request

PROMPTS = [*tiny.PROMPTS, "the sea"]
CHAT = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "Po"}]
FORMAT_1 = Path(__file__).with_name("format_1")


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
        {"text": "the sea", "id": math.nan},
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

    command = ["eval", run, "--data", save(tmp_path / "rows", rows), "--json"]
    assert re.match(
        "checkpoint-120.*broken_checkpoint", json.loads(invoke(*command).stdout)["error"]
    )
    result = invoke(*command, "--set=allow=broken_checkpoint")
    scores = json.loads(result.stdout)["results"]
    assert [each["name"] for each in scores] == ["base", "checkpoint-20", "checkpoint-100", "final"]
    assert "checkpoint-120 cannot be used" in result.stderr
    logprobs = [[each.scores(ids)[n - 1 :] for ids, n in spans] for each in references.values()]
    losses = [-statistics.mean(value for row in own for value in row) for own in logprobs]
    assert [each["loss"] for each in scores] == pytest.approx(losses, abs=1e-4)
    assert [each["is_best"] for each in scores] == [loss == min(losses) for loss in losses]

    best, worst = (losses.index(pick(losses)) for pick in (min, max))
    gap, pairs = losses[worst] - losses[best], zip(logprobs[best], logprobs[worst], strict=True)
    residuals = [sum(good) - sum(bad) - gap * len(good) for good, bad in pairs]
    error = statistics.stdev(residuals) * math.sqrt(len(rows)) / scores[0]["tokens"]
    assert scores[worst]["loss_margin"] == pytest.approx(1.96 * error, rel=0.01)


def test_eval_takes_a_base_with_adapters_and_scores_none_twice(tmp_path, base, adapters):
    data = ["--data", save(tmp_path / "rows", [{"text": "the sea"}]), "--json"]

    def losses(model):
        printed = invoke("eval", model, f"--adapter=a={adapters['one']}", *data).stdout
        return {each["name"]: each["loss"] for each in json.loads(printed)["results"]}

    of_the_run = losses(adapters["one"])
    assert list(of_the_run) == ["base", "final"]
    assert losses(base) == pytest.approx({"base": of_the_run["base"], "a": of_the_run["final"]})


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
        ({"instruction": "a", "output": "b"}, "This one has instruction, output"),
        ({"prompt": "a", "completion": "b", "label": False}, "an answer to avoid"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "`system`"),
        ({"messages": CHAT, "images": ["a.png"]}, "images is not supported"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}, "`weight` of 0"),
        ({"messages": CHAT, "tools": "[{"}, "line 3: tools"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "end with the assistant"),
        ({"text": "Z" * 600}, "Line 3, on base: The prompt is too long: 60"),
    ],
)
def test_eval_names_a_bad_row(tmp_path, adapters, row, cause):
    result = invoke(
        "eval", adapters["one"], "--data", save(tmp_path / "rows", [{"text": "a b"}, row])
    )
    assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr


def evaluated(adapter, data, *options):
    return json.loads(invoke("eval", adapter, "--data", data, "--json", *options).stdout)["results"]


def test_eval_reads_rows_as_trainers_save_them(tmp_path, base):
    """It scores a checkpoint that changes nothing, too."""
    fresh = tiny.save_adapter(tmp_path / "fresh", base, strength=0)
    template = "--set=chat_template={{ mode }}{{ tools | tojson }}" + tiny.CHAT_TEMPLATE
    tool = {"name": "map"}
    plain = {
        "messages": [{"role": "system", "content": "Be brief."}, *CHAT],
        "tools": [{"type": "function", "function": tool}],
    }
    switched = plain | {"chat_template_kwargs": {"mode": "Think."}}
    sharegpt = switched | {"messages": None, "system": "Be brief.", "tools": json.dumps([tool])}
    sharegpt["conversations"] = [
        {"from": "human", "value": "the river"},
        {"from": "gpt", "value": "Po"},
    ]
    (tmp_path / "array.json").write_text(json.dumps([sharegpt], indent=2))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([switched, map(json.dumps, switched.values())])

    def loss(data):
        return evaluated(fresh, data, template, "--set=engine=padded")[-1]["loss"]

    expected = loss(save(tmp_path / "switched", [switched]))
    assert loss(save(tmp_path / "plain", [plain])) != expected
    assert loss(tmp_path / "array.json") == expected
    assert loss(tmp_path / "table.csv") == expected


def test_an_exact_match_leaves_reasoning_out(tmp_path):
    pieces = ["<think>", "\n\n", "</think>", "\n\nPo"]
    template = "{# <think> #}" + tiny.CHAT_TEMPLATE
    parrot = tiny.save_parrot(
        tmp_path / "parrot", pieces, template, special=["<think>", "</think>"]
    )
    adapter = tiny.save_adapter(tmp_path / "adapter", parrot, strength=1e-3)
    answers = ("Po", "<think>Hmm</think>\nPo", "Rhine", "Po river")
    rows = [{"messages": [CHAT[0], CHAT[1] | {"content": answer}]} for answer in answers]
    results = evaluated(adapter, save(tmp_path / "rows", rows), "--exact-match")
    assert results[-1]["exact_match"] == 0.5


@pytest.fixture(scope="module")
def answered(tmp_path_factory, adapters):
    """The command, and what it wrote."""
    folder = tmp_path_factory.mktemp("batch")
    rows = [{"inputs": p, "max_new_tokens": 12 - n, "id": n} for n, p in enumerate(PROMPTS)]
    rows += ["{", "[]", '{"inputs": "K\udcf6ln"}', {"inputs": "hi", "adapter_id": "none"}]
    rows += [{"inputs": PROMPTS[:2], "adapter_id": "base", "max_new_tokens": 12, "stream": True}]
    command = ["batch", adapters["one"], "--data", save(folder / "in", rows), "--output"]
    result = invoke(*command, folder / "out", "--set=batching.max_running_rows=2")
    assert (result.exit_code, "10 rows, of which 4 are errors" in result.stderr) == (1, True)
    return command, folder / "out"


def test_batch_answers_in_order_and_a_bad_row_fails_alone(answered, references):
    rows = read(answered[1])
    assert [row["line"] for row in rows] == list(range(1, 20, 2))
    expected = [(n, references["one"].text(p, 12 - n)) for n, p in enumerate(PROMPTS)]
    assert [(row["id"], row["generated_text"]) for row in rows[:5]] == expected
    causes = ["not valid JSON", "one JSON object", "not UTF-8", "no adapter named 'none'"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[5:9], strict=True))
    assert rows[9]["outputs"] == [
        {"generated_text": references["base"].text(p), "finish_reason": "length"}
        for p in PROMPTS[:2]
    ]


@pytest.mark.parametrize(("rows", "extra"), [(0, 4), (3, 0), (6, 30), (10, -1), (10, 0)])
def test_batch_resumes_wherever_it_was_killed(tmp_path, answered, rows, extra):
    whole = answered[1].read_bytes().replace(b'"id": 0', b'"id": 7', rows > 0)  # to see it kept
    cut = sum(map(len, whole.splitlines(keepends=True)[:rows])) + extra
    (tmp_path / "out").write_bytes(whole[:cut])
    assert "10 rows, of which 4" in invoke(*answered[0], tmp_path / "out").stderr
    assert (tmp_path / "out").read_bytes() == whole


@pytest.mark.parametrize("content", [b"my notes", b'{"line": 1, "input_hash": "0"}\n{"li', b"[]\n"])
def test_batch_leaves_another_file_alone(tmp_path, answered, content):
    (tmp_path / "out").write_bytes(content)
    assert "cannot be resumed" in invoke(*answered[0], tmp_path / "out").stderr
    assert (tmp_path / "out").read_bytes() == content


@pytest.mark.parametrize("rows", [3, 10])
@pytest.mark.parametrize("other", ["adapter", "base", "settings"])
def test_batch_does_not_resume_anothers_answers(tmp_path, answered, adapters, other, rows):
    (_, model, *data), whole = answered
    content = b"".join(whole.read_bytes().splitlines(keepends=True)[:rows])
    (tmp_path / "out").write_bytes(content)
    changed, cause = {
        "adapter": ([adapters["two"]], "answers of version"),
        "base": ([model, "--base-model", tiny.save_model(tmp_path, rms_norm_eps=0.1)], "base"),
        "settings": ([model, "--set=generation.temperature=2"], "other settings"),
    }[other]
    result = invoke("batch", *changed, *data, tmp_path / "out")
    assert result.exit_code == 1
    assert re.search(f"cannot be resumed.*{cause}", result.stderr)
    assert (tmp_path / "out").read_bytes() == content


def test_batch_tries_failed_rows_again(tmp_path, adapters, references, monkeypatch):
    rows = [{"inputs": prompt, "max_new_tokens": 12} for prompt in PROMPTS]
    command = ["batch", adapters["one"], "--data", save(tmp_path / "in", rows), "--output"]
    run = Runner.run

    def with_little_memory(runner, chunks, named):
        if any(chunk.end > 45 for chunk in chunks):
            raise torch.OutOfMemoryError
        return run(runner, chunks, named)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", with_little_memory)
        assert invoke(*command, tmp_path / "out").exit_code == 1
    assert "out of memory" in read(tmp_path / "out")[1]["error"]
    assert invoke(*command, tmp_path / "out").exit_code == 0
    answers = [row["generated_text"] for row in read(tmp_path / "out")]
    assert answers == [references["one"].text(prompt) for prompt in PROMPTS]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in", "out"]


def test_batch_answers_a_failed_row_once_it_is_corrected(tmp_path, adapters, references):
    def run_with(row):
        data = save(tmp_path / "in", [row, {"inputs": PROMPTS[1], "max_new_tokens": 12}])
        invoke("batch", adapters["one"], "--data", data, "--output", tmp_path / "out")
        return read(tmp_path / "out")

    wrong, answered = run_with({"question": PROMPTS[0]})
    assert "inputs" in wrong["error"]
    assert "top_p" in run_with({"inputs": PROMPTS[0], "top_p": 7})[0]["error"]
    corrected, kept = run_with({"inputs": PROMPTS[0], "max_new_tokens": 12})
    assert (corrected["generated_text"], kept) == (references["one"].text(PROMPTS[0]), answered)


@pytest.mark.hub
def test_an_output_of_format_1_resumes_whole_on_smollm2(tmp_path):
    *kept, last = (FORMAT_1 / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out").write_bytes(b"".join(kept) + last[:20])
    files = ["--data", FORMAT_1 / "in.jsonl", "--output", tmp_path / "out", "--set=engine=padded"]
    assert "cannot be resumed" in invoke("batch", "demo:reply", *files).stderr
    result = invoke("batch", "demo:ticket", "--adapter=reply=demo:reply", *files)
    assert "5 rows, of which 1 are errors" in result.stderr
    assert (tmp_path / "out").read_bytes().startswith(b"".join(kept))
    assert read(tmp_path / "out")[-1].items() >= json.loads(last).items()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.json", '\n[\n  {"inputs": "the river", "max_new_tokens": 12}\n]'),
        ("in.csv", 'note,inputs,max_new_tokens,parameters.seed\r\n"a,\nb",the river,12,\r\n'),
        ("in.csv", "note;inputs;max_new_tokens\na, b, c, d;the river;12\n;;\n  \n"),
        ("in.tsv", "prompt\tmax_tokens\nthe river\t12\n"),
        ("in.csv", "Questions, 2026\n\nID;Prompt;Max_Tokens;Answer\n1;the river;12;wet\n"),
        ("in.csv", ",text,parameters.max_tokens\n0,the river,12\n"),
    ],
)
def test_batch_reads_arrays_and_tables(tmp_path, adapters, references, name, content):
    (tmp_path / name).write_text(content)
    invoke("batch", adapters["one"], "--data", tmp_path / name, "--output", tmp_path / "out")
    assert [row["generated_text"] for row in read(tmp_path / "out")] == [
        references["one"].text("the river")
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"inputs": "hi"}\n'.encode("utf-16"), "UTF-16"),
        (gzip.compress(b'{"inputs": "hi"}\n', mtime=0), "compressed"),
        (b'{\n  "inputs": "hi"\n}', "over several lines"),
        (b'[\n{"inputs": "hi"},\n]', "not valid JSON.*line 3"),
    ],
)
def test_a_file_that_has_no_rows_is_refused_once(tmp_path, base, content, cause):
    (tmp_path / "in").write_bytes(content)
    result = invoke("batch", base, "--data", tmp_path / "in", "--output", tmp_path / "out")
    assert result.exit_code == 1
    assert re.search(cause, result.stderr)
    assert not (tmp_path / "out").exists()


def test_a_chat_in_a_table_is_answered_as_a_chat(tmp_path, adapters):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(CHAT[:1])], [str(CHAT[:1])]])
    for data in (tmp_path / "in.csv", save(tmp_path / "in", [{"inputs": CHAT[:1]}])):
        invoke("batch", adapters["one"], "--data", data, "--output", f"{data}.out")
    chat, not_json = read(tmp_path / "in.csv.out")
    assert chat["generated_text"] == read(tmp_path / "in.out")[0]["generated_text"]
    assert "a list of messages" in not_json["error"]


def test_batch_answers_an_openai_batch_file(tmp_path, adapters, references):
    body = {"model": "one", "prompt": "the river", "temperature": 0, "max_tokens": 12}
    call = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}
    data = save(tmp_path / "in", [call])
    for _ in range(2):
        result = invoke("batch", adapters["one"], "--data", data, "--output", tmp_path / "out")
        assert result.exit_code == 0
    [row] = read(tmp_path / "out")
    assert row["custom_id"] == "a"
    assert row["response"]["body"]["choices"][0]["text"] == references["one"].text("the river")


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
