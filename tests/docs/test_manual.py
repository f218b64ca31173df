"""The manual's links lead somewhere, and its commands run."""

import json
import re
import shlex
from contextlib import chdir
from functools import partial
from pathlib import Path

import httpx2
import pytest
import transformers
import yaml
from typer.testing import CliRunner

from benchmarks import report
from serve_app import EndpointHandler
from serve_app.cli import app
from tests.support import ROOT, tiny
from tests.support.recipes import blocks

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_steps_before_a_first_gpu_deployment(tmp_path, adapters):
    (tmp_path / "my-finetune").symlink_to(adapters["one"])
    page = (ROOT / "docs" / "first-gpu.md").read_text()
    page = page.replace("--set num_gpus=1 --set require_gpu=true", "--set num_gpus=0")
    steps = re.findall(r"^peft-serve ((?:check|config) [^>\n]*)(?:> (.*))?", page, re.MULTILINE)
    assert len(steps) == 3
    with chdir(tmp_path):
        for command, file in steps:
            result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
            assert result.exit_code == 0, result.output
            if file:
                Path(file).write_text(result.stdout)
    assert "continuous" in result.output


def test_the_recipe_of_five_tasks(tmp_path, base, adapters, monkeypatch):
    title = "Five tasks on one base"
    encoder = transformers.AutoModel.from_pretrained(base)
    tiny.trained(encoder, tiny.lora(), task="FEATURE_EXTRACTION").save_pretrained(
        tmp_path / "search"
    )
    tiny.save_classifier(tmp_path / "guard", base)
    for name in ("rank", "reward"):
        tiny.save_classifier(tmp_path / name, base, labels=[name])
    paths = {"/models/base": base, "/models/write": adapters["one"], "/models": tmp_path}
    args = yaml.safe_load(blocks(title, "yaml", paths)[0])
    with EndpointHandler(args["model"], adapters=args["adapters"]) as handler:

        def answer(request):
            reply = handler(json.loads(request.content), request.url.path)
            return httpx2.Response(200, json=reply)

        without_ray = partial(httpx2.Client, transport=httpx2.MockTransport(answer))
        monkeypatch.setattr(httpx2, "Client", without_ray)
        exec(blocks(title, "python")[0], found := {})
    assert found["label"] in ("bad", "fine", "good")
    assert found["page"] in found["nearest"]
    assert found["reward"]["data"][0]["labels"] == ["reward"]


def test_the_table_of_speeds_is_that_of_the_record():
    page = report.PAGE.read_text()
    assert report.table(report.latest()) in page, "run python -m benchmarks.report"
