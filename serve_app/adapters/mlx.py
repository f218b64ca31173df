"""Read an adapter of MLX-LM as if PEFT had saved it."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from serve_app.errors import LoadError, listed

_TERM = re.compile(r"(.+)\.lora_([ab])")


def from_mlx(
    values: dict[str, Any], tensors: dict[str, Tensor], folder: Path
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """MLX adds scale * x @ lora_a @ lora_b."""
    terms = {
        name: match
        for name, t in tensors.items()
        if t.ndim == 2 and (match := _TERM.fullmatch(name))
    }
    scale = (values.get("lora_parameters") or {}).get("scale")
    others = tensors.keys() - terms.keys() | {name for name in terms if "embed" in name}
    if others or not isinstance(scale, int | float):
        cause = f"it holds {listed(others, 3)}" if others else "its config has no scale"
        raise LoadError(
            f"{folder} is in MLX's format, and is more than a LoRA on linear layers: {cause}. "
            "Merge it with `mlx_lm.fuse --dequantize`, and serve the result."
        )
    renamed = {
        f"{m[1]}.lora_{m[2].upper()}.weight": tensors[n].T.contiguous() for n, m in terms.items()
    }
    rank = min(next(iter(renamed.values())).shape)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": scale * rank}
    config["target_modules"] = sorted({match[1] for match in terms.values()})
    return config | {"base_model_name_or_path": values.get("model")}, renamed
