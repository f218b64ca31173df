"""Lower a loaded PEFT model to an Adapter, by finding where it differs from its base."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
from peft.tuners.ln_tuning.layer import LNTuningLayer
from peft.tuners.lora.layer import Embedding as LoraEmbedding
from peft.tuners.trainable_tokens.layer import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from serve_app.adapters.adapter import Adapter, Layer, LinearChange, TokenChange
from serve_app.adapters.peft.formulas import NAME, linear_change, with_bias, with_weight
from serve_app.base.linears import is_linear, is_unquantized, weight_matrix
from serve_app.errors import UnsupportedError
from serve_app.messages import BASE_NAME

Change = TypeVar("Change", LinearChange, TokenChange)

PREFIX_METHODS = ("PREFIX_TUNING", "CARTRIDGE")
_NEED_THE_WHOLE_MODEL = {
    "LILY": "Lily routes on the mean of all tokens in a call",
    "XLORA": "X-LoRA runs the model twice",
    "SHADOW": "Shadow runs a second network with a cache of its own",
    "ADAPTION_PROMPT": "an adaption prompt changes attention itself",
}


def base_adapter(model: PreTrainedModel) -> Adapter:
    return Adapter(BASE_NAME, model.config.get_text_config().vocab_size)


def whole_model(model: Any, digest: str) -> Adapter:
    """The adapter for the padded engine, which runs `model` as it is."""
    config = getattr(model, "active_peft_config", None)
    virtual = getattr(config, "num_virtual_tokens", None) or 0
    adapter = replace(base_adapter(model), digest=digest, virtual_tokens=virtual, model=model)
    tasks = getattr(config, "num_tasks", None) or getattr(config, "n_tasks", None) or 0
    return replace(adapter, task_count=tasks)


def why_never_batched(config: Mapping[str, Any]) -> str | None:
    """For the methods that cannot share a batch, a phrase that can follow 'because'."""
    if config.get("sample_at_inference"):
        return "it draws random numbers in every layer"
    if config.get("layer_replication"):
        return "it changes the number of layers"
    method = config.get("peft_type")
    return _NEED_THE_WHOLE_MODEL.get(method) if isinstance(method, str) else None


@torch.no_grad()
def lower(whole: Adapter, base: PreTrainedModel, formulas: bool = True) -> Adapter:
    """Without `formulas`, every module that differs is left to PEFT's own layer."""
    if not whole.task_count:
        return _Lowering(whole, base, formulas, None).adapter()
    tasks = [_Lowering(whole, base, formulas, task).adapter() for task in range(whole.task_count)]
    return replace(tasks[0], task_count=len(tasks), tasks=tuple(tasks))


class _Lowering:
    def __init__(
        self, whole: Adapter, base: PreTrainedModel, formulas: bool, task: int | None
    ) -> None:
        self._whole, self._base, self._formulas = whole, base, formulas
        self._model: Any = whole.model
        self._digest = whole.digest if task is None else f"{whole.digest}/task {task}"
        self._task_ids = None if task is None else torch.tensor([task], device=base.device)
        self._ends = {
            base.get_input_embeddings(): "embedding",
            base.get_output_embeddings(): "head",
        }
        self._linears: dict[str, LinearChange] = {}
        self._norms: dict[str, nn.Module] = {}
        self._layers: dict[str, Layer] = {}
        self._token_changes: dict[str, Any] = {}

    def adapter(self) -> Adapter:
        self._visit("", self._base, self._model.get_base_model())
        adapter = Adapter(
            self._digest,
            self._whole.vocabulary_size,
            self._linears,
            self._norms,
            self._layers,
            **self._token_changes,
            **self._virtual_tokens(),
        )
        invocation = getattr(self._model.active_peft_config, "alora_invocation_tokens", None)
        if not invocation:
            return adapter
        if self._layers:
            raise UnsupportedError("PEFT's own aLoRA layer needs the whole prompt in each call")
        inactive = base_adapter(self._base)
        if self._norms or self._token_changes:  # PEFT applies these to every token
            inactive = replace(adapter, digest=f"{self._digest}/inactive", linears={})
        return replace(adapter, invocation=tuple(invocation), inactive=inactive)

    def _virtual_tokens(self) -> dict[str, Any]:
        if not (count := self._whole.virtual_tokens):
            return {}
        config = self._model.active_peft_config
        if config.peft_type in PREFIX_METHODS:
            saved = self._model.prompt_encoder[NAME].embedding.weight
            name, tensor = "prefix", saved.view(count, config.num_layers, 2, -1)
        else:
            name, tensor = "prompt", self._model.get_prompt(1, self._task_ids)[0]
        return {"virtual_tokens": count, name: tensor.detach().to("cpu", self._base.dtype)}

    def _visit(self, name: str, original: nn.Module, adapted: nn.Module) -> None:
        adapted = _unwrapped(adapted)
        children = original._modules
        if not children:
            if not _is_same(original, adapted):
                self._lower_module(name, original, adapted)
        elif _is_same(original, adapted) and children.keys() == adapted._modules.keys():
            for key, child in children.items():
                if child is not None:
                    self._visit(f"{name}.{key}".lstrip("."), child, adapted.get_submodule(key))
        else:
            raise UnsupportedError(f"it changes {name} as a whole, and not its single layers")

    def _lower_module(self, name: str, original: Any, adapted: Any) -> None:
        if original in self._ends:
            if self._formulas and (tokens := _token_change(original, adapted)):
                self._token_changes[self._ends[original]] = self._stored(tokens)
                return
        elif is_linear(original):
            if self._formulas and (change := _linear_change(original, adapted)):
                self._linears[name] = self._stored(change)
                return
        elif any(parameter.ndim > 2 for parameter in original.parameters()):
            raise UnsupportedError(f"it changes the stacked experts in {name}")
        elif self._formulas and type(adapted) is type(original) and "Norm" in str(type(original)):
            self._norms[name] = adapted
            return
        takes_task = "task_ids" in inspect.signature(adapted.forward).parameters
        self._layers[name] = partial(adapted, task_ids=self._task_ids) if takes_task else adapted

    def _stored(self, change: Change) -> Change:
        """On the host. Matrices take the model's dtype; vectors are small, so they keep theirs."""
        tensors: dict[str, Any] = {
            key: tensor.detach().to("cpu", self._base.dtype if tensor.ndim == 2 else None)
            for key, tensor in vars(change).items()
            if tensor is not None
        }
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
    ours, theirs = (
        dict(chain(m._parameters.items(), m._buffers.items())) for m in (original, adapted)
    )
    return all(_equal(tensor, theirs.get(name)) for name, tensor in ours.items())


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
    change = linear_change(adapted) if is_peft_layer else LinearChange()
    if change and not _equal(original.weight, inner.weight):
        if not is_unquantized(original):
            return None
        change = with_weight(change, weight_matrix(original), weight_matrix(inner))
    if change and not _equal(original.bias, inner.bias):
        before = 0 if original.bias is None else original.bias.float()
        change = with_bias(change, inner.bias.float() - before)
    return change


def _token_change(original: Any, adapted: Any) -> TokenChange | None:
    is_peft_layer = isinstance(adapted, BaseTunerLayer)
    inner = adapted.get_base_layer() if is_peft_layer else adapted
    if type(inner) is not type(original) or type(original.weight) is not nn.Parameter:
        return None
    weight, a, b = inner.weight, None, None
    if isinstance(adapted, TrainableTokensLayer):
        weight = adapted.get_merged_weights([NAME])
    elif isinstance(adapted, LoraEmbedding):
        if adapted.lora_variant:
            return None
        scale = adapted._get_embed_scale()
        a = (
            adapted.lora_embedding_B[NAME].T
            * adapted.scaling[NAME]
            * (1 if scale is None else scale)
        )
        b = adapted.lora_embedding_A[NAME].T
    elif is_peft_layer:
        change = linear_change(adapted) if is_linear(original) else None
        if change is None or change.a is None or change.scale_out is not None:
            return None
        if change.shift is not None:
            return None
        a, b = change.a, change.b

    shared, bias = min(len(weight), len(original.weight)), getattr(inner, "bias", None)
    differs = torch.ones(len(weight), dtype=torch.bool, device=weight.device)
    differs[:shared] = (weight[:shared] != original.weight[:shared]).any(dim=1)
    if bias is not None:
        differs[:shared] |= bias[:shared] != original.bias[:shared]
    ids = differs.nonzero().flatten()
    if is_linear(original):
        return TokenChange(ids, weight[ids], None if bias is None else bias[ids], a, b)
    # Through the module itself, because Gemma's scales the rows that it looks up.
    return TokenChange(ids, torch.func.functional_call(inner, {"weight": weight}, ids), None, a, b)
