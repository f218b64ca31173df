"""The decoder of any other model: transformers' own class, with our kernels hooked into it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from serve_app.base.encoders import alignment_heads, token_embedding
from serve_app.base.towers import backbone_of
from serve_app.base.views import make_view
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.cache.storage import Cache
from serve_app.engine.decoders.hooks import (
    attention,
    cross,
    experts,
    images,
    leaves,
    long_rope,
    mixers,
    positions,
)
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.ends import LanguageHead
from serve_app.engine.model.modules import AdaptableModules
from serve_app.errors import UnsupportedError

_HAS_NO_CACHE = ("moe", "mlp")


def cache_specs(model: PreTrainedModel) -> CacheSpecs:
    """Each layer states what it needs, in a pass over one token."""
    view = make_view(model)
    specs = CacheSpecs(attention.survey(view), mixers.survey(view), long_rope.survey(view))
    experts.survey(view)
    _give_only_hidden_states(view)
    one_token = torch.zeros(1, 1, dtype=torch.long, device=view.device)
    if view.config.is_encoder_decoder:
        source = torch.zeros(1, cross.STAND_IN_TOKENS, view.config.hidden_size)
        source = source.to(view.device, view.dtype)
        backbone_of(view)(input_ids=one_token, encoder_hidden_states=source, use_cache=False)
        crossing = [spec.is_cross for spec in specs.attention.values()]
        if not crossing or crossing != [False, True] * (len(crossing) // 2):
            raise UnsupportedError("not all of its layers use transformers' attention interface")
        return specs
    backbone_of(view)(input_ids=one_token, use_cache=False)

    config = view.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    mixing_layers = config.num_hidden_layers - sum(kind in _HAS_NO_CACHE for kind in kinds)
    if len(specs.attention) + len(mixers.mixers_of(view)) < mixing_layers:
        raise UnsupportedError("not all of its layers use transformers' attention interface")
    return specs


class TransformersDecoder:
    def __init__(self, modules: AdaptableModules, specs: CacheSpecs) -> None:
        self._model = modules.view()
        backbone = backbone_of(self._model)
        self._run_backbone = backbone.forward
        _give_only_hidden_states(self._model)

        self._step = _DecoderStep(modules, leaves.activation_dtype(backbone, modules.kernels))
        # These two copy modules, which they cannot do once those hold other hooks.
        if specs.long_after:
            long_rope.install(self._model, specs.long_after, self._step)
        unhooked = leaves.fuse_gates(self._model, set(backbone.modules()), self._step)
        unhooked -= attention.install(self._model, specs.attention, self._step)
        unhooked -= leaves.give_embeddings(token_embedding(self._model), self._step)
        self.cross_attention = cross.CrossAttention(self._model, specs, self._step)
        self._for_the_backbone: dict[str, Tensor] = {}
        if specs.has_cross_attention:
            unhooked -= self.cross_attention.taken_over
            unhooked -= positions.install(self._model, backbone, self._step, skips_padding=False)
            source = cross.stand_in(self._model.config.hidden_size, self._step)
            self._for_the_backbone["encoder_hidden_states"] = source
        self._cross_names = [name for name, spec in specs.attention.items() if spec.is_cross]
        mixers.install(self._model, specs.states, self._step)
        experts.install(self._model, self._step)
        leaves.install(self._model, backbone, unhooked, self._step)
        self._head = LanguageHead(modules)
        self._reduce_to_the_head(backbone)

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: Cache) -> Tensor:
        self._step.batch = batch
        self._step.cache = cache
        self._step.embeddings = embeddings.to(self._step.dtype)[None]
        inputs = self._for_the_backbone or images.decoder_inputs(batch)
        output = self._run_backbone(input_ids=batch.tokens[None], use_cache=False, **inputs)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def alignments(self, embeddings: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """For a batch of one chunk: [tokens, alignment heads, the encoder's tokens]."""
        heads = alignment_heads(self._model)
        self._step.aligned_heads = {self._cross_names[layer]: heads[layer] for layer in heads}
        self._step.alignments = []
        try:
            self.hidden_states(embeddings, batch, cache)
        finally:
            self._step.aligned_heads = {}
        return torch.cat(self._step.alignments, dim=1)

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        self._step.segments = segments
        self._step.hidden = _HiddenStates(hidden[None])
        inputs: dict[str, object] = {"inputs_embeds": hidden[None]}
        if self._cross_names:  # so that the encoder is not called
            inputs = {"encoder_outputs": BaseModelOutput(hidden[None])}
        logits: Tensor = self._model(**inputs, use_cache=False).logits[0]
        return logits

    def _reduce_to_the_head(self, backbone: nn.Module) -> None:
        """Calling the model then runs its head and what follows that, such as Gemma's soft cap."""
        head = self._model.get_output_embeddings()
        head.forward = self._run_head
        for module in self._model.modules():
            parts = set(module.modules())
            if backbone in parts and head not in parts:
                module.forward = lambda *_, **__: self._step.hidden

    def _run_head(self, x: Tensor) -> Tensor:
        return self._head(x[0].to(self._step.kernels.dtype), self._step.segments)[None]


class _HiddenStates:
    """Stands for any of transformers' outputs, with the last hidden states and nothing else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def __getattr__(self, name: str) -> None:
        return None


class _DecoderStep(Step):
    hidden: _HiddenStates
    segments: Sequence[Segment]


def _give_only_hidden_states(view: PreTrainedModel) -> None:
    """Training often leaves these on in a config."""
    for config in (view.config, view.config.get_text_config()):
        config.output_router_logits = False
        config.output_hidden_states = False
