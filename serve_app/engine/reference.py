"""PEFT's own logits, and how far other logits may be from them by rounding alone."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from serve_app.adapters.peft.lowering import PREFIX_METHODS
from serve_app.base.encoders import hears_speech, is_encoder
from serve_app.base.towers import backbone_of
from serve_app.base.views import CopyOnWrite
from serve_app.engine.encoder.source import Source
from serve_app.private.torch import tree_map

# The error allowed, as a share of the logits' spread. A wrong mask or adapter gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
_QUANTIZED_TOLERANCE = 0.25  # 8-bit picks its outlier columns from the whole batch
_NARROW = (torch.float16, torch.bfloat16)


@torch.no_grad()
def peft_logits(
    model: Any, tokens: Sequence[int], in_float32: bool = False, **inputs: Tensor
) -> Tensor:
    """[tokens, vocabulary]. An encoder has no logits, and gives its last hidden states.

    With `in_float32`, a 16-bit model computes without its rounding.
    """
    ids = torch.tensor([tokens], device=model.device)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if model.config.is_encoder_decoder:
        source = probe_source(model.config, tokens)
        inputs |= source_inputs(model, source) | {"decoder_input_ids": ids}
        model, inputs = as_generate_calls_it(model, inputs)
    with CopyOnWrite(model):  # PaCA's layers write into the weights that the engine reads
        if is_encoder(model.config):
            return peft_states(model, in_float32, **inputs)
        with InFloat32() if in_float32 else nullcontext():
            output = model(**inputs)
    logits: Tensor = output.logits[0, -len(tokens) :].float()
    return logits


def probe_source(config: PreTrainedConfig, tokens: Sequence[int]) -> Source:
    """What an encoder reads, in a probe whose decoder reads `tokens`."""
    if not hears_speech(config):
        return Source(list(tokens[:1:-1]) or list(tokens))
    random = torch.Generator().manual_seed(len(tokens))
    places = config.max_source_positions
    features = torch.rand(config.num_mel_bins, 2 * places, generator=random, device="cpu") - 0.5
    return Source([0] * places, features=features)


def source_inputs(model: Any, source: Source) -> dict[str, Any]:
    """None stands for a key that the model must not be given."""
    if source.features is not None:
        features = source.features[None].to(model.device, model.dtype)
        return {"input_features": features, "input_ids": None, "attention_mask": None}
    ids = torch.tensor([source.tokens], device=model.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def as_generate_calls_it(model: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """For an encoder-decoder. PEFT's `forward` would put virtual tokens into the decoder too."""
    inputs = {key: value for key, value in inputs.items() if value is not None}
    config = getattr(model, "active_peft_config", None)
    if config is None or not config.is_prompt_learning or config.peft_type in PREFIX_METHODS:
        return model, inputs
    virtual = model.get_prompt(1, inputs.get("task_ids"))[:, : config.num_virtual_tokens]
    embeddings = model.word_embeddings(inputs["input_ids"])
    joined = torch.cat([virtual.to(embeddings.dtype), embeddings], dim=1)
    return model.base_model, {
        "inputs_embeds": joined,
        "decoder_input_ids": inputs["decoder_input_ids"],
    }


@torch.no_grad()
def peft_states(model: Any, in_float32: bool = False, **inputs: Tensor) -> Tensor:
    """The last hidden states of one row: [tokens, hidden]. Virtual tokens may come first."""
    backbone = backbone_of(model)
    states: list[Tensor] = []
    hook = backbone.register_forward_hook(lambda _, __, out: states.append(out[0]))
    with hook, InFloat32() if in_float32 else nullcontext():
        output = model(**inputs)
    # PEFT calls its model's `forward` itself, which passes the hook by if that is the backbone.
    last: Tensor = states[-1] if states else output[0]
    return last[0].float()


def relative_error(ours: Tensor, theirs: Tensor, excused: int = 0) -> float:
    """Between two [rows, vocabulary] results, as a share of the spread of `theirs`.

    So many of the worst rows are `excused`, unless they are not even finite.
    """
    errors = (ours - theirs).std(-1) / theirs.std(-1)
    if errors.isfinite().all():
        errors = errors.sort().values[: len(errors) - excused]
    return float(errors.mean().maximum(errors.max() / 3))  # a mean would hide one wrong row


def tolerance(base: PreTrainedModel) -> float:
    return _QUANTIZED_TOLERANCE if getattr(base, "is_quantized", False) else _TOLERANCE[base.dtype]


def is_narrow(base: PreTrainedModel) -> bool:
    return base.dtype in _NARROW


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, so no second copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if not (is_in_place or name in ("__get__", "__set__", "__setitem__")):
            args, kwargs = tree_map(_widened, (args, kwargs))
        result = func(*args, **kwargs or {})
        # PEFT checks that a LoRA on stacked experts leaves their dtype as it seems to be.
        return _widened(result) if isinstance(result, torch.dtype) else result


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
