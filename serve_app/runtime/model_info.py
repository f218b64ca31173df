"""What `/info`, `/v1/models` and `check` say of a model."""

from collections.abc import Mapping

import torch

from serve_app.base.split.parameter import ranks_of
from serve_app.info import ModelInfo, RankInfo
from serve_app.ranks.group import Ranks
from serve_app.runtime.catalog.catalog import Catalog
from serve_app.runtime.served_model import ServedModel
from serve_app.text.prompts import PromptEncoder


def model_info(
    model: ServedModel,
    catalog: Catalog,
    prompts: PromptEncoder,
    load: Mapping[str, int],
    update_error: str | None,
) -> ModelInfo:
    default = model.default
    base = model.base.model
    engine = model.engines.default
    names, broken = catalog.survey()
    loaded = catalog.loaded()
    return ModelInfo(
        model_id=default.name,
        task=default.task,
        base_model=model.bare.name,
        base_task=model.bare.task,
        reads_images=bool(default.text_config.images),
        takes_tools=bool(default.text_config.turns.tools),
        architecture=type(base).__name__,
        is_encoder_decoder=base.config.is_encoder_decoder,
        dtype=str(base.dtype).removeprefix("torch."),
        quantization=model.base.quantization,
        device=str(base.device),
        ranks=_ranks(ranks_of(base), base.device),
        engine=engine.name,
        engine_reason=engine.reason,
        max_total_tokens=default.context_length,
        has_chat_template=bool(default.text_config.chat_template),
        prompt_fields=prompts.fields,
        adapter_names=names,
        adapters=[each.info for each in loaded if each.info],
        load=load,
        broken_adapters=broken,
        base_version=model.bare.version,
        expects_chat=prompts.expects_chat(default.text_config),
        aliases={name: _shares(weights) for name, weights in catalog.names.aliases.items()},
        update_error=update_error,
        findings=[*model.findings, *(found for each in loaded for found in each.findings)],
    )


def _ranks(ranks: Ranks, device: torch.device) -> list[RankInfo]:
    """Cards are numbered as rank 0 sees them."""
    return [
        RankInfo(pid, f"cuda:{rank}" if device.type == "cuda" else "cpu")
        for rank, pid in enumerate(ranks.pids)
    ]


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}
