"""Catch a damaged weight file from its header and its end, without reading its tensors.

Nothing here maps a file: reading a mapped file that is being overwritten kills the process.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from serve_app.errors import LoadError
from serve_app.files.sources import LFS_POINTER, refuse_placeholder
from serve_app.files.weight_files import Kind
from serve_app.findings import Code, Finding

ZERO_3 = (
    "DeepSpeed ZeRO-3 and FSDP save such files unless the weights are gathered first: set "
    "stage3_gather_16bit_weights_on_model_save, or rebuild them with zero_to_fp32.py."
)
_PIECE_BYTES = 2**16


class EmptyWeightsError(LoadError):
    """A weight file that holds no tensors."""


def check_weights(stream: BinaryIO, file: Path, kind: Kind) -> list[Finding]:
    """`stream` has the content of `file`. Raises LoadError where the damage is certain."""
    start = stream.read(len(LFS_POINTER))
    refuse_placeholder(start, file)
    if file.suffix == ".safetensors":
        return _check_safetensors(stream, file, kind)
    if zipfile.is_zipfile(stream):
        with zipfile.ZipFile(stream) as archive:
            if not any("/data/" in name for name in archive.namelist()):
                raise _empty(file)
    elif start.startswith(b"PK"):
        raise _damaged(file)
    return []


def _check_safetensors(stream: BinaryIO, file: Path, kind: Kind) -> list[Finding]:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    data_start = 8 + int.from_bytes(stream.read(8), "little")
    if data_start > size:
        raise _damaged(file)
    try:
        header: dict[str, Any] = json.loads(stream.read(data_start - 8))
        header.pop("__metadata__", None)
        data_bytes = max((entry["data_offsets"][1] for entry in header.values()), default=0)
    except (ValueError, TypeError, LookupError, AttributeError):
        raise _damaged(file) from None
    if data_start + data_bytes != size:
        raise _damaged(file)
    if not header:
        raise _empty(file)
    written_bytes = _end_of_nonzero(stream, data_start, size) - data_start
    return _check_the_end(header, written_bytes, data_bytes, file, kind)


def _check_the_end(
    header: dict[str, Any], written_bytes: int, data_bytes: int, file: Path, kind: Kind
) -> list[Finding]:
    """A copy that set the file's size first, and was then cut off, leaves zeros at its end."""
    zeroed = [
        name
        for name, entry in header.items()
        if len(entry["shape"]) > 1
        and written_bytes <= entry["data_offsets"][0] < entry["data_offsets"][1]
    ]
    share = (data_bytes - written_bytes) / max(1, data_bytes)
    is_cut = share >= 0.25 or len(zeroed) > 2
    cause = "is zeros, as if it was only partly copied. Copy or save it again."
    # An adapter may rightly hold zeros. LoRA's B starts there, but its A never does.
    if any(".lora_A." in name for name in zeroed) or (kind == "full" and is_cut):
        raise LoadError(f"The last {share:.0%} of {file} {cause}")
    if not is_cut or share == 1 or (zeroed and all(".lora_B." in name for name in zeroed)):
        return []
    shown = f"{file.parent.name}/{file.name}"
    return [Finding(Code.ZEROED_END, f"The last {share:.0%} of {shown} {cause}")]


def _end_of_nonzero(stream: BinaryIO, start: int, end: int) -> int:
    while end > start:
        piece_start = stream.seek(max(start, end - _PIECE_BYTES))
        nonzero = stream.read(end - piece_start).rstrip(b"\0")
        if nonzero:
            return piece_start + len(nonzero)
        end = piece_start
    return start


def _damaged(file: Path) -> LoadError:
    return LoadError(f"{file} is damaged or only partly copied. Copy or save it again.")


def _empty(file: Path) -> EmptyWeightsError:
    return EmptyWeightsError(f"{file} holds no values. {ZERO_3}")
