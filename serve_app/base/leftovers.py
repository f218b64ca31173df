"""One rule for what loading would drop: it is known to be harmless, or it is named."""

import logging
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from serve_app.base.towers import removed_towers
from serve_app.errors import LoadError, listed
from serve_app.files.locate import Artifact
from serve_app.files.sources import read_json

logger = logging.getLogger(__name__)

_VALUE_HEAD = re.compile(r"v_head|value_head")
_IS_A_REWARD_MODEL = (
    "A value head scores text, and is not served. If this was trained as a reward model, what it "
    "generates means nothing."
)
# Buffers that older releases saved, and that are now computed.
_COMPUTED = re.compile(r"\.(inv_freq|position_ids|masked_bias|causal_mask|(cos|sin)_cached)$")
_NOT_THE_ARITHMETIC = re.compile(
    r"_.*|.*_token_ids?|.*dropout.*|.*pdrop|dtype|architectures|auto_map|use_cache|vocab_size"
    r"|quantization_config|transformers_version|initializer_range|tie_word_embeddings"
    r"|max_position_embeddings|id2label|label2id|output_.*|return_dict|router_aux_loss_coef"
    r"|problem_type"
)


def warn_of_unused_files(artifact: Artifact) -> None:
    for name in artifact.unused_files:
        is_head = _VALUE_HEAD.search(name)
        logger.warning(
            "%s has %s, which is not loaded. %s",
            *(
                artifact.folder,
                name,
                _IS_A_REWARD_MODEL if is_head else "Whatever only it holds is not served.",
            ),
        )
    for name in artifact.inner_adapters:
        logger.warning(
            "%s has an adapter in its subfolder %s, which is not applied. Unless it was merged "
            "into these weights, name that subfolder under `adapters`, or as `model` with this "
            "folder as `base_model`.",
            *(artifact.folder, name),
        )


def warn_of_another_config(adapter: Artifact, base: PreTrainedModel) -> None:
    """Trainers may change the base's config, and save only that copy beside the adapter."""
    if not (file := adapter.folder / "config.json").is_file():
        return
    saved, ours = read_json(file), base.config.get_text_config()
    try:
        theirs = type(ours).from_dict(dict(saved.get("text_config", saved))).to_dict()
    except Exception:
        logger.warning("%s is not a config of this base, and is not applied.", file)
        return
    defaults, used = type(ours)().to_dict(), ours.to_dict()
    changed = [
        f"{key} is {theirs.get(key)}, not {used.get(key)}"
        for key in defaults
        if theirs.get(key) != used.get(key) and not _NOT_THE_ARITHMETIC.fullmatch(key)
    ]
    if changed and "model_type" in saved:
        logger.warning(
            "%s is not applied, and differs from the base's config: %s. If the adapter was "
            "trained with it, set `base_model` to a copy of the base that has this config.",
            *(file, listed(changed, 3)),
        )


def saved_tensor_names(artifact: Artifact) -> dict[str, Path]:
    return {name: file for file in artifact.weight_files for name in _open(file).keys()}  # noqa: SIM118


def check_loading_report(
    report: dict[str, Any], model: PreTrainedModel, artifact: Artifact
) -> None:
    """Refuse a full model unless every weight that text needs was loaded, and none was dropped."""
    folder, towers = artifact.folder, removed_towers(model)

    def for_text(names: Iterable[str]) -> list[str]:
        return [name for name in names if not any(f".{t}." in f".{name}" for t in towers)]

    unused, missing = for_text(report["unexpected_keys"]), for_text(report["missing_keys"])
    if any("lora_" in name or ".base_layer." in name for name in unused):
        raise LoadError(
            f"{folder} holds a whole PEFT model saved as if it were a plain one, so its adapter "
            "would be dropped. Save the PeftModel with `save_pretrained`, or merge it first with "
            "`merge_and_unload`."
        )
    if missing:
        raise LoadError(
            f"{folder} lacks {len(missing)} weights, which would be random: {listed(missing, 3)}. "
            "It is incomplete, or not a model that generates text."
        )
    if heads := [name for name in unused if _VALUE_HEAD.search(name)]:
        logger.warning("%s has %s. %s", folder, listed(heads, 2), _IS_A_REWARD_MODEL)
    unused = [name for name in unused if name not in heads and not _COMPUTED.search(name)]
    layers = {name for name, module in model.named_modules() if hasattr(module, "weight")}
    needed = [n for n in unused if n.endswith(".weight") or n.rpartition(".")[0] in layers]
    if needed := _less_zero_biases(needed, artifact):
        cure = "Use the config.json that was saved with them."
        if any("scale" in name for name in needed):
            cure = "It is quantized in a way that transformers cannot read. Serve it unquantized."
        raise LoadError(
            f"{folder} has {len(needed)} weights that its config.json has no place for: "
            f"{listed(needed, 3)}. {cure}"
        )
    if unknown := [name for name in unused if not name.endswith(".bias")]:
        logger.warning(
            "%s has tensors that the model does not use: %s.", folder, listed(unknown, 3)
        )


def _less_zero_biases(names: list[str], artifact: Artifact) -> list[str]:
    files = saved_tensor_names(artifact) if names else {}

    def is_zero_bias(name: str) -> bool:
        if not name.endswith(".bias") or name not in files:
            return False
        opened = _open(files[name])
        return not (opened[name] if isinstance(opened, dict) else opened.get_tensor(name)).any()

    return [name for name in names if not is_zero_bias(name)]


def _open(file: Path) -> Any:
    if file.suffix == ".safetensors":
        return safe_open(file, "pt")
    return torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
