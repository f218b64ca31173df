"""Everything here affects the whole process, and not only one engine.

A few such effects must stand beside their cause:
- `serving/replica/model.py` freezes the garbage collector's heap after its imports;
- `files/python_file.py` puts the folder of a handler, or of hooks, on `sys.path`;
- `kernels/cpu/threads.py` registers OpenMP's functions and ours with LLVM, under names of our own;
- `serving/observe/metrics.py` turns off prometheus_client's `_created` series;
- `ranks/leader.py` shares torch's threads out among the ranks;
- `base/split/loading.py` hooks torch's modules and transformers' loader, while shards load;
- `offline/data_files.py` raises the limit on a CSV field's size;
- `adapters/peft` silences PEFT's warnings and hooks torch's modules, while an adapter loads.
"""

import ctypes
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils import is_torchvision_available

from serve_app.errors import UnsupportedError, summary
from serve_app.private.torch import set_allocator_settings

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_LOCK_TURN_S = 1e-4
# Adapters are pinned. By default torch rounds each up to a power of two, and never frees one.
_PINNED_MEMORY = "pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1"
_wait_check: dict[str, str | None] = {}

# As it is imported, it warns of a CPU kernel that we do not need.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _is_no_loading_report(record: logging.LogRecord) -> bool:
    """`base/report.py` judges the same tensors, and knows that a classifier's head is used."""
    return "LOAD REPORT" not in str(record.msg) or "CONVERSION" in str(record.msg)


logging.getLogger("transformers.modeling_utils").addFilter(_is_no_loading_report)


def prepare_for_gpus() -> None:
    """Call it before any weights are on a card."""
    # cuDNN's attention builds a plan for every new shape on every thread, in about 0.4 s.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Each launch gives up the interpreter's lock. While an adapter loads, the engine would wait
    # 5 ms to get it back.
    sys.setswitchinterval(_LOCK_TURN_S)
    # transformers loads all weights into one allocation. Fusing them leaves holes in it, which
    # the allocator can give back only if its segments are expandable.
    users = [os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ]
    on_the_card = users[0] if users else "expandable_segments:True"
    settings = ",".join(filter(None, (_PINNED_MEMORY, on_the_card)))  # the last of a key wins
    set_allocator_settings(settings)


def import_bitsandbytes_meanwhile() -> None:
    """PEFT imports it for any adapter, and it then waits for the hub, to ask for a CPU kernel.

    Call it once the base is loaded, since loading changes torch's default dtype for a while.
    """
    if "bitsandbytes" not in sys.modules:
        ThreadPoolExecutor(1, "import").submit(importlib.import_module, "bitsandbytes")


def register_attention(name: str, function: Callable[..., object]) -> None:
    """Only models whose config names it will call it."""
    AttentionInterface.register(name, function)


def register_mask(name: str, function: Callable[..., object]) -> None:
    AttentionMaskInterface.register(name, function)


def use_pixtral_without_torchvision() -> None:
    """Its processor imports one function from torchvision's side, which Pillow's has too."""
    if not is_torchvision_available():
        package = "transformers.models.pixtral"
        on_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{package}.image_processing_pixtral", on_pillow)


def check_once_for_waits(run: Callable[[], object]) -> None:
    """Raises if `run` waits for the card, and from then on, since a capture would be spoiled.

    The check affects every thread, so only start-up makes it.
    """
    if "error" not in _wait_check:
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
            _wait_check["error"] = None
        except RuntimeError as error:
            _wait_check["error"] = summary(error)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if _wait_check["error"]:
        raise UnsupportedError(f"a step waits for the card ({_wait_check['error']})")


def release_freed_memory() -> None:
    """PEFT's models refer to themselves, and glibc keeps what each thread has freed."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    trim = getattr(_LIBC, "malloc_trim", None)
    if trim:
        trim(0)


def on_a_passing_thread(
    function: Callable[Arguments, Returned], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Returned:
    """Call it on a thread that then ends, and takes its OpenMP pool with it.

    While a second pool exists, the engine's pool sleeps between kernels, which slows every step.
    """
    with ThreadPoolExecutor(1, "load") as thread:
        return thread.submit(function, *args, **kwargs).result()
