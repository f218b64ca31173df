"""Tell apart the errors that end a row, those that less memory cures, and those that end all."""

import torch

from serve_app.errors import UnsupportedError, summary
from serve_app.ranks.group import RankError

NOT_FINITE = "The model's scores are not finite. In float16, try bfloat16 or float32."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and "can't allocate" in str(error):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def raise_if_fatal(error: Exception) -> None:
    """A CUDA error or a lost rank spoils the replica, so it must end more than a row."""
    if isinstance(error, torch.AcceleratorError | RankError):
        raise error


def reason_for(error: Exception) -> str:
    """Why a probe failed, as a phrase that can follow 'because'.

    Running out of memory says nothing of the kernels or the adapter, so it is raised again.
    """
    raise_if_fatal(error)
    if is_out_of_memory(error):
        raise error
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"the probe raised {summary(error, 200)}"
