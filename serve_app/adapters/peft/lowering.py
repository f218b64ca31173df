"""Lower a loaded PEFT model to tensors, by finding where it differs from its base."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from peft.tuners.ln_tuning.layer import LNTuningLayer
from peft.tuners.lora.layer import Embedding as LoraEmbedding
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.adapters.adapter import (
    Layer,
    LinearChange,
    LoweredAdapter,
    PeftAdapter,
    SegmentedAdapter,
    TokenChange,
    base_adapter,
)
from serve_app.adapters.peft.formulas import (
    NAME,
    expert_factors,
    linear_change,
    with_bias,
    with_weight,
)
from serve_app.adapters.peft.rewrites import unpark, unparked
from serve_app.base.encoders import POOLER, encoder_of, is_encoder, token_embedding
from serve_app.base.experts import is_router, is_stacked
from serve_app.base.linears import is_linear, is_unquantized, weight_matrix
from serve_app.base.views import private_bytes
from serve_app.errors import UnsupportedError
from serve_app.private.peft import embedding_scale
from serve_app.private.torch import children_of, own_tensors

Change = TypeVar("Change", LinearChange, TokenChange)

PREFIX_METHODS = ("PREFIX_TUNING", "CARTRIDGE")
_NEED_THE_WHOLE_MODEL = {
    "LILY": "Lily routes on the mean of all tokens in a call",
    "XLORA": "X-LoRA runs the model twice",
    "SHADOW": "Shadow runs a second network with a cache of its own",
    "ADAPTION_PROMPT": "an adaption prompt changes attention itself",
}


def whole_model(model: Any, digest: str) -> PeftAdapter:
    config = getattr(model, "active_peft_config", None)
    return PeftAdapter(
        digest=digest,
        vocabulary_size=model.config.get_text_config().vocab_size,
        virtual_tokens=getattr(config, "num_virtual_tokens", None) or 0,
        model=model,
        task_count=getattr(config, "num_tasks", None) or getattr(config, "n_tasks", None) or 0,
    )


def why_never_batched(config: Mapping[str, Any]) -> str | None:
    """For the methods that cannot share a batch, a phrase that can follow 'because'."""
    if config.get("sample_at_inference"):
        return "it draws random numbers in every layer"
    if config.get("layer_replication"):
        return "it changes the number of layers"
    method = config.get("peft_type")
    return _NEED_THE_WHOLE_MODEL.get(method) if isinstance(method, str) else None


@torch.no_grad()
def lower(
    whole: PeftAdapter, base: PreTrainedModel, task_id: int | None = None, formulas: bool = True
) -> LoweredAdapter:
    """Without `formulas`, every module that differs is left to PEFT's own layer."""
    return _Lowering(whole, base, formulas, task_id).adapter()


class _Lowering:
    def __init__(
        self, whole: PeftAdapter, base: PreTrainedModel, formulas: bool, task_id: int | None
    ) -> None:
        self._whole = whole
        self._model: Any = whole.model
        self._base = base
        self._formulas = formulas
        self._digest = whole.digest
        self._task_ids = None
        if task_id is not None:
            self._digest = f"{whole.digest}/task {task_id}"
            self._task_ids = torch.tensor([task_id], device=base.device)
        self._ends = {
            token_embedding(base): "embedding",
            base.get_output_embeddings(): "head",
        }
        self._linears: dict[str, LinearChange] = {}
        self._norms: dict[str, dict[str, Tensor]] = {}
        self._layers: dict[str, nn.Module] = {}
        self._token_changes: dict[str, Any] = {}

    def adapter(self) -> LoweredAdapter:
        if is_encoder(self._base.config):
            self._visit_encoder()
        else:
            self._visit("", self._base, self._model.get_base_model())
        adapter = LoweredAdapter(
            digest=self._digest,
            vocabulary_size=self._whole.vocabulary_size,
            linears=self._linears,
            norms=self._norms,
            **self._token_changes,
            **self._virtual_tokens(),
        )
        invocation = getattr(self._model.active_peft_config, "alora_invocation_tokens", None)
        if invocation and self._layers:
            raise UnsupportedError("PEFT's own aLoRA layer needs the whole prompt in each call")
        if invocation:
            return replace(adapter, invocation=tuple(invocation), inactive=self._inactive(adapter))
        if self._layers:
            return self._with_layers(adapter)
        return adapter

    def _inactive(self, adapter: LoweredAdapter) -> LoweredAdapter:
        if self._norms or self._token_changes:  # PEFT applies these to every token
            return replace(adapter, digest=f"{self._digest}/inactive", linears={})
        return base_adapter(self._base)

    def _with_layers(self, adapter: LoweredAdapter) -> SegmentedAdapter:
        layers: dict[str, Layer] = {}
        for name, module in self._layers.items():
            unpark(module)
            layers[name] = module
            if "task_ids" in inspect.signature(module.forward).parameters:
                layers[name] = partial(module, task_ids=self._task_ids)
        layer_bytes = private_bytes(self._layers.values(), self._base)
        return SegmentedAdapter(**vars(adapter), layers=layers, layer_bytes=layer_bytes)

    def _virtual_tokens(self) -> dict[str, Any]:
        count = self._whole.virtual_tokens
        if not count:
            return {}
        config = self._model.active_peft_config
        if config.peft_type in PREFIX_METHODS:
            saved = self._model.prompt_encoder[NAME].embedding.weight
            # For an encoder-decoder PEFT doubles the layers' prefixes, and drops every other one.
            stride = config.num_transformer_submodules
            layers = torch.arange(config.num_layers) * stride % config.num_layers
            prefix = saved.view(count, config.num_layers, 2, -1)[:, layers]
            return {"virtual_tokens": count, "prefix": self._on_the_host(prefix)}
        if self._base.config.is_encoder_decoder:
            self._embed_as_peft_does()
        prompt = self._model.get_prompt(1, self._task_ids)[0, :count]  # as `generate` takes it
        return {"virtual_tokens": count, "prompt": self._on_the_host(prompt)}

    def _embed_as_peft_does(self) -> None:
        """It embeds the encoder's tokens itself, with the first embedding that it finds."""
        theirs = self._model.word_embeddings
        ours = self._base.get_encoder().embed_tokens
        if not _is_same(ours, theirs):
            name = next(name for name, each in self._base.named_modules() if each is ours)
            self._layers[name] = theirs

    def _on_the_host(self, tensor: Tensor) -> Tensor:
        """Matrices take the model's dtype. Vectors are small, so they keep theirs."""
        return tensor.detach().to("cpu", self._base.dtype if tensor.ndim > 1 else None)

    def _visit_encoder(self) -> None:
        adapted = encoder_of(self._model)
        for name, part in self._base.named_children():
            if name != POOLER:
                self._visit(name, part, adapted.get_submodule(name))

    def _visit(self, name: str, original: nn.Module, adapted: nn.Module) -> None:
        adapted = _unwrapped(adapted)
        children = children_of(original)
        if is_stacked(original):
            self._lower_experts(name, original, adapted)
        elif not children:
            if not _is_same(original, adapted):
                self._lower_module(name, original, adapted)
        elif _is_same(original, adapted) and children.keys() == children_of(adapted).keys():
            for key, child in children.items():
                if child is not None:
                    self._visit(f"{name}.{key}".lstrip("."), child, adapted.get_submodule(key))
        else:
            raise UnsupportedError(f"it changes {name} as a whole, and not its single layers")

    def _lower_experts(self, name: str, original: nn.Module, adapted: Any) -> None:
        """PEFT wraps the module once for each weight that it targets."""
        while isinstance(adapted, ParamWrapper) and adapted.get_param().ndim == 3:
            change = expert_factors(adapted).change(
                adapted.lora_A[NAME].weight, adapted.lora_B[NAME].weight, adapted.scaling[NAME]
            )
            self._linears[f"{name}.{adapted.parameter_name}"] = self._stored(change)
            adapted = adapted.base_layer
        pairs = zip_longest(original.modules(), adapted.modules())
        if not all(_is_same(ours, theirs) for ours, theirs in pairs):
            raise UnsupportedError(f"it changes the experts in {name} by more than a LoRA")

    def _lower_module(self, name: str, original: Any, adapted: Any) -> None:
        is_matrix = original in self._ends or is_linear(original)
        if not is_matrix and any(parameter.ndim > 2 for parameter in original.parameters()):
            raise UnsupportedError(f"it changes {name}, whose weight is no matrix")
        if not (self._formulas and self._apply_a_formula(name, original, adapted)):
            self._layers[name] = adapted

    def _apply_a_formula(self, name: str, original: Any, adapted: Any) -> bool:
        """Returns whether there is one."""
        if original in self._ends:
            token_change = _token_change(original, adapted)
            if token_change:
                self._token_changes[self._ends[original]] = self._stored(token_change)
            return token_change is not None
        if is_linear(original) or is_router(original):
            change = _linear_change(original, adapted)
            if change:
                self._linears[name] = self._stored(change)
            return change is not None
        is_norm = type(adapted) is type(original) and "Norm" in str(type(original))
        if is_norm:
            self._norms[name] = {key: p.detach().cpu() for key, p in adapted.named_parameters()}
        return is_norm

    def _stored(self, change: Change) -> Change:
        parts = {key: part for key, part in vars(change).items() if part is not None}
        tensors: dict[str, Any] = {key: self._on_the_host(part) for key, part in parts.items()}
        return replace(change, **tensors)


def _unwrapped(module: Any) -> Any:
    """The module that does the work, if `module` only passes its calls on."""
    if isinstance(module, ModulesToSaveWrapper):
        return _unwrapped(module.modules_to_save[NAME])
    if isinstance(module, LNTuningLayer):
        return _unwrapped(module.ln_tuning_layers[NAME])
    if isinstance(module, TrainableTokensWrapper):
        return module.token_adapter
    return module


def _is_same(original: nn.Module, adapted: nn.Module) -> bool:
    """Whether they have the same class and the same tensors. Their children are not compared."""
    if type(original) is not type(adapted):
        return False
    theirs = own_tensors(adapted)
    return all(_equal(tensor, theirs.get(name)) for name, tensor in own_tensors(original).items())


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape != second.shape:
        return False
    return first.data_ptr() == second.data_ptr() or torch.equal(first, second)


def _linear_change(original: Any, adapted: Any) -> LinearChange | None:
    is_peft_layer = isinstance(adapted, BaseTunerLayer)
    inner = adapted.get_base_layer() if is_peft_layer else adapted
    if type(inner) is not type(original):
        return None
    with unparked(adapted):
        change = linear_change(adapted) if is_peft_layer else LinearChange()
        if change and not _equal(original.weight, inner.weight):
            if not is_unquantized(inner):
                return None
            change = with_weight(change, weight_matrix(original), weight_matrix(inner))
    if change and is_router(original):  # its product is its own, so a term can only be added to it
        only_adds = change.scale_in is None and change.scale_out is None
        return change if only_adds and _is_same(original, inner) else None
    if change and not _equal(original.bias, inner.bias):
        before = 0 if original.bias is None else original.bias.float()
        change = with_bias(change, inner.bias.float() - before)
    return change


def _token_change(original: Any, adapted: Any) -> TokenChange | None:
    is_peft_layer = isinstance(adapted, BaseTunerLayer)
    inner = adapted.get_base_layer() if is_peft_layer else adapted
    if type(inner) is not type(original) or type(original.weight) is not nn.Parameter:
        return None
    weight = inner.weight
    a = b = None
    if isinstance(adapted, TrainableTokensLayer):
        weight = adapted.get_merged_weights([NAME])
    elif isinstance(adapted, LoraEmbedding):
        if adapted.lora_variant:
            return None
        a = adapted.lora_embedding_B[NAME].T * adapted.scaling[NAME] * embedding_scale(adapted)
        b = adapted.lora_embedding_A[NAME].T
    elif is_peft_layer:
        change = linear_change(adapted) if is_linear(original) else None
        if change is None or change.a is None or change.scale_out is not None:
            return None
        if change.shift is not None:
            return None
        a = change.a
        b = change.b

    shared = min(len(weight), len(original.weight))
    bias = getattr(inner, "bias", None)
    differs = torch.ones(len(weight), dtype=torch.bool, device=weight.device)
    differs[:shared] = (weight[:shared] != original.weight[:shared]).any(dim=1)
    if bias is not None:
        differs[:shared] |= bias[:shared] != original.bias[:shared]
    ids = differs.nonzero().flatten()
    if is_linear(original):
        return TokenChange(ids, weight[ids], None if bias is None else bias[ids], a, b)
    # Through the module itself, because Gemma's scales the rows that it looks up.
    return TokenChange(ids, torch.func.functional_call(inner, {"weight": weight}, ids), None, a, b)
