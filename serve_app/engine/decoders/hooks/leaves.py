"""Hook the modules that treat each token by itself: embeddings, linear layers and norms."""

from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from serve_app.base.experts import is_router, is_stacked
from serve_app.base.linears import is_linear
from serve_app.engine.decoders.hooks import experts, gates, linears, norms, peft_layers
from serve_app.engine.decoders.hooks.step import Step
from serve_app.engine.kernels.contract import Kernels
from serve_app.private.torch import children_of, own_parameters


def activation_dtype(backbone: nn.Module, kernels: Kernels) -> torch.dtype:
    return kernels.dtype if _can_widen(backbone) else kernels.model_dtype


def fuse_gates(view: PreTrainedModel, modules: set[nn.Module], step: Step) -> set[nn.Module]:
    """Returns those of `modules` that are left for `install`."""
    unhooked = set(modules)
    for name, module in view.named_modules():
        if module in unhooked:
            unhooked.difference_update(gates.install(name, module, step))
    return unhooked


def install(view: PreTrainedModel, stack: nn.Module, unhooked: set[nn.Module], step: Step) -> None:
    """`stack` is the encoder or the decoder that `unhooked` are in."""
    vocabulary_size = view.config.get_text_config().vocab_size
    for name, module in view.named_modules():
        if module not in unhooked or children_of(module):
            continue
        if isinstance(module, nn.Embedding) and module.num_embeddings == vocabulary_size:
            _accept_added_tokens(module)
        if is_linear(module):
            linears.install(name, module, step)
        elif not norms.install(name, module, step) and own_parameters(module):
            if is_router(module):
                experts.install_router(name, module, step)
            peft_layers.install(name, module, step)
    if step.dtype != step.kernels.model_dtype:
        _widen(stack, step.dtype)


def give_embeddings(embedding: nn.Module, step: Step) -> set[nn.Module]:
    """The engine looks tokens up itself. Returns the module that it has taken over."""
    embedding.forward = lambda _: step.embeddings
    return {embedding}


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
