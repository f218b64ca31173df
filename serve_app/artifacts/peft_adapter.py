"""Apply an adapter of any PEFT method to a view of the base, and prove that all of it applied."""

import copy
import re
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import torch
from peft import (
    MODEL_TYPE_TO_PEFT_MODEL_MAPPING,
    PeftModel,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from safetensors.torch import save_file
from transformers import PreTrainedModel

from serve_app.artifacts.adapter_files import SavedAdapter, names_in_model, plain_name, read_adapter
from serve_app.artifacts.locate import locate
from serve_app.artifacts.views import CopyOnWrite, make_view
from serve_app.errors import LoadError, listed, summary

_PREFIX = "base_model.model."
_WRONG_BASE = "It was probably trained on another base: set `base_model` to the right one."

Tensors = dict[str, torch.Tensor]


def apply_adapter(adapter: SavedAdapter, base: PreTrainedModel) -> tuple[PeftModel, list[str]]:
    """The PEFT model, and the saved tensors whose values it does not hold after loading.

    Raises LoadError unless every saved tensor has a place and every targeted module is filled.
    """
    view = make_view(base)
    try:
        with CopyOnWrite(view), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            model = _wrap(adapter, view)
            lost = _not_read_back(model, _fill(model, adapter))
    except LoadError:
        raise
    except Exception as error:
        hint = f" {_WRONG_BASE}" if "not found in the base model" in str(error) else ""
        raise LoadError(
            f"PEFT cannot apply the adapter in {adapter.folder}: {summary(error)}{hint}"
        ) from error
    return model.eval().requires_grad_(False), lost


def _wrap(adapter: SavedAdapter, view: PreTrainedModel) -> PeftModel:
    config = copy.deepcopy(adapter.config)
    _fit_vocabulary(view, adapter)
    task = "SEQ_2_SEQ_LM" if view.config.is_encoder_decoder else "CAUSAL_LM"
    if config.task_type not in (None, task):
        raise LoadError(
            f"The adapter in {adapter.folder} is for a {config.task_type} model, and the base is "
            f"a {task} one. {_WRONG_BASE}"
        )
    with ExitStack() as cleanup:
        if adapter.method == "XLORA":
            view.config.use_cache = False
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            config.adapters = {n: _expert(adapter.folder / n, scratch) for n in config.adapters}
        model: PeftModel = MODEL_TYPE_TO_PEFT_MODEL_MAPPING[task](view, config)
    return model


def _expert(saved: Path, scratch: Path) -> str:
    """A loadable copy of one of X-LoRA's experts.

    Its config has their paths on the training machine. The copies that are saved beside it hold
    the router's tensors too, on which PEFT's loader never returns.
    """
    expert = read_adapter(locate(str(saved), wanted="adapter"))
    folder = scratch / saved.name
    expert.config.save_pretrained(str(folder))
    own = {name: t for name, t in expert.tensors.items() if re.search(r"\.model\..*\.lora_", name)}
    save_file(own, folder / "adapter_model.safetensors")
    return str(folder)


def _fit_vocabulary(view: PreTrainedModel, adapter: SavedAdapter) -> None:
    """Size the embeddings as the saved tensors have them: a tokenizer's length may be padded."""
    tensors = names_in_model(adapter.tensors, view)
    ends = (view.get_input_embeddings(), view.get_output_embeddings())
    for name, module in view.named_modules(remove_duplicate=False):
        if module not in ends:
            continue
        for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
            saved = tensors.get(f"{name}.{suffix}")
            if saved is not None and len(saved) != len(module.weight):
                view.resize_token_embeddings(len(saved), mean_resizing=False)
                return


def _fill(model: PeftModel, adapter: SavedAdapter) -> Tensors:
    """Load the tensors, and return them under the names that PEFT gives them."""
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    tensors = _named_as_peft_does(model, adapter, expected)
    where = f"The adapter in {adapter.folder}"

    if adapter.method != "ADALORA":  # whose ranks are resized as it loads
        misfits = [
            f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in tensors and tensors[name].shape != tensor.shape
        ]
        if misfits:
            raise LoadError(f"{where} does not fit the base: {listed(misfits, 2)}. {_WRONG_BASE}")
    if missing := expected.keys() - tensors.keys():
        raise LoadError(
            f"{where} lacks {len(missing)} tensors that its config calls for: "
            f"{listed(missing, 3)}. The file is incomplete, or the base is another model than "
            "the one it was trained on (see `base_model`)."
        )
    unused = set(set_peft_model_state_dict(model, dict(tensors)).unexpected_keys)
    if model.active_peft_config.is_prompt_learning:
        unused -= expected.keys()  # the prompt encoder takes these itself
    if unused := {name.replace(".default", "") for name in unused}:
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


def _named_as_peft_does(model: PeftModel, adapter: SavedAdapter, expected: Tensors) -> Tensors:
    config = model.active_peft_config
    if config.is_prompt_learning:
        return adapter.tensors
    known = {plain_name(name): name for name in expected}
    tensors = {known[name]: tensor for name, tensor in adapter.tensors.items() if name in known}
    others = {name: tensor for name, tensor in adapter.tensors.items() if name not in known}
    for name, tensor in names_in_model(others, model.get_base_model()).items():
        if tensors.setdefault(known.get(_PREFIX + name, _PREFIX + name), tensor) is not tensor:
            raise LoadError(f"The adapter in {adapter.folder} holds {name} twice. Save it again.")
    if others:  # perhaps saved before transformers renamed or fused these modules
        return dict(
            convert_peft_adapter_state_dict_for_transformers(model, config, tensors, "default")
        )
    return tensors
