"""Convert an adapter by letting PEFT apply it, and verify it against PEFT's own logits."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from transformers import PreTrainedModel

from serve_app.adapters.adapter import Tier, as_lowered
from serve_app.adapters.direct import has_a_term, has_effect, recipe_from
from serve_app.adapters.heads.choice import Heads
from serve_app.adapters.peft.apply import AppliedAdapter, apply_adapter
from serve_app.adapters.peft.lowering import whole_model
from serve_app.base.encoders import without_peft
from serve_app.base.load import Base
from serve_app.base.packed import with_weights
from serve_app.engine.assembly import Engines
from serve_app.engine.first_pass import changes_the_logits
from serve_app.engine.interface import Admission, Engine
from serve_app.errors import UnsupportedError, listed
from serve_app.runtime.described import Described
from serve_app.runtime.recipes import ProvenRecipes

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Verified:
    engine: Engine
    admission: Admission
    has_effect: bool
    tensors_applied: int
    lost: tuple[str, ...] = ()
    adapted: PreTrainedModel | None = None
    """The model that PEFT has changed, if it was used."""


class PeftRoad:
    def __init__(self, base: Base, engines: Engines, heads: Heads, recipes: ProvenRecipes) -> None:
        self.lock = threading.Lock()
        """PEFT may load only one adapter at a time."""
        self._base = base
        self._engines = engines
        self._heads = heads
        self._recipes = recipes

    def convert(self, described: Described) -> AppliedAdapter:
        base = with_weights(self._base.model)
        trained_on = self._heads.to_adapt(described.head, described.artifact, described.saved, base)
        return replace(apply_adapter(described.saved, trained_on), base=base)

    def verify(self, described: Described, applied: AppliedAdapter) -> Verified:
        saved = described.saved
        whole = whole_model(applied.model, saved.digest)
        acts = changes_the_logits(whole, applied.base, f"The adapter in {saved.folder}")
        recipe = recipe_from(saved, applied) if described.layout else None
        engine, admission = self._engines.verify(whole, applied.base)
        if recipe:
            lowered = recipe.convert(saved, applied.base)
            acts = has_effect(lowered)  # so that both roads judge alike
            # With weights of zero, a wrong recipe would give the right tensors too.
            if has_a_term(lowered) and admission.tier is Tier.LOWERED:
                with suppress(UnsupportedError):  # as for a term on the head
                    [packed] = self._engines.pack(lowered).variants
                    if as_lowered(packed).equals(admission.variants[0]):
                        self._recipes.add(described.layout, recipe)
        unneeded = [*applied.tensor_map.harmless, *applied.tensor_map.untrained]
        if unneeded:
            logger.info("Text does not need %s of %s.", listed(unneeded, 3), saved.folder)
        return Verified(
            engine=engine,
            admission=admission,
            has_effect=acts,
            tensors_applied=len(saved.tensors) - len(applied.lost) - len(unneeded),
            lost=tuple(applied.lost),
            adapted=without_peft(applied.model),
        )
