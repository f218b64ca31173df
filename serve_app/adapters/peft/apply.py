"""Apply an adapter of any PEFT method to a view of the base, and prove that all of it applied."""

import copy
import re
import tempfile
import warnings
from collections.abc import Set
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import (
    MODEL_TYPE_TO_PEFT_MODEL_MAPPING,
    PeftModel,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from safetensors.torch import save_file
from transformers import PreTrainedModel

from serve_app.adapters.heads.on_encoders import label_count
from serve_app.adapters.peft import experts
from serve_app.adapters.peft.rewrites import parking_rewrites
from serve_app.adapters.read import SavedAdapter, read_adapter
from serve_app.adapters.tensor_names import PEFT_PREFIX, TensorMap, map_tensors, plain_name
from serve_app.base.encoders import is_encoder
from serve_app.base.experts import is_mixture, is_router, is_stacked
from serve_app.base.linears import inner_linears
from serve_app.base.views import CopyOnWrite, make_view
from serve_app.errors import LoadError, listed, summary
from serve_app.files.locate import locate

_WRONG_BASE = "It was probably trained on another base: set `base_model` to the right one."

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class AppliedAdapter:
    model: PeftModel
    tensor_map: TensorMap
    lost: list[str]
    """Saved tensors whose values the model does not hold after loading."""


def apply_adapter(adapter: SavedAdapter, base: PreTrainedModel) -> AppliedAdapter:
    """Raises LoadError unless every saved tensor has a place and every target is filled."""
    view = make_view(base)
    tensor_map = map_tensors(adapter.tensors, base)
    try:
        with CopyOnWrite(view), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            with parking_rewrites(view):
                model = _wrap(adapter, view, tensor_map)
            lost = _not_read_back(model, _fill(model, adapter, tensor_map))
    except LoadError:
        raise
    except Exception as error:
        hint = f" {_WRONG_BASE}" if "not found in the base model" in str(error) else ""
        raise LoadError(
            f"PEFT cannot apply the adapter in {adapter.folder}: {summary(error)}{hint}"
        ) from error
    return AppliedAdapter(model.eval().requires_grad_(False), tensor_map, lost)


def _wrap(adapter: SavedAdapter, view: PreTrainedModel, tensor_map: TensorMap) -> PeftModel:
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
            config.adapters = {n: _expert(adapter.folder / n, scratch) for n in config.adapters}
        model: PeftModel = MODEL_TYPE_TO_PEFT_MODEL_MAPPING[task](view, config)
    return model


def _wrapper_task(adapter: SavedAdapter, view: PreTrainedModel) -> str:
    named: str | None = adapter.config.task_type
    if is_encoder(view.config):
        # Under these two PEFT saves the head. Without it, the head is the base's.
        has_head = named in ("SEQ_CLS", "TOKEN_CLS") and label_count(adapter.tensors)
        return str(named) if has_head else "FEATURE_EXTRACTION"
    task = "SEQ_2_SEQ_LM" if view.config.is_encoder_decoder else "CAUSAL_LM"
    if named not in (None, task):
        raise LoadError(
            f"The adapter in {adapter.folder} is for a {adapter.task} model, and the base is "
            f"a {task} one. {_WRONG_BASE}"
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


def _expert(saved: Path, scratch: Path) -> str:
    """A loadable copy of one of X-LoRA's experts.

    Its config has their paths on the training machine. The copies that are saved beside it hold
    the router's tensors too, on which PEFT's loader never returns.
    """
    expert = read_adapter(locate(str(saved), wanted="adapter"))
    folder = scratch / saved.name
    expert.config.save_pretrained(str(folder))
    lora = {name: t for name, t in expert.tensors.items() if re.search(r"\.model\..*\.lora_", name)}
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


def _fill(model: PeftModel, adapter: SavedAdapter, tensor_map: TensorMap) -> Tensors:
    """Load the tensors, and return them under the names that PEFT gives them."""
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = _named_as_peft_does(model, adapter, tensor_map, expected)
    experts.in_todays_layout(adapter, model, tensors)
    where = f"The adapter in {adapter.folder}"

    if adapter.method != "ADALORA":  # whose ranks are resized as it loads
        misfits = [
            f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in tensors and tensors[name].shape != tensor.shape
        ]
        if misfits:
            raise LoadError(f"{where} does not fit the base: {listed(misfits, 2)}. {_WRONG_BASE}")
    missing = expected.keys() - tensors.keys()
    if missing:
        _refuse_split_layers(where, missing, tensors.keys() - expected.keys())
        raise LoadError(
            f"{where} lacks {len(missing)} tensors that its config calls for: "
            f"{listed(missing, 3)}. The file is incomplete, or the base is another model than "
            "the one it was trained on (see `base_model`)."
        )
    unused = set(set_peft_model_state_dict(model, dict(tensors)).unexpected_keys)
    if model.active_peft_config.is_prompt_learning:
        unused -= expected.keys()  # the prompt encoder takes these itself
    if unused:
        unused = {name.replace(".default", "") for name in unused}
        raise LoadError(
            f"{where} has {len(unused)} tensors that fit nowhere in the base: "
            f"{listed(unused, 3)}. Its config does not belong to these weights, or the base is "
            "another model than the one it was trained on (see `base_model`)."
        )
    return tensors


def _not_read_back(model: PeftModel, tensors: Tensors) -> list[str]:
    state = model.state_dict()
    held = {plain_name(name): tensor for name, tensor in state.items()}
    held |= get_peft_model_state_dict(model, state, save_embedding_layers=False)

    def is_held(name: str, saved: torch.Tensor) -> bool:
        tensor = held.get(name, held.get(plain_name(name)))
        return tensor is not None and torch.equal(tensor, saved.to(tensor))

    return [name for name, saved in tensors.items() if not is_held(name, saved)]


def _refuse_split_layers(where: str, missing: Set[str], extra: Set[str]) -> None:
    """Name the cause where one block lacks some terms and has others that fit nowhere."""
    lacking, spare = ({name.split(".lora_")[0] for name in each} for each in (missing, extra))
    for layer in sorted(lacking):
        block, _, name = layer.rpartition(".")
        others = [s.rpartition(".")[2] for s in spare if s.rpartition(".")[0] == block]
        if others:
            raise LoadError(
                f"{where} has terms for {listed(others)}, where the base has {name}. It was "
                "trained by a program that splits or fuses these layers in another way. Merge it "
                "with that program, and serve the full model."
            )


def _named_as_peft_does(
    model: PeftModel, adapter: SavedAdapter, tensor_map: TensorMap, expected: Tensors
) -> Tensors:
    config = model.active_peft_config
    if config.is_prompt_learning:
        return adapter.tensors
    known = {plain_name(name): name for name in expected}
    tensors = {known[name]: tensor for name, tensor in adapter.tensors.items() if name in known}
    others = {saved: name for saved, name in tensor_map.names.items() if saved not in known}
    for saved, name in others.items():
        tensor = adapter.tensors[saved]
        full_name = PEFT_PREFIX + name
        if tensors.setdefault(known.get(full_name, full_name), tensor) is not tensor:
            raise LoadError(f"The adapter in {adapter.folder} holds {name} twice. Save it again.")
    if others.keys() & tensor_map.unplaced:  # perhaps saved before transformers stacked the experts
        return dict(
            convert_peft_adapter_state_dict_for_transformers(model, config, tensors, "default")
        )
    return tensors
