"""Write docs/settings.md from the descriptions in serve_app/settings."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from serve_app.settings import sections

OPENING = """\
# Settings

Put these keys under `args` in a Serve config. `EndpointHandler` takes them as keyword arguments,
and the `peft-serve` command as `--set KEY=VALUE`. Most deployments need only a few:

```yaml
args:
  model: ./my-finetune
  num_gpus: 1
  autoscaling: {min_replicas: 1, max_replicas: 4}
```

`null` means the default. A *row* is one prompt and its answer. [API](api.md#defaults) gives the
order in which a request, `generation` and the model's own config apply.

<!-- Written by scripts/settings_reference.py. -->
"""


def render() -> str:
    parts = [OPENING]
    for prefix, model in sections().items():
        parts.append(f"## {prefix.rstrip('.') or 'Top level'}\n")
        fields = model.model_fields.items()
        rows = [_row(name, field) for name, field in fields if f"{name}." not in sections()]
        parts.append("| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows))
    return "\n".join(parts)


def _row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    meaning = " ".join((field.description or "").split())
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [c for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    if len(choices) > 1:
        meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return f"| `{name}` | {default.replace(chr(34), '')} | {meaning} |\n"


if __name__ == "__main__":
    (Path(__file__).parent.parent / "docs" / "settings.md").write_text(render())
