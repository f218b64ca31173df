"""The manual's links lead somewhere, and its commands run."""

import re
import shlex
from contextlib import chdir
from pathlib import Path

import pytest
from typer.testing import CliRunner

from serve_app.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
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
