"""Choose the class that loads a model, and set aside a multimodal one's towers."""

import mmap
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)

from serve_app.base.encoders import (
    encoder_of,
    hears_speech,
    is_encoder,
    is_half_of_a_t5,
    without_peft,
)
from serve_app.base.views import make_view

Towers = Mapping[str, nn.Module]
"""By their names in the model."""

_ALIGNMENT = 64


class SpareTowers:
    """A base's towers. Until they are needed, their weights lie in a temporary file."""

    def __init__(self, towers: Towers, damage: str | None) -> None:
        self.damage = damage
        """Why they cannot be used, if they cannot."""
        self._towers = towers
        self._lock = threading.Lock()
        weights = dict.fromkeys(nn.ModuleList(towers.values()).parameters())
        self._devices = {weight: weight.device for weight in weights if weight.numel()}
        _move_to_a_file(list(self._devices))

    def load(self) -> Towers:
        """On a CPU the weights stay mapped, and the system reads them in as they are used."""
        with self._lock:
            for weight, device in self._devices.items():
                weight.data = weight.data.to(device)
        return self._towers


def _move_to_a_file(weights: list[nn.Parameter]) -> None:
    offsets = []
    with tempfile.TemporaryFile() as file:
        for weight in weights:
            offsets.append(file.tell())
            file.write(weight.data.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for weight, offset in zip(weights, offsets, strict=True):
        flat = torch.frombuffer(mapped, dtype=weight.dtype, count=weight.numel(), offset=offset)
        weight.data = flat.view(weight.shape)


def attach_towers(view: Any, towers: Towers) -> None:
    model = without_peft(view)
    for name, tower in towers.items():
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, tower)
    vars(model)["removed_towers"] = []


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether the model is a language model with towers for images or sound around it."""
    has_text_model = not config.is_encoder_decoder and config.get_text_config() is not config
    return has_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: PreTrainedConfig) -> Any:
    if is_half_of_a_t5(config):
        return AutoModelForTextEncoding
    if hears_speech(config):
        return AutoModelForSpeechSeq2Seq
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if is_encoder(config):
        return AutoModel
    return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM


def backbone_of(model: Any) -> Any:
    """The language model without its head: from tokens to the last hidden states."""
    if is_encoder(model.config):
        return encoder_of(model)
    decoder = model.get_decoder()
    has_head = model.get_output_embeddings() in set(decoder.modules())  # Llama 4's has
    return getattr(decoder, "model", decoder) if has_head else decoder


@torch.no_grad()
def remove_towers(model: PreTrainedModel) -> Towers:
    """Take out the modules beside the language model that a pass over text does not call.

    An adapter's targets then cannot match inside them.
    """
    if not is_wrapper(model.config):
        return {}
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
    names = {module: name for name, module in model.named_modules()}
    removed = {}
    for parent, name in towers:
        removed[f"{names[parent]}.{name}".lstrip(".")] = getattr(parent, name)
        setattr(parent, name, None)
    vars(model)["removed_towers"] = [name for _, name in towers]
    return removed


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

    tokens = torch.tensor([ids], device=model.device)
    inputs = {"input_ids": tokens, "position_ids": torch.zeros_like(tokens)}
    given = language_models_inputs(make_view(model), inputs).get("inputs_embeds")
    if given is None:
        return {}
    padding = embedding(tokens.new_tensor(pad_id))
    return {i: pad_id for i, line in zip(ids, given[0], strict=True) if line.equal(padding)}


def language_models_inputs(view: PreTrainedModel, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the wrapper would pass to its language model, which `view` can then no longer run."""

    def stop(*_: object, **passed: object) -> None:
        raise _ReachedError(passed)

    backbone_of(view).forward = stop
    try:
        view(**inputs, use_cache=False)
    except _ReachedError as reached:
        return dict(reached.args[0])
    return {}


class _ReachedError(Exception):
    pass
