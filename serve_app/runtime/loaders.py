"""Load an adapter: read it, convert it, and verify it.

There are two roads. On the first, PEFT applies the adapter and its logits are compared with the
engine's. A plain LoRA is then also converted without PEFT. If both give the same tensors, later
adapters of that layout take the direct road, which only copies.
"""

import logging
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from cachetools import LRUCache
from transformers import PreTrainedModel

from serve_app.adapters.adapter import LoweredAdapter, PeftAdapter, Tier
from serve_app.adapters.direct import Recipe, layout_of, recipe_from
from serve_app.adapters.heads.choice import Heads
from serve_app.adapters.heads.kinds import Classifier, Head
from serve_app.adapters.heads.on_encoders import label_count
from serve_app.adapters.peft.apply import AppliedAdapter, apply_adapter
from serve_app.adapters.peft.lowering import whole_model
from serve_app.adapters.peft.towers import adapt_towers, tower_tensors
from serve_app.adapters.read import SavedAdapter, read_adapter
from serve_app.adapters.training import BaseNames, other_config
from serve_app.base.encoders import is_encoder, without_peft
from serve_app.base.load import Base
from serve_app.base.packed import with_weights
from serve_app.engine.assembly import Engines
from serve_app.engine.first_pass import NO_EFFECT, first_logits, sample_tokens
from serve_app.engine.interface import Admission, Engine
from serve_app.engine.process import on_a_passing_thread, release_freed_memory
from serve_app.engine.streams import on_the_loading_stream
from serve_app.errors import UnsupportedError, listed
from serve_app.files.locate import Artifact
from serve_app.files.versions import unchanged
from serve_app.findings import Code, Finding, enforce, refuse_unless_allowed
from serve_app.messages import AdapterInfo
from serve_app.runtime.loaded import LoadedAdapter
from serve_app.settings import ModelSettings
from serve_app.text.config import TextConfigs
from serve_app.text.generation_config import saved_generation_config, unapplied_settings

logger = logging.getLogger(__name__)

_REMEMBERED_LAYOUTS = 64
_LARGEST_DIRECT_VALUE = 100  # larger weights may overflow, which only a forward pass shows


@dataclass(frozen=True)
class _Converted:
    engine: Engine
    admission: Admission
    has_effect: bool
    tensors_applied: int
    lost: tuple[str, ...] = ()
    adapted: PreTrainedModel | None = None
    """The model that PEFT has changed, if it was used."""


class AdapterLoader:
    """Any thread may use it, while rows run."""

    def __init__(
        self, settings: ModelSettings, base: Base, engines: Engines, text_configs: TextConfigs
    ) -> None:
        self.allow = settings.allow
        self._base = base
        self._engines = engines
        self.heads = Heads(base)
        self._text_configs = text_configs
        self._base_names = BaseNames(base, settings.base_model)
        self._recipes = LRUCache[Hashable, Recipe](_REMEMBERED_LAYOUTS)
        self._recipes_lock = threading.Lock()
        self._one_peft_load = threading.Lock()

    def load(
        self,
        name: str,
        artifact: Artifact,
        chose_the_base: bool = False,
        may_be_untrained: bool = False,
    ) -> LoadedAdapter:
        """`chose_the_base` is for the adapter in `model`, whose base is right by definition."""
        allow = [*self.allow, Code.NO_EFFECT] if may_be_untrained else self.allow
        return on_a_passing_thread(self._load, name, artifact, chose_the_base, allow)

    def read(self, artifact: Artifact) -> SavedAdapter:
        return read_adapter(artifact, is_encoder(self._base.model.config))

    def apply(
        self, artifact: Artifact, saved: SavedAdapter, base: PreTrainedModel
    ) -> AppliedAdapter:
        """With PEFT, to a view of `base`, whose weights must be real."""
        if self.heads.needs_its_class(artifact, saved):
            base = self.heads.to_adapt(artifact, saved, base)
        return apply_adapter(saved, base)

    def changes_only_towers(self, saved: SavedAdapter) -> bool:
        return bool(saved.tensors) and len(tower_tensors(saved, self._base)) == len(saved.tensors)

    def _load(
        self, name: str, artifact: Artifact, chose_the_base: bool, allow: list[Code]
    ) -> LoadedAdapter:
        with unchanged(artifact), on_the_loading_stream(self._base.model.device):
            saved = self.read(artifact)
            text_config = self._text_configs.of_adapter(artifact, saved.side_digests)
            findings = [*artifact.findings, *other_config(name, saved, self._base)]
            if chose_the_base:
                self._base_names.accept(saved)
            findings += self._base_names.check(name, saved)
            refuse_unless_allowed(findings, allow)  # before the slow part
            converted = self._convert(artifact, saved)
            tokenizer = text_config.vocabulary.tokenizer
            pad_id = tokenizer.pad_token_id if artifact.tokenizer_folder else None
            head = self.heads.of_adapter(artifact, saved, converted.adapted, pad_id)
            if head:
                text_config = replace(text_config, appends_eos=False)  # its inputs had it
            else:
                findings += unapplied_settings(name, saved_generation_config(artifact))
            if head and head.rules and not chose_the_base:  # the setting is meant for `model`
                text_config = replace(text_config, chat_template=text_config.saved_template)
            towers = adapt_towers(saved, self._base, self._one_peft_load)
        if towers and towers.damage:
            message = f"{name!r} refuses images: its tensors do not fit the towers. {towers.damage}"
            findings.append(Finding(Code.NO_IMAGES, message))
        if towers and towers.tensors:
            applied = converted.tensors_applied + towers.tensors
            converted = replace(converted, has_effect=True, tensors_applied=applied)
        findings += _conversion_findings(name, saved, converted)
        enforce(findings, allow)
        self._base_names.presume(saved)
        return LoadedAdapter(
            name=name,
            version=saved.version,
            engine=converted.engine,
            admission=converted.admission,
            text_config=text_config,
            findings=tuple(findings),
            nbytes=converted.admission.nbytes + sum(each.nbytes for each in (head, towers) if each),
            head=head,
            towers=towers,
            info=_logged_info(name, saved, converted, head),
        )

    def _convert(self, artifact: Artifact, saved: SavedAdapter) -> _Converted:
        if self.changes_only_towers(saved):
            admission = self._engines.admit_base()
            return _Converted(self._engines.default, admission, has_effect=False, tensors_applied=0)
        layout = layout_of(saved) if saved.largest_value <= _LARGEST_DIRECT_VALUE else None
        if self.heads.needs_its_class(artifact, saved):
            layout = None
        recipe = self._recipe(layout)
        if recipe is None:
            with self._one_peft_load:
                recipe = self._recipe(layout)  # the load before may have made it
                if recipe is None:
                    try:
                        return self._convert_with_peft(artifact, saved, layout)
                    finally:
                        release_freed_memory()
        return self._convert_directly(saved, recipe)

    def _recipe(self, layout: Hashable | None) -> Recipe | None:
        if layout is None:
            return None
        with self._recipes_lock:
            return self._recipes.get(layout)

    def _convert_directly(self, saved: SavedAdapter, recipe: Recipe) -> _Converted:
        engine = self._engines.default
        admission = engine.admit(recipe.convert(saved), self._base.model)
        has_effect = recipe.has_effect(saved)
        reason = f"{admission.reason}, like an adapter of its layout that matched PEFT"
        applied = len(saved.tensors) - len(tower_tensors(saved, self._base))
        return _Converted(engine, replace(admission, reason=reason), has_effect, applied)

    def _convert_with_peft(
        self, artifact: Artifact, saved: SavedAdapter, layout: Hashable | None
    ) -> _Converted:
        base = with_weights(self._base.model)
        applied = self.apply(artifact, saved, base)
        whole = whole_model(applied.model, saved.digest)
        has_effect = _try_out(saved, whole, base)
        recipe = recipe_from(saved, applied) if layout else None
        engine, admission = self._engines.admit(whole, base)
        if recipe:
            has_effect = recipe.has_effect(saved)  # so that both roads judge alike
        # With weights of zero, a wrong recipe would give the right tensors too.
        if recipe and has_effect and admission.tier is Tier.LOWERED:
            self._remember_if_equal(layout, recipe, saved, admission)
        tensor_map = applied.tensor_map
        unneeded = [*tensor_map.harmless, *tensor_map.untrained]
        if unneeded:
            logger.info("Text does not need %s of %s.", listed(unneeded, 3), saved.folder)
        applied_count = len(saved.tensors) - len(applied.lost) - len(unneeded)
        return _Converted(
            engine=engine,
            admission=admission,
            has_effect=has_effect,
            tensors_applied=applied_count,
            lost=tuple(applied.lost),
            adapted=without_peft(applied.model),
        )

    def _remember_if_equal(
        self, layout: Hashable, recipe: Recipe, saved: SavedAdapter, admission: Admission
    ) -> None:
        try:
            [direct] = self._convert_directly(saved, recipe).admission.variants
        except UnsupportedError:  # as for a term on the head
            return
        if isinstance(direct, LoweredAdapter) and direct.equals(admission.variants[0]):
            with self._recipes_lock:
                self._recipes[layout] = recipe


def _try_out(saved: SavedAdapter, whole: PeftAdapter, base: PreTrainedModel) -> bool:
    """Raises LoadError if it cannot answer. Returns whether it answers unlike the base."""
    tokens = sample_tokens(base, saved.config)
    adapted = first_logits(whole.model, tokens, whole.task_count, f"The adapter in {saved.folder}")
    plain = first_logits(base, tokens)
    return adapted.shape != plain.shape or bool((adapted - plain).abs().max() >= NO_EFFECT)


def _conversion_findings(
    name: str, saved: SavedAdapter, converted: _Converted
) -> Iterator[Finding]:
    if converted.lost:
        yield Finding(
            Code.LOST_TENSORS,
            f"PEFT does not keep the values of {listed(converted.lost, 3)} when it loads the "
            f"adapter {name!r}, so it would not answer as it was trained to. Merge it where it "
            "was trained, and serve the full model.",
        )
    has_a_head = saved.head or label_count(saved.tensors)  # which may be all that was trained
    if not converted.has_effect and not has_a_head:
        cause = "It was probably saved before it was trained: serve a later checkpoint."
        if getattr(saved.config, "lora_alpha", None) == 0:
            cause = "Its lora_alpha is 0: set the value that it was trained with."
        yield Finding(Code.NO_EFFECT, f"The adapter {name!r} changes nothing. {cause}")


def _logged_info(
    name: str, saved: SavedAdapter, converted: _Converted, head: Head | None
) -> AdapterInfo:
    head_tensors = len(saved.head)
    info = AdapterInfo(
        name=name,
        method=saved.method,
        rank=getattr(saved.config, "r", None),
        tensors_applied=converted.tensors_applied + head_tensors,
        tensors_saved=len(saved.tensors) + head_tensors,
        engine=converted.engine.name,
        tier=converted.admission.tier.value,
        engine_reason=converted.admission.reason,
        version=saved.version,
        labels=head.labels if isinstance(head, Classifier) else None,
        task=head.task if head else "generate",
    )
    logger.info(
        "Adapter %(name)r (%(method)s, version %(version)s): %(tensors_applied)d of "
        "%(tensors_saved)d tensors applied. Engine: %(engine)s, because %(engine_reason)s.",
        vars(info),
    )
    return info
