"""Whether a replica splits its base over several ranks, and starting those."""

import logging

import torch
from transformers import PreTrainedModel

from serve_app.base.load import empty_model
from serve_app.base.quantized.format import Format
from serve_app.base.split.loading import SplitPlan
from serve_app.engine.faults import reason_for
from serve_app.engine.process import prepare_for_gpus
from serve_app.engine.split_plan import plan_splits, possible_sizes
from serve_app.errors import SettingsError, UnsupportedError
from serve_app.files.locate import Artifact
from serve_app.ranks.leader import Leader
from serve_app.settings import Settings

logger = logging.getLogger(__name__)


def start_ranks(leader: Leader, settings: Settings, base: Artifact, gpus: int) -> SplitPlan | None:
    """None if one process holds the whole model."""
    if (settings.tensor_parallel_size or gpus) <= 1:
        return None
    trust = settings.trust_remote_code
    model, form = empty_model(base.folder, torch.float32, settings.quantization, trust)
    size = rank_count(settings, gpus, model, form)
    if size == 1:
        return None
    if 0 < gpus < size:
        raise SettingsError(f"`tensor_parallel_size` is {size}, and the replica has {gpus} GPUs.")
    logger.info("Starting %d ranks, each with a shard of the model.", size)
    leader.start(size, torch.device("cuda:0" if gpus else "cpu"))
    if gpus:
        leader.call(prepare_for_gpus)
    return SplitPlan(leader, plan_splits(model, size))


def rank_count(settings: Settings, gpus: int, model: PreTrainedModel, form: Format | None) -> int:
    """Unless the settings insist, a model that cannot be split has its whole layers spread."""
    wanted = settings.tensor_parallel_size or gpus
    if wanted <= 1:
        return 1
    try:
        if settings.engine == "padded":
            raise UnsupportedError("`engine` is padded")
        sizes = possible_sizes(model, form)
        if wanted not in sizes:
            allowed = ", ".join(map(str, sizes))
            raise UnsupportedError(f"its attention heads divide only among {allowed} ranks")
    except Exception as error:
        problem = f"The model cannot be split over {wanted} ranks, because {reason_for(error)}."
        if settings.tensor_parallel_size:
            raise SettingsError(f"`tensor_parallel_size`: {problem}") from None
        logger.warning("%s Its whole layers are spread over the cards, which is slower.", problem)
        return 1
    return wanted
