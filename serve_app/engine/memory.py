"""Give memory that is not in use back to the system. Both are only hints, and only on Linux."""

import ctypes
import mmap
import sys
from collections.abc import Iterable

from torch import Tensor

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_PAGEOUT = 21


def release_freed_memory() -> None:
    """glibc keeps what loading has freed, in an arena for each thread that did some of it."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def page_out(tensors: Iterable[Tensor]) -> None:
    """Weights that are mapped from their file leave memory, and come back if they are read."""
    if _LIBC is None:
        return
    for tensor in tensors:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _MADV_PAGEOUT)
