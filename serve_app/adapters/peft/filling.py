"""Load an adapter's tensors into the model that PEFT has wrapped, and find those that it lost."""

from collections.abc import Set

import torch
from peft import (
    PeftModel,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)

from serve_app.adapters.peft import experts
from serve_app.adapters.peft.wrapping import WRONG_BASE, Tensors
from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.tensor_names import PEFT_PREFIX, TensorMap, plain_name
from serve_app.errors import LoadError, listed


def fill(model: PeftModel, adapter: SavedAdapter, tensor_map: TensorMap) -> list[str]:
    """Returns the names of the tensors whose values the model does not hold afterwards."""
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
            raise LoadError(f"{where} does not fit the base: {listed(misfits, 2)}. {WRONG_BASE}")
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
    return _not_read_back(model, tensors)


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
