"""Tell which files of a folder are weights, and what the others may hold."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from serve_app.errors import LoadError, listed
from serve_app.files.sources import optional_json, read_json
from serve_app.findings import Code, Finding

Kind = Literal["adapter", "full"]

CONFIG_FILE: dict[Kind, str] = {"adapter": "adapter_config.json", "full": "config.json"}
MLX_WEIGHTS = "adapters.safetensors"
INDEX_FILES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
IS_A_REWARD_MODEL = (
    "A value head scores text, and is not served. If this was trained as a reward model, what it "
    "generates means nothing: train it with task_type SEQ_CLS to serve its scores."
)
_SHARD = r".*-\d+-of-\d+"
_PATTERNS: dict[Kind, tuple[str, ...]] = {  # the preferred first
    "adapter": (r"adapter_model\.safetensors", r"adapter_model\.bin", re.escape(MLX_WEIGHTS)),
    "full": (rf"(model|{_SHARD})\.safetensors", rf"(pytorch_model|{_SHARD})\.bin"),
}
# A trainer's own state, and other programs' copies of the same weights.
_HARMLESS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict|training_args"
    r"|recipe_state|pytorch_model_fsdp|consolidated|openvino_|tokenizer|\d+_adapters|\.).*"
)


def weights_by_kind(names: list[str]) -> dict[Kind, list[str]]:
    found: dict[Kind, list[str]] = {}
    for kind, patterns in _PATTERNS.items():
        for pattern in patterns:
            matches = [name for name in names if re.fullmatch(pattern, name)]
            if matches:
                found.setdefault(kind, matches)
    return found


def indexed_shards(folder: Path, names: list[str]) -> list[str]:
    """Those of a full model's files that make up the model.

    Saving one file deletes older shards, but saving shards leaves an older single file. So where
    there are both, the shards are the model.
    """
    single = [name for name in names if not re.match(_SHARD, name)]
    if single == names:
        return names
    index = folder / INDEX_FILES[names[0].endswith(".bin")]
    if not index.is_file():
        if single:
            return single
        raise LoadError(f"{folder} has weight shards but no {index.name}. Copy it again.")
    shards = set(read_json(index).get("weight_map", {}).values())
    missing = shards - set(names)
    if missing and single:
        return single
    if missing:
        raise LoadError(
            f"{folder} lacks the shards {listed(missing)}, which its {index.name} names. "
            "Copy it again."
        )
    return sorted(shards) or names


def unused_file_findings(
    folder: Path, shown_as: str, names: list[str], used: list[str]
) -> Iterator[Finding]:
    """For each weight file among `names` that may hold something that `used` does not."""
    used_stems = {_stem(name) for name in used}
    for name in names:
        if not name.endswith(WEIGHT_SUFFIXES) or name in used or _HARMLESS.fullmatch(name):
            continue
        has = f"{shown_as} has {name}, which is not loaded."
        if name == "model.safetensors" and _stem(name) in used_stems:
            yield Finding(Code.STALE_FILE, f"{has} Its shards are newer, and are served.")
        elif _stem(name) in used_stems or is_trainer_state(folder / name):
            continue
        elif not re.search("v_head|value_head", name):
            remedy = (
                "If training changed what it holds, merge it into the model; else move it away."
            )
            yield Finding(Code.UNUSED_WEIGHTS, f"{has} {remedy}")
        elif not _was_trained_on_rewards(folder):
            yield Finding(Code.VALUE_HEAD, f"{has} {IS_A_REWARD_MODEL}")


def _stem(name: str) -> str:
    """The same for a model's shards, its other formats and its other precisions."""
    return re.sub(r"^pytorch_|(\.(fp16|bf16|fp32|safetensors))?(-\d+-of-\d+)?\.\w+$", "", name)


def is_trainer_state(file: Path) -> bool:
    """TRL's PPO saves its critic as pytorch_model.bin, and an old Trainer the whole PEFT model."""
    if file.name != "pytorch_model.bin" or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        listing = b"".join(archive.read(n) for n in archive.namelist() if n.endswith("data.pkl"))
    names = re.findall(rb"[\w.]+\.weight", listing)
    return bool(names) and all(b"v_head." in name or b"base_model." in name for name in names)


def _was_trained_on_rewards(folder: Path) -> bool:
    """LLaMA-Factory saves a value head for a policy too. Only a policy's log has rewards in it."""
    run = folder.parent if folder.name.startswith("checkpoint-") else folder
    states = (optional_json(place / "trainer_state.json") for place in (folder, run))
    return any("reward" in entry for state in states for entry in state.get("log_history") or ())
