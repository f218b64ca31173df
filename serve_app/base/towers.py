"""Choose the class that loads a model, and keep only what text needs of a multimodal one."""

from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from serve_app.base.views import make_view


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether the model is a language model with towers for images or sound around it."""
    has_text_model = not config.is_encoder_decoder and config.get_text_config() is not config
    return has_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PreTrainedConfig) -> Any:
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def backbone_of(model: Any) -> Any:
    """The language model without its head: from tokens to the last hidden states."""
    decoder = model.get_decoder()
    has_head = model.get_output_embeddings() in set(decoder.modules())  # Llama 4's has
    return getattr(decoder, "model", decoder) if has_head else decoder


@torch.no_grad()
def remove_towers(model: PreTrainedModel) -> None:
    """Drop the modules beside the language model that a pass over text does not call.

    That frees their memory, and keeps an adapter's targets from matching inside them.
    """
    if not is_wrapper(model.config):
        return
    decoder = model.get_decoder()
    called = set()
    wrappers = [m for m in model.modules() if m is not decoder and decoder in set(m.modules())]
    beside = [(parent, *child) for parent in wrappers for child in parent.named_children()]
    hooks = [m.register_forward_pre_hook(lambda m, _: called.add(m)) for m in model.modules()]
    model(input_ids=torch.tensor([[5, 6]], device=model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    towers = [
        (parent, name) for parent, name, tower in beside if called.isdisjoint(tower.modules())
    ]
    for parent, name in towers:
        setattr(parent, name, None)
    vars(model)["removed_towers"] = [name for _, name in towers]


def removed_towers(model: PreTrainedModel) -> list[str]:
    names: list[str] = vars(model).get("removed_towers", [])
    return names


@torch.no_grad()
def placeholders_read_as_padding(model: PreTrainedModel) -> dict[int, int]:
    """From an id to the padding id, where a wrapper swaps them before its language model runs.

    Gemma 4's does that with the tokens that stand for images and sound, even if there are none.
    """
    config = model.config
    named = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    embedding = model.get_input_embeddings()
    ids = [each for each in named if isinstance(each, int) and each < len(embedding.weight)]
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    if not is_wrapper(config) or not ids or pad_id is None:
        return {}

    def stop(*_: object, inputs_embeds: Tensor | None = None, **__: object) -> None:
        raise _ReachedError(inputs_embeds)

    view = make_view(model)
    backbone_of(view).forward = stop
    tokens = torch.tensor([ids], device=model.device)
    try:
        view(input_ids=tokens, position_ids=torch.zeros_like(tokens), use_cache=False)
    except _ReachedError as reached:
        [given] = reached.args
        padding = embedding(tokens.new_tensor(pad_id))
        if given is not None:
            return {i: pad_id for i, line in zip(ids, given[0], strict=True) if line.equal(padding)}
    return {}


class _ReachedError(Exception):
    pass
