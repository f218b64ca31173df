"""Have PEFT wrap a view of the base, in the modules that an adapter was trained on."""

import copy
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from peft import (
    MODEL_TYPE_TO_PEFT_MODEL_MAPPING,
    PeftConfig,
    PeftModel,
)
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from transformers import PreTrainedModel

from serve_app.adapters.heads.on_encoders import label_count
from serve_app.adapters.peft import experts
from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.tensor_names import TensorMap
from serve_app.base.encoders import hears_speech, is_encoder
from serve_app.base.experts import is_mixture, is_router, is_stacked
from serve_app.base.linears import inner_linears
from serve_app.errors import LoadError

WRONG_BASE = "It was probably trained on another base: set `base_model` to the right one."

Tensors = dict[str, torch.Tensor]


def wrap(adapter: SavedAdapter, view: PreTrainedModel, tensor_map: TensorMap) -> PeftModel:
    config = copy.deepcopy(adapter.config)
    _fit_vocabulary(
        view, {name: adapter.tensors[saved] for saved, name in tensor_map.names.items()}
    )
    task = config.task_type = _wrapper_task(adapter, view)
    _retarget(config, view, tensor_map)
    experts.prepare_for_stacking(adapter, config, tensor_map.unplaced)
    with ExitStack() as cleanup:
        if adapter.method == "XLORA":
            view.config.use_cache = False
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            config.adapters = {
                n: _saved_copy(*each, scratch / n) for n, each in adapter.experts.items()
            }
        model: PeftModel = MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(task, PeftModel)(view, config)
    return model


def _wrapper_task(adapter: SavedAdapter, view: PreTrainedModel) -> str | None:
    named: str | None = adapter.config.task_type
    if is_encoder(view.config):
        # Under these PEFT saves the head. Without it, the head is the base's.
        has_head = named in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") and label_count(
            adapter.tensors
        )
        return str(named) if has_head else "FEATURE_EXTRACTION"
    if hears_speech(view.config) and named in (None, "SEQ_2_SEQ_LM"):
        return None  # PEFT's class for that task would give Whisper `input_ids`
    task = "SEQ_2_SEQ_LM" if view.config.is_encoder_decoder else "CAUSAL_LM"
    if named not in (None, task) and adapter.task != "SEQ_CLS":
        raise LoadError(
            f"The adapter in {adapter.folder} is for a {adapter.task} model, and the base is "
            f"a {task} one. {WRONG_BASE}"
        )
    return task


def _retarget(config: Any, view: PreTrainedModel, tensor_map: TensorMap) -> None:
    """Make the config's targets mean the modules that they meant in training.

    Modules may have been renamed since. And PEFT now takes `gate_proj` to mean stacked experts
    too, where it once matched nothing or only a shared expert. It then doubles their rank.
    """
    targets = getattr(config, "target_modules", None)
    # `target_parameters` names the bare weights. These are the modules that `targets` named.
    bare = {name for name, part in view.named_modules() if is_stacked(part) or is_router(part)}
    trained = {old: new for old, new in tensor_map.modules.items() if new not in bare}
    was_renamed = any(old != new for old, new in trained.items())
    if not targets or not (was_renamed or is_mixture(view)):
        return
    # Only PEFT's own conversion places the terms that each expert had under transformers 4.
    names = tensor_map.unplaced if getattr(config, "target_parameters", None) else tensor_map.names
    if any(".experts." in name or ".gate." in name for name in names):
        return
    if targets == "all-linear":
        has_terms = {name.rpartition(".lora_")[0] for name in tensor_map.names.values()}
        config.target_modules = {*inner_linears(view), *has_terms & {*trained.values()}}
    else:
        renamed = {name: name for name in inner_linears(view)} | trained
        found = {new for old, new in renamed.items() if check_target_module_exists(config, old)}
        config.target_modules = found or targets
    for option in ("rank_pattern", "alpha_pattern"):
        pattern = getattr(config, option, None) or {}
        keys = {new: get_pattern_key(pattern, old) for old, new in trained.items() if old != new}
        pattern |= {new: pattern[key] for new, key in keys.items() if key in pattern}


def _saved_copy(config: PeftConfig, tensors: Tensors, folder: Path) -> str:
    """A loadable copy of one of X-LoRA's experts.

    Its config has their paths on the training machine. The copies that are saved beside it hold
    the router's tensors too, on which PEFT's loader never returns.
    """
    config.save_pretrained(str(folder))
    lora = {name: t for name, t in tensors.items() if re.search(r"\.model\..*\.lora_", name)}
    save_file(lora, folder / "adapter_model.safetensors")
    return str(folder)


def _fit_vocabulary(view: PreTrainedModel, tensors: Tensors) -> None:
    """Size the embeddings as the saved tensors have them: a tokenizer's length may be padded."""
    ends = (view.get_input_embeddings(), view.get_output_embeddings())
    for name, module in view.named_modules(remove_duplicate=False):
        if module not in ends:
            continue
        for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
            saved = tensors.get(f"{name}.{suffix}")
            if saved is not None and len(saved) != len(module.weight):
                view.resize_token_embeddings(len(saved), mean_resizing=False)
                return
