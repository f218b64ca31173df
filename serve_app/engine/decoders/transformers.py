"""The decoder of any other model: transformers' own class, with our kernels hooked into it."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.base.experts import is_router, is_stacked
from serve_app.base.linears import is_linear
from serve_app.base.towers import backbone_of
from serve_app.base.views import make_view
from serve_app.engine.cache.specs import CacheSpecs
from serve_app.engine.cache.storage import Cache
from serve_app.engine.decoders.hooks import (
    attention,
    experts,
    gates,
    linears,
    long_rope,
    mixers,
    norms,
    peft_layers,
)
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.model.batch import Batch, Segment
from serve_app.engine.model.ends import Head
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

        can_widen = _can_widen(backbone)
        dtype = modules.kernels.dtype if can_widen else modules.kernels.model_dtype
        self._step = _DecoderStep(modules, dtype)
        # These two copy modules, which they cannot do once those hold other hooks.
        if specs.long_after:
            long_rope.install(self._model, specs.long_after, self._step)
        unhooked = set(backbone.modules()) - {self._model.get_input_embeddings()}
        for name, module in self._model.named_modules():
            if module in unhooked:
                unhooked.difference_update(gates.install(name, module, self._step))
        attention.install(self._model, self._step)
        mixers.install(self._model, specs.states, self._step)
        experts.install(self._model, self._step)
        self._hook_leaves(unhooked)
        if dtype != modules.kernels.model_dtype:
            _widen(backbone, dtype)

        self._model.get_input_embeddings().forward = lambda _: self._step.embeddings
        self._head = Head(modules)
        self._reduce_to_the_head(backbone)

    def hidden_states(self, embeddings: Tensor, batch: Batch, cache: Cache) -> Tensor:
        self._step.batch = batch
        self._step.cache = cache
        self._step.embeddings = embeddings.to(self._step.dtype)[None]
        output = self._run_backbone(
            input_ids=batch.tokens[None], position_ids=batch.positions[None], use_cache=False
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, segments: Sequence[Segment]) -> Tensor:
        self._step.segments = segments
        self._step.hidden = _HiddenStates(hidden[None])
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits

    def _hook_leaves(self, unhooked: set[nn.Module]) -> None:
        vocabulary_size = self._model.config.get_text_config().vocab_size
        for name, module in self._model.named_modules():
            if module not in unhooked or module._modules:
                continue
            if isinstance(module, nn.Embedding) and module.num_embeddings == vocabulary_size:
                _accept_added_tokens(module)
            if is_linear(module):
                linears.install(name, module, self._step)
            elif not norms.install(name, module, self._step) and module._parameters:
                if is_router(module):
                    experts.install_router(name, module, self._step)
                peft_layers.install(name, module, self._step)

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
    embeddings: Tensor
    hidden: _HiddenStates
    segments: Sequence[Segment]


def _give_only_hidden_states(view: PreTrainedModel) -> None:
    """Training often leaves these on in a config."""
    for config in (view.config, view.config.get_text_config()):
        config.output_router_logits = False
        config.output_hidden_states = False


def _accept_added_tokens(embedding: Any) -> None:
    """For Gemma's embeddings of each layer. An adapter that adds tokens brings its own table."""
    look_up = embedding.forward
    embedding.forward = lambda ids: look_up(ids.clamp(max=embedding.num_embeddings - 1))


def _other_weights(backbone: nn.Module) -> list[Any]:
    """The modules whose weights PyTorch will compute with. An embedding's are only looked up."""
    return [
        module
        for module in backbone.modules()
        if not (is_linear(module) or is_stacked(module) or isinstance(module, nn.Embedding))
    ]


def _can_widen(backbone: nn.Module) -> bool:
    """Whether those weights are all small, so that they can be held in the activations' dtype."""
    for module in _other_weights(backbone):
        is_small = is_router(module) or isinstance(module, nn.Conv1d)
        if not is_small and any(each.ndim > 1 for each in module.parameters(recurse=False)):
            return False
    return True


def _widen(backbone: nn.Module, dtype: torch.dtype) -> None:
    """Activations then need no conversion on their way from one kernel to the next."""
    for module in _other_weights(backbone):
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
