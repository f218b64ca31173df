"""Check an adapter's own record of its training against the base that is served."""

import re
from collections.abc import Iterator, Sequence

from serve_app.adapters.read import SavedAdapter
from serve_app.base.identity import is_same_base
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


def other_base(
    name: str, saved: SavedAdapter, base: Base, accepted: Sequence[str]
) -> Iterator[Finding]:
    """`accepted` are the names that the settings give to the base."""
    named = saved.config.base_model_name_or_path
    if not named or named in accepted:
        return
    if not is_same_base(str(named), accepted, base.artifact.folder):
        yield Finding(
            Code.OTHER_BASE,
            f"The adapter {name!r} was trained on {without_paths(str(named))!r}, and the base is "
            f"another model, {base.artifact.name!r}. Serve it on its own base. If the two are the "
            "same, set `base_model` to the name in its adapter_config.json.",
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
