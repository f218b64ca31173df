"""The playground: one page that holds its style and its scripts, and loads nothing else."""

from importlib.resources import files
from string import Template

POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_SCRIPTS = ("requests.js", "views.js", "tasks.js", "cards.js", "fields.js", "form.js")


def page() -> str:
    script = "\n".join(map(_read, _SCRIPTS))
    return Template(_read("page.html")).substitute(style=_read("page.css"), script=script)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
