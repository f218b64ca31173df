"""Load an adapter: describe it, convert it, verify it, and assemble it.

There are two roads. On the first, PEFT applies the adapter and its logits are compared with the
engine's. A LoRA or DoRA is then also converted without PEFT. If both give the same tensors, later
adapters of that layout take the direct road, which follows that recipe.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from serve_app.adapters.adapter import LoweredAdapter
from serve_app.adapters.direct import Recipe, has_effect
from serve_app.adapters.heads.choice import Heads
from serve_app.adapters.heads.kinds import Classifier, Head
from serve_app.adapters.heads.on_encoders import label_count
from serve_app.adapters.peft.towers import adapt_towers
from serve_app.adapters.read import SavedAdapter
from serve_app.adapters.rescaled.policy import Rescaling
from serve_app.adapters.training import BaseNames
from serve_app.base.load import Base
from serve_app.engine.assembly import Engines
from serve_app.engine.process import on_a_passing_thread, release_freed_memory
from serve_app.engine.proofs import Proofs
from serve_app.engine.streams import on_the_loading_stream
from serve_app.errors import listed
from serve_app.files.locate import Artifact
from serve_app.files.versions import unchanged
from serve_app.findings import Code, Finding, enforce, refuse_unless_allowed
from serve_app.info import AdapterInfo
from serve_app.messages import Task
from serve_app.runtime.described import Described, Describer
from serve_app.runtime.loaded import LoadedAdapter, task_of
from serve_app.runtime.peft_road import PeftRoad, Verified
from serve_app.runtime.recipes import ProvenRecipes
from serve_app.settings.model import ModelSettings
from serve_app.text.config import TextConfigs
from serve_app.text.generation_config import saved_generation_config, unapplied_settings

logger = logging.getLogger(__name__)


class AdapterLoader:
    """Any thread may use it, while rows run."""

    def __init__(
        self,
        settings: ModelSettings,
        base: Base,
        engines: Engines,
        text_configs: TextConfigs,
        rescaling: Rescaling,
        proofs: Proofs | None,
    ) -> None:
        self.heads = Heads(base)
        self.describer = Describer(base, self.heads, text_configs, rescaling)
        self._recipes = ProvenRecipes(proofs, engines.kernels_name)
        self.peft_road = PeftRoad(base, engines, self.heads, self._recipes)
        self._allow = settings.allow
        self._base = base
        self._engines = engines
        self._base_names = BaseNames(base, settings.base_model, settings.original_base)

    def load(
        self,
        name: str,
        artifact: Artifact,
        chose_the_base: bool = False,
        may_be_untrained: bool = False,
    ) -> LoadedAdapter:
        """`chose_the_base` is for the adapter in `model`, whose base is right by definition."""
        allow = [*self._allow, Code.NO_EFFECT] if may_be_untrained else self._allow
        return on_a_passing_thread(self._load, name, artifact, chose_the_base, allow)

    def _load(
        self, name: str, artifact: Artifact, chose_the_base: bool, allow: list[Code]
    ) -> LoadedAdapter:
        with unchanged(artifact) as files, on_the_loading_stream(self._base.model.device):
            described = self.describer.describe(name, artifact, files)
            named_base = described.saved.named_base
            findings = described.findings + self._base_names.check(name, named_base, chose_the_base)
            refuse_unless_allowed(findings, allow)  # before the slow part
            with self._road(described) as road:
                verified = road.verify(described, road.convert(described))
            loaded = self._assemble(described, verified, findings, chose_the_base)
        enforce(loaded.findings, allow)
        self._base_names.presume(named_base)
        return loaded

    @contextmanager
    def _road(self, described: Described) -> Iterator[Any]:
        """The direct one if its layout has a recipe. Otherwise the block has PEFT to itself."""
        recipe = self._recipes.get(described.layout)
        if recipe is None and not described.changes_only_towers:
            with self.peft_road.lock:
                recipe = self._recipes.get(described.layout)  # from the load before
                if recipe is None:
                    try:
                        yield self.peft_road
                    finally:
                        release_freed_memory()
                    return
        yield _DirectRoad(recipe, self._base, self._engines)

    def _assemble(
        self,
        described: Described,
        verified: Verified,
        findings: list[Finding],
        chose_the_base: bool,
    ) -> LoadedAdapter:
        """Add its head, its text's rules and its towers."""
        name = described.name
        artifact = described.artifact
        saved = described.saved
        text_config = described.text_config
        pad_id = None
        if artifact.tokenizer_folder:
            pad_id = text_config.vocabulary.tokenizer.pad_token_id
        head = self.heads.of_adapter(described.head, artifact, saved, verified.adapted, pad_id)
        if head:
            text_config = replace(text_config, appends_eos=False)  # its inputs had it
        else:
            saved_config = saved_generation_config(artifact)
            findings += unapplied_settings(name, saved_config, text_config.hears_speech)
        if head and head.rules and not chose_the_base:  # the setting is meant for `model`
            text_config = replace(text_config, chat_template=text_config.saved_template)

        towers = adapt_towers(saved, described.in_towers, self._base, self.peft_road.lock)
        if towers and towers.damage:
            message = f"{name!r} refuses images: its tensors do not fit the towers. {towers.damage}"
            findings.append(Finding(Code.NO_IMAGES, message))
        if towers and towers.tensors:
            applied = verified.tensors_applied + towers.tensors
            verified = replace(verified, has_effect=True, tensors_applied=applied)
        return LoadedAdapter(
            name=name,
            version=saved.version,
            engine=verified.engine,
            admission=verified.admission,
            text_config=text_config,
            findings=(*findings, *_conversion_findings(name, saved, verified)),
            nbytes=verified.admission.nbytes + sum(each.nbytes for each in (head, towers) if each),
            head=head,
            towers=towers,
            info=_logged_info(name, saved, verified, head, task_of(head, text_config)),
        )


@dataclass(frozen=True)
class _DirectRoad:
    recipe: Recipe | None
    """None for an adapter that changes only towers."""
    base: Base
    engines: Engines

    def convert(self, described: Described) -> LoweredAdapter | None:
        return self.recipe.convert(described.saved, self.base.model) if self.recipe else None

    def verify(self, described: Described, lowered: LoweredAdapter | None) -> Verified:
        if lowered is None:
            admission = self.engines.admit_base()
        else:
            admission = self.engines.pack(lowered)
            reason = f"{admission.reason}, like an adapter of its layout that matched PEFT"
            admission = replace(admission, reason=reason)
        return Verified(
            engine=self.engines.default,
            admission=admission,
            has_effect=lowered is not None and has_effect(lowered),
            tensors_applied=len(described.saved.tensors) - len(described.in_towers),
        )


def _conversion_findings(name: str, saved: SavedAdapter, verified: Verified) -> Iterator[Finding]:
    if verified.lost:
        yield Finding(
            Code.LOST_TENSORS,
            f"PEFT does not keep the values of {listed(verified.lost, 3)} when it loads the "
            f"adapter {name!r}, so it would not answer as it was trained to. Merge it where it "
            "was trained, and serve the full model.",
        )
    has_a_head = saved.head or label_count(saved.tensors)  # which may be all that was trained
    if not verified.has_effect and not has_a_head:
        cause = "It was probably saved before it was trained: serve a later checkpoint."
        if getattr(saved.config, "lora_alpha", None) == 0:
            cause = "Its lora_alpha is 0: set the value that it was trained with."
        yield Finding(Code.NO_EFFECT, f"The adapter {name!r} changes nothing. {cause}")


def _logged_info(
    name: str, saved: SavedAdapter, verified: Verified, head: Head | None, task: Task
) -> AdapterInfo:
    head_tensors = len(saved.head)
    info = AdapterInfo(
        name=name,
        method=saved.method,
        rank=getattr(saved.config, "r", None),
        tensors_applied=verified.tensors_applied + head_tensors,
        tensors_saved=len(saved.tensors) + head_tensors,
        engine=verified.engine.name,
        tier=verified.admission.tier.value,
        engine_reason=verified.admission.reason,
        version=saved.version,
        labels=head.labels if isinstance(head, Classifier) else None,
        task=task,
    )
    logger.info(
        "Adapter %(name)r (%(method)s, version %(version)s): %(tensors_applied)d of "
        "%(tensors_saved)d tensors applied. Engine: %(engine)s, because %(engine_reason)s.",
        vars(info),
    )
    return info
