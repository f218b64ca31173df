"""Decode an audio file within its limits, and cut it into windows where it is quiet."""

import io
import re
import wave
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serve_app.errors import LoadError, RequestError, summary
from serve_app.settings.server import Limits

Samples = NDArray[np.int16]
"""Mono, at `SAMPLE_RATE`."""

SAMPLE_RATE = 16_000
FORMATS = "flac, m4a, mp3, mp4, mpeg, ogg, wav or webm"

# Other containers, such as playlists, could make FFmpeg open files and addresses.
_OPTIONS = {"format_whitelist": "flac,mov,mp3,mpeg,ogg,wav,matroska", "protocol_whitelist": "none"}
_SIGNATURE = re.compile(
    rb"RIFF....WAVE|RF64....WAVE|fLaC\x00|OggS\x00|\x00...ftyp"
    rb"|ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]"  # mp3, with tags and without
    rb"|\x1a\x45\xdf\xa3|\x00\x00\x01\xba",  # webm and mpeg
    re.DOTALL,
)
_SAMPLES_PER_SECOND = 2 * 96_000  # of all channels, on average over `max_audio_s`
_HIGHEST_RATE = 384_000  # the resampler's filter grows with it
_MOST_BAD_PACKETS = 50
_QUIET_SAMPLES = SAMPLE_RATE // 10
_SEARCHED_SHARE = 0.2  # of a window, at its end


def is_audio(content: bytes) -> bool:
    """Whether it begins as one of the formats does. No JSON or text does."""
    return bool(_SIGNATURE.match(content))


def check_size(content: bytes, limits: Limits) -> None:
    if len(content) > limits.max_audio_bytes:
        raise _refusal(f"it has over {limits.max_audio_bytes} bytes. Compress it, or cut it.")
    if not content:
        raise _refusal("it is empty.")


def read_file(path: Path, limits: Limits) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(limits.max_audio_bytes + 1)
    except (OSError, ValueError) as error:
        raise _refusal(summary(error)) from None
    check_size(content, limits)
    return content


def require_the_decoder() -> None:
    if find_spec("av") is None:
        raise LoadError("Audio is read with PyAV. Run `pip install 'peft-serve[audio]'`.")


def decode(content: bytes, limits: Limits) -> Samples:
    import av  # it is an extra

    resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)
    pieces = []
    try:
        with av.open(io.BytesIO(content), "r", options=_OPTIONS, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise _refusal("it has no sound.")
            for frame in _within_limits(_frames(file), limits):
                pieces += resampler.resample(frame)
        pieces += resampler.resample(None)
    except (av.FFmpegError, ValueError):
        raise _refusal(f"it is damaged, or is not {FORMATS}.") from None
    if not pieces:
        raise _refusal("it has no sound.")
    return np.concatenate([piece.to_ndarray()[0] for piece in pieces], dtype=np.int16)


def silence() -> bytes:
    """A WAV file of one second."""
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(bytes(2 * SAMPLE_RATE))
    return content.getvalue()


def windows(samples: Samples, length: int) -> Iterator[slice]:
    """Each is at most `length` long, and ends in the quietest tenth of a second near that."""
    quiet = min(_QUIET_SAMPLES, length // 10)
    searched = int(length * _SEARCHED_SHARE) // quiet * quiet
    start = 0
    while len(samples) - start > length:
        latest = start + length
        stretches = samples[latest - searched : latest].astype(np.float32).reshape(-1, quiet)
        from_the_end = int(np.square(stretches).sum(1)[::-1].argmin())
        end = latest - from_the_end * quiet - quiet // 2
        yield slice(start, end)
        start = end
    yield slice(start, len(samples))


def _frames(file: Any) -> Iterator[Any]:
    """A few bad packets are passed over, as players do. Files that were joined have some."""
    import av

    bad_packets = 0
    for packet in file.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad_packets += 1
            if bad_packets > _MOST_BAD_PACKETS:
                raise


def _within_limits(frames: Iterator[Any], limits: Limits) -> Iterator[Any]:
    """A header can lie, so what is decoded is counted."""
    seconds = 0.0
    values = 0
    for frame in frames:
        if frame.sample_rate > _HIGHEST_RATE:
            raise _refusal(f"its sample rate is over {_HIGHEST_RATE} Hz.")
        seconds += frame.samples / max(frame.sample_rate, 1)
        values += frame.samples * frame.layout.nb_channels
        if seconds > limits.max_audio_s:
            raise _refusal(f"it lasts over {limits.max_audio_s:g} s. Send it in parts.")
        if values > limits.max_audio_s * _SAMPLES_PER_SECOND:
            raise _refusal("it is too large once it is decoded. Send it in mono, at 16 kHz.")
        frame.pts = None  # so that gaps in its times add no silence
        yield frame


def _refusal(cause: str) -> RequestError:
    return RequestError(f"The audio cannot be read: {cause}", field="file")
