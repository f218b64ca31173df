"""Whether the base that an adapter names is the one that is served.

People write one model in many ways: a mirror, a quantized copy, a path on the training machine.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from serve_app.files.sources import local_path

_WORD = re.compile(r"\d+(?:\.\d+)*(?:[bm](?![a-z]))?|[a-z]+")
_SIZE = re.compile(r"[\d.]+[bm]")
# What sets a copy apart from its original, and not one model from another.
_COPY_MARK = re.compile(
    r"(?<![a-z0-9])(meta|hf|unsloth|bnb|mlx|awq|gptq|nf4|[48]-?bits?|(bf|fp|int|mxfp)\d+|sharded"
    r"|safetensors|nvfp4(a16)?|w[48]a\d+|(?<=fp8[-_])(dynamic|static|block)|quantized|g\d{2,3}"
    r"|smoothquant|autoround)(?![a-z0-9])"
)
_RESCALED_MARK = re.compile(r"(?<![a-z0-9])(awq|smoothquant|w[48]a\d+)(?![a-z0-9])")
_FOLDER_WORDS = frozenset(
    "model models weights pretrained llm local copy repository cache data input".split()
)
# Alone these name no model. Beside a name they tell it from another: Qwen3-8B-Base is not Qwen3-8B.
_STAGE_WORDS = frozenset(
    """base merged final best last latest checkpoint ckpt output outputs out train trained
    run""".split()
)
_UNSLOTHS_NAMES = {
    "mistral-7b": "Mistral-7B-v0.1",
    "tinyllama": "TinyLlama-1.1B-intermediate-step-1431k-3T",
    "tinyllama-chat": "TinyLlama-1.1B-Chat-v1.0",
    "zephyr-sft": "mistral-7b-sft-beta",
}
_REVISION_FOLDER = re.compile(r"[0-9a-f]{7,}|\d+|snapshots|main|master|default")
_SAMPLE_VALUES = 256
_ROUNDING = 2**-7  # bfloat16's


def is_same_base(named: str, served_names: Sequence[str], served_folder: Path) -> bool | None:
    """The weights decide where both are on this machine. Otherwise the names must.

    None if one side names no model, as a path such as /opt/ml/model does not.
    """
    folder = local_path(named)
    if folder and folder.is_dir():
        same_weights = _have_same_weights(folder.resolve(), served_folder.resolve())
        if same_weights is not None:
            return same_weights
    telling = list(filter(names_a_model, served_names))
    if not (telling and names_a_model(named)):
        return None
    return any(_names_agree(named, served) for served in telling)


def is_this_very_copy(named: str, served_name: str, served_folder: Path) -> bool:
    """Not its original, nor another copy of that."""
    folder = local_path(named) if named else None
    if folder and folder.is_dir():
        return bool(_have_same_weights(folder.resolve(), served_folder.resolve()))
    if not folder and "/" in served_name:  # both are on the hub
        return named.partition("@")[0].lower() == served_name.lower()
    return last_part(named) == last_part(served_name) and may_be_rescaled(named)


def may_be_rescaled(name: str) -> bool:
    return bool(_RESCALED_MARK.search(last_part(name)))


def last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()


def names_a_model(name: str) -> bool:
    return not local_path(name) or bool(_telling_words(name))


def _names_agree(first: str, second: str) -> bool:
    if _name_words(first, _owner(second)) == _name_words(second, _owner(first)):
        return True
    return _abbreviates(first, second) or _abbreviates(second, first)


def _abbreviates(path: str, full: str) -> bool:
    """A folder may shorten a name, or spread it over its path. With a size, it is a full name."""
    if not local_path(path) or not _telling_words(path):
        return False
    words = set(_name_words(path)) - _FOLDER_WORDS
    if not words <= set(_name_words(full)):
        return False
    has_size = any(map(_SIZE.fullmatch, words))
    return not has_size or set(_name_words(full)) <= set(_words(path))


def _telling_words(name: str) -> set[str]:
    words = set(_name_words(name)) - _FOLDER_WORDS - _STAGE_WORDS
    return words if any(len(word) > 2 or _SIZE.fullmatch(word) for word in words) else set()


def _owner(name: str) -> str:
    return "" if local_path(name) else name.rpartition("/")[0]


def _name_words(name: str, owner: str = "") -> list[str]:
    """Those of the model's own name, without its owner, its folder or its revision."""
    parts = [part for part in re.split(r"[/\\]", name.partition("@")[0]) if part]
    while len(parts) > 1 and _REVISION_FOLDER.fullmatch(parts[-1]):
        parts.pop()
    last = parts[-1].rpartition("--")[2] if parts else ""  # as the hub's cache writes it
    words = _words(last.removeprefix(f"{owner}_"))
    if "unsloth" in name.lower():
        return _words(_UNSLOTHS_NAMES.get("-".join(words), "")) or words
    return words


def _words(text: str) -> list[str]:
    dotted = text.lower().replace("___", ".")  # as ModelScope writes Qwen2.5
    dotted = re.sub(r"(?<=\d)_(?=\d(?![\d.]*[bm]))", ".", dotted)
    return _WORD.findall(_COPY_MARK.sub(" ", dotted))


def _have_same_weights(first: Path, second: Path) -> bool | None:
    """None if they cannot be compared, as when one is quantized."""
    if first == second:
        return True
    ours = _samples(first)
    theirs = _samples(second)
    if not ours or ours.keys() != theirs.keys():
        return None
    return all(
        ours[name].shape == theirs[name].shape
        and torch.allclose(ours[name], theirs[name], rtol=_ROUNDING, atol=1e-6)
        for name in ours
    )


@lru_cache(maxsize=16)
def _samples(folder: Path) -> dict[str, Tensor]:
    """The first values of each tensor. Training moves them, and saving in 16 bits hardly does."""
    samples = {}
    try:
        for file in sorted(folder.glob("model*.safetensors")):
            with safe_open(file, "pt", backend="pread") as opened:
                for name in opened.keys():  # noqa: SIM118
                    if opened.get_slice(name).get_shape():
                        first_row = opened.get_slice(name)[:1]
                        samples[name] = first_row.flatten()[:_SAMPLE_VALUES].float().clone()
    except (SafetensorError, OSError):
        return {}
    return samples
