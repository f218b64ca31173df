"""The code on the manual's page of recipes."""

import re

from tests.support import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text()


def blocks(title, language, replacing=None):
    """A recipe's blocks of one language. Each key of `replacing` must be in one of them."""
    section = PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]
    text = "\0".join(re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL))
    if replacing:
        assert [shown for shown in replacing if shown not in text] == []
        text = re.sub("|".join(map(re.escape, replacing)), lambda m: str(replacing[m[0]]), text)
    return text.split("\0")
