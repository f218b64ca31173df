"""The code on the manual's page of recipes."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()


def blocks(title, language, replacing=None):
    """A recipe's blocks of one language. Each key of `replacing` must be in one of them."""
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    text = "\0".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))
    for shown, used in (replacing or {}).items():
        assert shown in text, shown
        text = text.replace(shown, str(used))
    return text.split("\0")
