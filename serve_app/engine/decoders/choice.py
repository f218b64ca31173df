"""Which decoder runs a model, what its layers cache, or why none can."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor
from transformers import PreTrainedModel

from serve_app.base.limits import positions_depend_on_batch
from serve_app.engine.cache.specs import CacheSpecs, PagedCache
from serve_app.engine.decoders import llama, transformers
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.modules import AdaptableModules
from serve_app.errors import UnsupportedError


class Decoder(Protocol):
    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: PagedCache) -> Tensor:
        """Run every layer, and write the tokens' keys and values to `cache`."""

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor: ...


def make_decoder(modules: AdaptableModules) -> Decoder:
    if llama.is_llama_family(modules.model):
        return llama.LlamaDecoder(modules)
    return transformers.TransformersDecoder(modules)


def cache_specs(model: PreTrainedModel) -> CacheSpecs:
    """Raises UnsupportedError if no decoder can run it. The model may be on the meta device."""
    _refuse_by_config(model)
    family = llama if llama.is_llama_family(model) else transformers
    specs: CacheSpecs = family.cache_specs(model)
    config = model.config.get_text_config()
    if len(specs) != config.num_hidden_layers:
        raise UnsupportedError("not all of its layers use transformers' attention interface")
    # A short probe cannot show a wrong window, so the windows are compared with the config.
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(specs)
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    if windows != [spec.window or None for spec in specs.values()]:
        raise UnsupportedError("it applies its sliding window through the mask alone")
    return specs


def _refuse_by_config(model: PreTrainedModel) -> None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    other_kinds = kinds - {"full_attention", "sliding_attention"}
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    if positions_depend_on_batch(model.config):
        raise UnsupportedError("its rotary scaling depends on the longest row of a batch")
    if other_kinds:
        raise UnsupportedError(f"it has {min(other_kinds)} layers")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")
