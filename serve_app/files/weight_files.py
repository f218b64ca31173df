"""Tell which files of a folder are weights, and whether they are whole. Needs no torch."""

import json
import logging
import mmap
import re
import zipfile
from pathlib import Path
from typing import Literal

from safetensors import SafetensorError, safe_open

from serve_app.errors import LoadError, listed
from serve_app.files.sources import read_json, refuse_placeholder

logger = logging.getLogger(__name__)

Kind = Literal["adapter", "full"]

CONFIG_FILE: dict[Kind, str] = {"adapter": "adapter_config.json", "full": "config.json"}
MLX_WEIGHTS = "adapters.safetensors"
_INDEX_FILES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
ZERO_3 = (
    "DeepSpeed ZeRO-3 and FSDP save such files unless the weights are gathered first: set "
    "stage3_gather_16bit_weights_on_model_save, or rebuild them with zero_to_fp32.py."
)
_SHARD = r".*-\d+-of-\d+"
_PATTERNS: dict[Kind, tuple[str, ...]] = {  # the preferred first
    "adapter": (r"adapter_model\.safetensors", r"adapter_model\.bin", re.escape(MLX_WEIGHTS)),
    "full": (rf"(model|{_SHARD})\.safetensors", rf"(pytorch_model|{_SHARD})\.bin"),
}
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".npz")
# A trainer's own state, and other programs' copies of the same weights.
_HARMLESS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|sampler|training_args|recipe_state"
    r"|consolidated|openvino_|tokenizer|\d+_adapters|\.).*"
)


class EmptyWeightsError(LoadError):
    """A weight file that holds no tensors."""


def weights_by_kind(names: list[str]) -> dict[Kind, list[str]]:
    found: dict[Kind, list[str]] = {}
    for kind, patterns in _PATTERNS.items():
        for pattern in patterns:
            if matches := [name for name in names if re.fullmatch(pattern, name)]:
                found.setdefault(kind, matches)
    return found


def indexed_shards(folder: Path, names: list[str]) -> list[str]:
    """Those of a full model's files that make up the model.

    Saving one file deletes older shards, but saving shards leaves an older single file. So where
    there are both, the shards are the model.
    """
    if not any(re.match(_SHARD, name) for name in names):
        return names
    index = folder / _INDEX_FILES[names[0].endswith(".bin")]
    single = [name for name in names if not re.match(_SHARD, name)]
    if not index.is_file():
        if single:
            return single
        raise LoadError(f"{folder} has weight shards but no {index.name}. Copy it again.")
    shards = set(read_json(index).get("weight_map", {}).values())
    if missing := shards - set(names):
        if single:
            return single
        raise LoadError(f"{folder} lacks the shards {listed(missing)}. Copy it again.")
    return sorted(shards) or names


def unused_weight_files(names: list[str], used: list[str]) -> list[str]:
    """The weight files among `names` that may hold something that `used` does not."""

    def stem(name: str) -> str:
        return re.sub(r"^pytorch_|(\.safetensors)?(-\d+-of-\d+)?\.\w+$", "", name)

    twins = {stem(name) for name in used if name.endswith(".safetensors")}
    return [
        name
        for name in names
        if name.endswith(WEIGHT_SUFFIXES)
        and name not in used
        and not _HARMLESS.fullmatch(name)
        and not (stem(name) in twins and not name.endswith(".safetensors"))
    ]


def holds_only_a_value_head(file: Path) -> bool:
    """TRL's PPO saves its value head beside an adapter, under the name of a full model."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        listing = b"".join(archive.read(n) for n in archive.namelist() if n.endswith("data.pkl"))
    names = re.findall(rb"[\w.]+\.weight", listing)
    return bool(names) and all(b"v_head" in name for name in names)


def check_weight_file(file: Path, kind: Kind) -> None:
    """Catch damaged files from their headers and their ends, without reading the tensors."""
    refuse_placeholder(file)
    damaged = LoadError(f"{file} is damaged or only partly copied. Copy or save it again.")
    if file.suffix == ".safetensors":
        try:
            with safe_open(file, "numpy") as opened:
                is_empty = not opened.keys()
        except SafetensorError:
            raise damaged from None
    elif zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            is_empty = not any("/data/" in name for name in archive.namelist())
    else:
        with file.open("rb") as stream:
            if stream.read(2) == b"PK":
                raise damaged
        return
    if is_empty:
        raise EmptyWeightsError(f"{file} holds no values. {ZERO_3}")
    if file.suffix == ".safetensors":
        _check_the_end(file, kind)


def _check_the_end(file: Path, kind: Kind) -> None:
    """A copy that set the file's size first, and was then cut off, leaves zeros at its end."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 8 + int.from_bytes(data[:8], "little")
        header, end = json.loads(data[8:start]), len(data)
        while end > start and not (piece := data[max(start, end - 2**16) : end]).rstrip(b"\0"):
            end -= len(piece)
        end -= len(piece) - len(piece.rstrip(b"\0")) if end > start else 0
        share = (len(data) - end) / max(1, len(data) - start)
    header.pop("__metadata__", None)
    zeroed = [
        name
        for name, entry in header.items()
        if len(entry["shape"]) > 1
        and end - start <= entry["data_offsets"][0] < entry["data_offsets"][1]
    ]
    message = f"The last {share:.0%} of {file} is zeros, as if it was only partly copied."
    # An adapter may rightly hold zeros, but LoRA's A never starts there.
    is_cut = share >= 0.25 or len(zeroed) > 2
    if any(".lora_A." in name for name in zeroed) or (kind == "full" and is_cut):
        raise LoadError(f"{message} Copy or save it again.")
    if is_cut and share < 1:
        logger.warning("%s", message)
