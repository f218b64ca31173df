"""Read all that an adapter's files say, once, before any of it is applied."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path

from serve_app.adapters.direct import layout_of
from serve_app.adapters.heads.choice import HeadPlan, Heads
from serve_app.adapters.peft.towers import tower_tensors
from serve_app.adapters.read import SavedAdapter, read_adapter
from serve_app.adapters.rescaled.policy import Rescaling
from serve_app.adapters.training import other_config
from serve_app.base.encoders import is_encoder
from serve_app.base.load import Base
from serve_app.files.locate import Artifact
from serve_app.findings import Finding
from serve_app.text.config import TextConfig, TextConfigs


@dataclass(frozen=True, kw_only=True)
class Described:
    name: str
    artifact: Artifact
    saved: SavedAdapter
    head: HeadPlan
    text_config: TextConfig
    in_towers: list[str]
    """The names of its tensors that belong to the base's towers."""
    layout: Hashable | None
    """None if only PEFT can convert it."""
    findings: list[Finding]

    @property
    def changes_only_towers(self) -> bool:
        return 0 < len(self.in_towers) == len(self.saved.tensors)


class Describer:
    def __init__(
        self, base: Base, heads: Heads, text_configs: TextConfigs, rescaling: Rescaling
    ) -> None:
        self._base = base
        self._heads = heads
        self._rescaling = rescaling
        self._text_configs = text_configs

    def describe(self, name: str, artifact: Artifact, files: Mapping[str, Path]) -> Described:
        """`files` are its deciding files."""
        saved = read_adapter(artifact, files, is_encoder(self._base.model.config))
        saved, uncorrected = self._rescaling.for_this_base(name, saved)
        head = self._heads.plan(artifact, saved)
        return Described(
            name=name,
            artifact=artifact,
            saved=saved,
            head=head,
            text_config=self._text_configs.of_adapter(artifact, saved.side_digests),
            in_towers=tower_tensors(saved, self._base),
            layout=None if head.is_adapted else layout_of(saved),
            findings=[*artifact.findings, *uncorrected, *other_config(name, saved, self._base)],
        )
