"""Which decoder runs a model, what its layers cache, or why none can."""

from transformers import PreTrainedModel

from serve_app.base.encoders import is_encoder
from serve_app.base.limits import attention_thresholds, rope_types
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.decoders import llama, transformers
from serve_app.engine.model.modules import AdaptableModules
from serve_app.errors import UnsupportedError

# A short probe cannot see what a layer does from some position on. So the kinds of layers, and of
# such positions, must be ones that the hooks know.
_LAYER_KINDS = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention"}
    | {"linear_attention", "conv", "hybrid", "moe", "mlp"}
)
_THRESHOLDS = frozenset({"attention_chunk_size", "floor_scale"})

Decoder = llama.LlamaDecoder | transformers.TransformersDecoder
"""Its `hidden_states` runs every layer and writes to the cache, and its `logits` runs the head."""


def make_decoder(modules: AdaptableModules, specs: CacheSpecs) -> Decoder:
    if llama.is_llama_family(modules.model):
        return llama.LlamaDecoder(modules)
    return transformers.TransformersDecoder(modules, specs)


def cache_specs(model: PreTrainedModel) -> CacheSpecs:
    """Raises UnsupportedError if no decoder can run it. The model may be on the meta device."""
    if is_encoder(model.config):
        return CacheSpecs({})
    _refuse_by_config(model)
    if llama.is_llama_family(model):
        return llama.cache_specs(model)
    return transformers.cache_specs(model)


def _refuse_by_config(model: PreTrainedModel) -> None:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _LAYER_KINDS
    thresholds = attention_thresholds(model.config).keys() - _THRESHOLDS
    if "dynamic" in rope_types(model.config):
        raise UnsupportedError("its rotary scaling depends on the longest row of a batch")
    if kinds:
        raise UnsupportedError(f"it has {min(kinds)} layers")
    if thresholds:
        raise UnsupportedError(f"its attention changes with {min(thresholds)}")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise UnsupportedError("it is spread over several devices")
