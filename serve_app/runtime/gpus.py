"""How many cards a replica has, and whether they work."""

import logging
import math

import torch

from serve_app.engine.process import prepare_for_gpus
from serve_app.errors import LoadError, SettingsError, summary
from serve_app.settings.engine import EngineSettings

logger = logging.getLogger(__name__)


def local_gpus(settings: EngineSettings) -> int:
    """How many of this machine's cards to use, where no Ray hands them out."""
    present = torch.cuda.device_count()
    if settings.num_gpus == "auto":
        return min(present, settings.tensor_parallel_size or 1)
    wanted = math.ceil(settings.num_gpus)
    if wanted > present:
        raise SettingsError(f"`num_gpus` is {wanted}, and torch sees {present} GPUs here.")
    return wanted


def usable_gpus(granted: int, is_required: bool) -> int:
    """How many of the granted cards torch can use. Each has run an operation."""
    usable = min(granted, torch.cuda.device_count())
    problem = (
        f"This replica was given {granted} GPUs, and torch sees {usable}. Check `num_gpus`, the "
        "driver, and that torch is a CUDA build."
    )
    if is_required and usable < max(granted, 1):
        raise LoadError(f"`require_gpu` is set. {problem}")
    if usable < granted:
        logger.warning("%s%s", problem, "" if usable else " The model runs on the CPU.")
    if usable:
        prepare_for_gpus()
    for index in range(usable):
        _try_card(index)
    return usable


def _try_card(index: int) -> None:
    """Counting the cards asks only NVML, which a driver that is too old still answers."""
    try:
        torch.ones(1, device=f"cuda:{index}").add(1).item()
    except (RuntimeError, AssertionError) as error:
        raise LoadError(
            f"GPU {index} is there, but cannot run: {summary(error, 200)}. This torch is built for "
            f"CUDA {torch.version.cuda}. CUDA 13 needs NVIDIA's driver 580 or later, and a T4 or a "
            "newer card. Update the driver, or install a torch for an older CUDA."
        ) from None
