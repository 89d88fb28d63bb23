"""Audio files, on disk or as bytes, read as mono samples. Needs no TensorFlow."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfloop import lazy
from tfloop.data.memory_file import memory_file
from tfloop.errors import InputError

AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".rf64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc"}
)
LEVEL_STEP = 8  # Every 8th sample tells well enough whether there is any sound.

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_BLOCK, _MP3_RUN_UP_SECONDS = 1 << 20, 2  # Frames read at once; see `_blocks`.
_UNKNOWN_LENGTH = 2**62  # libsndfile reports the greatest integer when a stream states none.


def is_encoded(data: bytes) -> bool:
    """Whether the bytes are a WAV, RF64, FLAC, Ogg, AIFF or MP3 file, and not raw samples."""
    magic = data[:4]
    if magic in (b"RIFF", b"RIFX", b"RF64"):
        return data[8:12] == b"WAVE"
    if magic == b"FORM":
        return data[8:12] in (b"AIFF", b"AIFC")
    if magic == b"fLaC":
        return data[5:8] == b"\0\0\x22"  # The length of the block that must come first.
    if magic == b"OggS":
        return data[4:6] == b"\0\2"
    if magic in (b"ID3\2", b"ID3\3", b"ID3\4"):
        return len(data) > 10 and data[4] == 0 and max(data[6:10]) < 0x80
    return _is_mp3(data)


def probe(source: bytes | str | Path) -> tuple[int, int]:
    """The number of frames and the sample rate, from the header."""
    if isinstance(source, bytes) and (plain := plain_wav(source)):
        return plain[1], plain[3]
    with _opened(source) as file:
        return file.frames, file.samplerate


def decode(
    source: bytes | str | Path, rate: int | None = None, span: tuple[float, float] | None = None
) -> tuple[np.ndarray, int]:
    """The mean of the channels as float32, at `rate` if one is given, and its sample rate.

    `span` is a start and an end in seconds; the rest of the file is then not read.
    """
    if isinstance(source, bytes) and not span and (plain := plain_wav(source)):
        offset, frames, channels, own = plain
        samples = np.frombuffer(source, "<i2", frames * channels, offset).astype(np.float32)
        samples *= np.float32(1 / 32768)
        if channels > 1:
            samples = samples.reshape(frames, channels).mean(axis=1)
        return resample(samples, own, rate or own), rate or own
    with _opened(source) as file:
        parts, rate = list(_blocks(file, source, rate, span)), rate or file.samplerate
    return parts[0] if len(parts) == 1 else np.concatenate(parts), rate


class Stream:
    """A long recording as `decode` gives it, to be sliced from start to end in little memory."""

    ndim = 1
    _start: int
    _held: np.ndarray

    def __init__(self, path: str | bytes, rate: int | None) -> None:
        self._path, self._rate = path, rate
        self._rewind()

    def __getitem__(self, span: slice) -> np.ndarray:
        if span.start < self._start:
            self._rewind()
        while self._start + len(self._held) < span.stop:
            if (block := next(self._coming, None)) is None:
                break
            passed = min(span.start - self._start, len(self._held))
            self._start, self._held = self._start + passed, np.append(self._held[passed:], block)
        return self._held[span.start - self._start : span.stop - self._start]

    def _rewind(self) -> None:
        def blocks(path: str | bytes, rate: int | None) -> Iterator[np.ndarray]:
            with _opened(path) as file:
                yield from _blocks(file, path, rate, None)

        self._coming = blocks(self._path, self._rate)
        self._start, self._held = 0, np.zeros(0, np.float32)


def checked(data: bytes) -> tuple[int, int]:
    """As `probe`, having also decoded a file of a kind that can hold NaN."""
    found = probe(data)
    if data[:4] in (b"RIFF", b"RIFX", b"RF64", b"FORM") and not plain_wav(data):
        decode(data)
    return found


def _blocks(
    file: Any, source: bytes | str | Path, rate: int | None, span: tuple[float, float] | None
) -> Iterator[np.ndarray]:
    own = file.samplerate
    first, last = (round(time * own) for time in span) if span else (0, file.frames)
    # An MP3 frame draws on those before it, so the first ones after a seek are silent.
    run_up = min(first, _MP3_RUN_UP_SECONDS * own) if file.format == "MP3" else 0
    if first:
        file.seek(first - run_up)
    file.seekable = lambda: False  # Or soundfile seeks after each read, and an MP3 stutters.
    file.read(run_up, dtype="float32")
    left, resampler = last - first, None
    if rate not in (None, own) and left > _BLOCK:
        resampler = _soxr(own, rate).ResampleStream(own, rate, 1)
    while True:
        frames = file.read(min(left, _BLOCK), dtype="float32")
        if not np.isfinite(frames).all():
            raise _unreadable(source, "it holds samples that are NaN or infinite")
        left = left - _BLOCK if len(frames) == _BLOCK else 0
        samples = frames.mean(axis=1) if frames.ndim > 1 else frames
        yield (
            resampler.resample_chunk(samples, not left)
            if resampler
            else resample(samples, own, rate or own)
        )
        if not left:
            return


def resample(samples: np.ndarray, rate: int, target: int) -> np.ndarray:
    """Mono `samples` at the rate `target`."""
    if rate == target:
        return samples
    return _soxr(rate, target).resample(np.ascontiguousarray(samples, np.float32), rate, target)


def _soxr(rate: int, target: Any) -> Any:
    if min(rate, target) <= 0:
        raise InputError(f"Cannot resample from {rate} Hz to {target} Hz: a rate must be above 0.")
    return lazy.require("soxr", extra="audio", purpose=f"Resampling {rate} Hz to {target} Hz")


def plain_wav(data: bytes | memoryview) -> tuple[int, int, int, int] | None:
    """For a 16-bit PCM WAV file: where its samples start, its frames, channels and rate."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return None
    at, channels, rate = 12, 0, 0
    while at + _CHUNK.size <= len(data):
        name, size = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        if name == b"fmt " and at + _FORMAT.size <= len(data):
            code, channels, rate, _, _, bits = _FORMAT.unpack_from(data, at)
            if (code, bits) != (1, 16):
                return None
        elif name == b"data" and channels and rate:
            # A file that was written to a pipe claims more than it holds.
            return at, min(size, len(data) - at) // (2 * channels), channels, rate
        at += size + size % 2
    return None


def _is_mp3(data: bytes) -> bool:
    # A sync word alone is also a quiet 16-bit sample, so several frames must follow each other.
    at, kinds = 0, set()
    for count in range(4):
        if at == len(data):
            return count > 1
        head = int.from_bytes(data[at : at + 4], "big")
        version, rate_index = head >> 19 & 3, head >> 10 & 3
        kbits = (_MPEG1_KBITS if version == 3 else _MPEG2_KBITS)[head >> 12 & 15]
        kinds.add((version, rate_index))
        if head & 0xFFE60000 != 0xFFE20000 or version == 1 or rate_index == 3:
            return False
        if not kbits or len(kinds) > 1:
            return False
        rate = _MPEG_RATES[version][rate_index]
        at += (144_000 if version == 3 else 72_000) * kbits // rate + (head >> 9 & 1)
    return True


@contextlib.contextmanager
def _opened(source: bytes | str | Path) -> Iterator[Any]:
    soundfile = lazy.require("soundfile", extra="audio", purpose="Reading this audio")
    try:
        # Given a descriptor, libsndfile goes by the content and not by the file's name.
        # It also reads without calling back into Python, so that threads decode side by side.
        with memory_file(source) if isinstance(source, bytes) else open(source, "rb", 0) as raw:
            head = raw.read(12)
            raw.seek(0)
            if not head:
                raise _unreadable(source, "it is empty")
            if head[4:8] == b"ftyp" or head[:4] == b"\x1a\x45\xdf\xa3":
                raise _unreadable(source, "it is MP4, M4A or WebM; convert it to WAV or FLAC")
            # A copy, as some versions close the descriptor on failure whatever they are told.
            with soundfile.SoundFile(os.dup(raw.fileno())) as file:
                if file.frames >= _UNKNOWN_LENGTH:
                    raise _unreadable(source, "it states no length, so it may be cut short")
                yield file
    except OSError as error:
        raise _unreadable(source, error.strerror or str(error)) from error
    except UnicodeEncodeError as error:
        raise _unreadable(source, "its name does not fit the locale; set PYTHONUTF8=1") from error
    except soundfile.LibsndfileError as error:
        cause = f"it is damaged, or not WAV, FLAC, Ogg, AIFF or MP3 ({error.error_string})"
        raise _unreadable(source, cause.replace(".)", ")")) from error


def _unreadable(source: bytes | str | Path, cause: str) -> InputError:
    name = "the encoded audio" if isinstance(source, bytes) else source
    return InputError(f"Cannot read {name}: {cause}.")
