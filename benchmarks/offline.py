"""Time `peft-serve eval` beside a loop of PEFT's `generate`, and `batch` beside the server."""

import json
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import clients, servers
from benchmarks.fixtures import DEFAULT_MODEL, OUTPUT, adapter_folder, apart
from benchmarks.record import Figures
from benchmarks.workloads import WORKLOADS, Task, loras
from serve_app.files.sources import DEMO_FOLDER
from tests.support.ray_server import BIN

_CHECKPOINTS = [f"checkpoint-{step}" for step in range(1, 9)]
_SPARE_TOKENS = 8  # as `eval` allows


def _command(*arguments: object) -> tuple[float, str]:
    began = time.perf_counter()
    output = subprocess.check_output([BIN / "peft-serve", *map(str, arguments)], text=True)
    return time.perf_counter() - began, output


def _save_rows(file: Path, rows: list[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _write_run(run: Path, count: int) -> list[dict[str, Any]]:
    """Checkpoints on the way to the demo's ticket adapter, and messages that it has not seen."""
    from safetensors.torch import load_file, save_file

    from scripts.train_demo_adapters import as_ticket, make_case

    for step, name in enumerate(_CHECKPOINTS, 1):
        folder = shutil.copytree(DEMO_FOLDER / "ticket", run / name, dirs_exist_ok=True)
        tensors = load_file(DEMO_FOLDER / "ticket" / "adapter_model.safetensors")
        scaled = {n: t * (step / 8 if "lora_B" in n else 1) for n, t in tensors.items()}
        save_file(scaled, folder / "adapter_model.safetensors")
    unseen = random.Random(1)
    turns = ((case.message, as_ticket(case)) for case in (make_case(unseen) for _ in range(count)))
    return [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in turns
    ]


def _peft_loop(run: Path, rows: list[dict[str, Any]], batch_size: int) -> list[float]:
    """Each checkpoint's exact match, as a training script would find it."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL)
    model = PeftModel.from_pretrained(base, run / _CHECKPOINTS[0])
    matches = []
    for name in _CHECKPOINTS:
        model.load_adapter(run / name, name)
        model.set_adapter(name)
        right = 0
        for start in range(0, len(rows), batch_size):
            chats = [row["messages"] for row in rows[start : start + batch_size]]
            wanted = [chat[-1]["content"] for chat in chats]
            inputs = tokenizer.apply_chat_template(
                [chat[:-1] for chat in chats],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            )
            most = max(map(len, tokenizer(wanted).input_ids)) + _SPARE_TOKENS
            ids = model.generate(**inputs, max_new_tokens=most, do_sample=False)
            texts = tokenizer.decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            right += sum(text.strip() == each for text, each in zip(texts, wanted, strict=True))
        matches.append(right / len(rows))
    return matches


def evaluate(count: int = 32) -> Iterator[Figures]:
    """Whole programs, start-up included. `eval` also scores the base, and finds every loss."""
    run = OUTPUT / "ticket-run"
    rows = apart(_write_run, run, count)
    data = _save_rows(OUTPUT / "held-out.jsonl", rows)
    seconds, output = _command("eval", run, "--data", data, "--exact-match", "--json")
    matches = [each["exact_match"] for each in json.loads(output)["results"][1:]]
    figures = {"eval": {"seconds": round(seconds, 1), "exact_match": matches}}
    for batch_size in (1, 16):
        began = time.perf_counter()
        matches = apart(_peft_loop, run, rows, batch_size)
        seconds = round(time.perf_counter() - began, 1)
        figures[f"peft, {batch_size} a call"] = {"seconds": seconds, "exact_match": matches}
    yield figures


def _batch_seconds(settings: dict[str, Any], tasks: list[Task]) -> float:
    same = {"ignore_eos": True, "do_sample": False}
    rows = [
        {"inputs": t.prompt, "model": t.adapter, "max_new_tokens": t.new_tokens, **same}
        for t in tasks
    ]
    data = _save_rows(OUTPUT / "in.jsonl", rows)
    output = OUTPUT / "out.jsonl"
    output.unlink(missing_ok=True)
    flags = [f"--adapter={name}={path}" for name, path in settings["adapters"].items()]
    flags += [f"--set={key}={settings[key]}" for key in ("dtype", "speculation")]
    seconds = _command("batch", settings["model"], "--data", data, "--output", output, *flags)[0]
    if output.read_text().count('"generated_text"') != len(rows):
        raise RuntimeError(f"{output} lacks answers")
    return seconds


def batch(count: int = 128) -> Iterator[Figures]:
    """Tokens per second on `mixed`. Neither side's start-up counts."""
    adapters = adapter_folder(DEFAULT_MODEL)
    workload = replace(WORKLOADS["mixed"], requests=count)
    settings = servers.with_named_adapters(servers.our_settings(DEFAULT_MODEL, adapters), loras(8))
    # The least of three, since a slow start would flatter what is left after it.
    start_up = min(_batch_seconds(settings, [Task("a0", "warm up", 1)]) for _ in range(3))
    tasks = workload.tasks(0)
    seconds = _batch_seconds(settings, tasks) - start_up
    figures = {"start-up, s": start_up, "batch": sum(t.new_tokens for t in tasks) / seconds}
    with servers.peft_serve(settings) as server:
        for many in (16, 64):
            measured = clients.over_http(server.url, replace(workload, clients=many), many)
            figures[f"server, {many} clients"] = measured["tokens_per_s"]
    yield figures
