"""Find where an adapter's tensors belong in the base, whichever class it was trained as."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from serve_app.base.experts import is_stacked
from serve_app.base.towers import removed_towers
from serve_app.private.torch import children_of
from serve_app.private.transformers import ignored_tensor_patterns

PEFT_PREFIX = "base_model.model."
_WRAPPERS = re.compile(
    r"^(module\.)+|(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_ADAPTER_NAME = re.compile(r"\.(modules_to_save(\.default)?|default)(?=\.|$)")
_OTHER_NAME_OF_THE_HEAD = "unembed_tokens"  # Tinker's


def plain_name(name: str) -> str:
    """Less what torch.compile, DDP, FSDP and PEFT's name for the adapter add."""
    return _ADAPTER_NAME.sub("", _WRAPPERS.sub("", name))


@dataclass(frozen=True)
class TensorMap:
    names: dict[str, str]
    """For each saved tensor that is needed, its name from the root of the base."""
    modules: dict[str, str]
    """For each module that has tensors, its name when it was trained and its name in the base."""
    unplaced: list[str]
    """Those of `names` that are in no module of the base. PEFT may still know them."""
    harmless: list[str]
    """Saved tensors of parts that text does not use, such as a vision tower."""
    untrained: list[str]
    """Saved tensors of layers that the base lacks, which still add nothing."""


def map_tensors(tensors: Mapping[str, Tensor], model: PreTrainedModel) -> TensorMap:
    finder = _Finder(model)
    found = TensorMap(names={}, modules={}, unplaced=[], harmless=[], untrained=[])
    has_wrapper = any("language_model." in name for name in tensors)
    for saved in tensors:
        bare = re.sub(rf"^({re.escape(PEFT_PREFIX)})+", "", saved)
        name = finder.current_name(bare)
        module = finder.module_of(name)
        if module:
            found.modules[bare.removesuffix(name.removeprefix(module))] = module
        elif finder.is_unused_by_text(bare, name) or (
            has_wrapper and "language_model." not in bare and not finder.is_inside(name)
        ):
            found.harmless.append(saved)
            continue
        elif _was_never_trained(saved, tensors, finder.is_inside(name)):
            found.untrained.append(saved)
            continue
        else:
            found.unplaced.append(saved)
        found.names[saved] = name
    return found


def _was_never_trained(name: str, tensors: Mapping[str, Tensor], is_inside: bool) -> bool:
    """A LoRA on a layer that took no part in training still has the zeros that B began with."""
    b = tensors.get(name.replace(".lora_A.", ".lora_B."))
    is_lora = ".lora_A." in name or ".lora_B." in name
    return is_inside and is_lora and ".experts." not in name and b is not None and not b.any()


class _Finder:
    def __init__(self, model: PreTrainedModel) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        self._modules = modules
        self._towers = removed_towers(model)
        self._ignored = ignored_tensor_patterns(model)
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        head = model.get_output_embeddings()
        self._head = next((name for name, module in modules.items() if module is head), "lm_head")
        # The names that a class with less around it would count from: the root comes first.
        inner = [model.base_model]
        if not model.config.is_encoder_decoder:
            decoder = model.get_decoder()
            inner += [decoder, getattr(decoder, "model", decoder)]  # Llama 4's has a head
        self._roots = [name for name, module in modules.items() if module in (model, *inner)]

    def current_name(self, saved: str) -> str:
        if self.module_of(saved):
            return saved
        renamed: str = rename_source_key(saved, self._renamings, [])[0]
        if self.module_of(renamed):
            return renamed
        parts = saved.split(".")
        while len(parts) > 1 and parts[0] in ("model", "language_model"):
            parts = parts[1:]
        if parts[0] in (self._head.split(".")[-1], _OTHER_NAME_OF_THE_HEAD):
            return ".".join([self._head, *parts[1:]])
        candidates = (f"{root}.{'.'.join(parts)}".lstrip(".") for root in self._roots)
        return next(filter(self.is_inside, candidates), renamed)

    def module_of(self, name: str) -> str | None:
        """The module that a tensor of this name belongs to, if the base has it."""
        parts = name.split(".")
        for length in range(len(parts) - 1, 0, -1):
            module = self._modules.get(".".join(parts[:length]))
            if module is not None:
                # `experts.0.up_proj` names a layer that has since been stacked into `experts`.
                is_leaf = not children_of(module) or is_stacked(module)
                holds_it = is_leaf and not parts[length].isdigit()
                return ".".join(parts[:length]) if holds_it else None
        return None

    def is_inside(self, name: str) -> bool:
        """Whether the name leads into the base's layers, though perhaps to none that it has."""
        return any(
            f"{root}.{name.removeprefix(root).lstrip('.').split('.')[0]}".lstrip(".")
            in self._modules.keys() - self._roots
            for root in self._roots
            if name.startswith(root)
        )

    def is_unused_by_text(self, saved: str, name: str) -> bool:
        in_tower = any(f".{tower}." in f".{saved}" for tower in self._towers)
        return in_tower or any(re.search(pattern, name) for pattern in self._ignored)
