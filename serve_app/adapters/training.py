"""Check an adapter's own record of its training against the base that is served."""

import re
from collections.abc import Iterator

from serve_app.adapters.read import SavedAdapter
from serve_app.base.identity import is_same_base, names_a_model
from serve_app.base.load import Base
from serve_app.errors import listed, without_paths
from serve_app.files.sources import optional_json
from serve_app.findings import Code, Finding

_NOT_THE_ARITHMETIC = re.compile(
    r"_.*|.*_token_ids?|.*dropout.*|.*pdrop|dtype|architectures|auto_map|use_cache|vocab_size"
    r"|quantization_config|transformers_version|initializer_range|tie_word_embeddings"
    r"|max_position_embeddings|id2label|label2id|output_.*|return_dict|router_aux_loss_coef"
    r"|problem_type|pretraining_tp"
)


class BaseNames:
    """What the served base is called, and whether an adapter was trained on it."""

    def __init__(self, base: Base, *settings: str | None) -> None:
        """`settings` are `base_model` and `original_base`."""
        self._artifact = artifact = base.artifact
        is_from_the_hub = "/" in artifact.name
        place = artifact.name if is_from_the_hub else str(artifact.folder.resolve())
        self._names = [place, *filter(None, settings)]
        self._presumed: list[str] = []
        """Where the base's own names tell nothing, the first one that an adapter gave it."""

    def check(self, name: str, named: str, chose_the_base: bool) -> list[Finding]:
        """`named` is the adapter's base. The one in `model` chose the base, so its name holds."""
        if named and chose_the_base and any(map(names_a_model, self._names)):
            self._names.append(named)
        return list(self._findings(name, named))

    def presume(self, named: str) -> None:
        """For an adapter that has loaded: later ones must not name another model than it does."""
        if named and not self._presumed and names_a_model(named):
            self._presumed = [named]

    def _findings(self, name: str, named: str) -> Iterator[Finding]:
        if not named or named in (self._artifact.name, *self._names):
            return
        trained = f"The adapter {name!r} was trained on {without_paths(named)!r}"
        is_same = is_same_base(named, self._names, self._artifact.folder)
        if is_same is False:
            yield Finding(
                Code.OTHER_BASE,
                f"{trained}, and the base is another model, {self._artifact.name!r}. Serve it on "
                "its own base. If the two are the same, set `base_model` to the name in its "
                "adapter_config.json.",
            )
        elif is_same:
            return
        elif is_same_base(named, self._presumed, self._artifact.folder) is False:
            yield Finding(
                Code.OTHER_BASE,
                f"{trained}, and another adapter of this base on "
                f"{without_paths(self._presumed[0])!r}. Serve each on its own base.",
            )
        else:
            yield Finding(
                Code.UNVERIFIED_BASE,
                f"{trained}, and the base is {self._artifact.name!r}. One of those names no "
                "model, so it is unverified that they are the same.",
            )


def other_config(name: str, saved: SavedAdapter, base: Base) -> Iterator[Finding]:
    """Trainers may change the base's config, and save only that copy beside the adapter."""
    config = optional_json(saved.folder / "config.json")
    if "model_type" not in config:
        return
    served = base.model.config.get_text_config()
    cause = f"The config.json beside the adapter {name!r} is not applied, and"
    remedy = "If it was trained with that, set `base_model` to a copy of the base that has it."
    try:
        trained = type(served).from_dict(dict(config.get("text_config", config))).to_dict()
    except Exception:
        yield Finding(Code.OTHER_CONFIG, f"{cause} is no config of this base. {remedy}")
        return
    used = served.to_dict()
    changed = [
        f"{key} is {trained.get(key)}, not {used.get(key)}"
        for key in type(served)().to_dict()
        if trained.get(key) != used.get(key) and not _NOT_THE_ARITHMETIC.fullmatch(key)
    ]
    if changed:
        message = f"{cause} differs from the base's: {listed(changed, 3)}. {remedy}"
        yield Finding(Code.OTHER_CONFIG, message)
