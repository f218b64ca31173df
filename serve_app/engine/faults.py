"""Tell apart the errors that end a row, those that less memory cures, and those that end all."""

import torch

NOT_FINITE = "The model's scores are not finite. In float16, try bfloat16 or float32."


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and "can't allocate" in str(error):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def raise_if_fatal(error: Exception) -> None:
    """A CUDA error spoils the whole process, so it must end the engine and not just a row."""
    if isinstance(error, torch.AcceleratorError):
        raise error
