"""Audio files, on disk or as bytes, read as mono samples. Needs no TensorFlow."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfloop.decoding import ffmpeg, lengths
from tfloop.decoding.formats import is_encoded as is_encoded
from tfloop.decoding.formats import plain_wav as plain_wav
from tfloop.errors import InputError, listing, log
from tfloop.util import lazy
from tfloop.util.memory_file import memory_file

LEVEL_STEP = 8  # Every 8th sample tells well enough whether there is any sound.

_BLOCK, _MP3_RUN_UP_SECONDS = 1 << 20, 2  # Frames read at once; see `_pieces`.
_MISSING_SECONDS = 0.2  # Codecs' delays make a stated length this much too long.
_NOTHING = np.zeros(0, np.float32)
_CUT_SHORT, _DAMAGED = "Cut short", "Damaged in places"

AudioFile = bytes | str | Path


class Facts(NamedTuple):
    """What a file holds, whatever its header says."""

    frames: int
    rate: int
    flaw: str | None = None
    by_ffmpeg: bool = False
    seekable: bool = True

    @property
    def seconds(self) -> float:
        return self.frames / self.rate


def examine(source: AudioFile) -> Facts:
    """A length that cannot be confirmed cheaply is counted, by decoding the file."""
    with _opened(source) as (file, data):
        if not isinstance(file, ffmpeg.Track):
            short = lengths.cut_short(file, data)
            return Facts(file.frames, file.samplerate, _CUT_SHORT if short else None)
        count, states, end = lengths.mp3_frames(data)
        stated, frames = file.stated_seconds(states > 0), sum(map(len, file.samples()))
        short = (
            (stated or 0) > frames / file.samplerate + _MISSING_SECONDS
            or (end > len(data) if count else file.ends_badly)
            or lengths.container_is_cut(data)
        )
        # Between MP3 frames, tags and junk are usual.
        flaw = _CUT_SHORT if short else _DAMAGED if file.broken > 2 * bool(count) else None
        return Facts(frames, file.samplerate, flaw, True, file.steady)


def warn_of_flaws(found: dict[str, Facts]) -> None:
    for flaw in (_CUT_SHORT, _DAMAGED):
        if paths := [path for path, facts in found.items() if facts.flaw == flaw]:
            log.warning(f"{flaw}, and used as far as they can be read: {listing(paths, 50)}.")


def probe(source: AudioFile) -> tuple[int, int]:
    """The number of frames and the sample rate."""
    if isinstance(source, bytes) and (plain := plain_wav(source)):
        return plain[1], plain[3]
    return examine(source)[:2]


def decode(
    source: AudioFile,
    rate: int | None = None,
    span: tuple[float, float] | None = None,
    facts: Facts | None = None,
) -> tuple[np.ndarray, int]:
    """The mean of the channels as float32, at `rate` if one is given, and its sample rate.

    `span` is a start and an end in seconds; the rest of the file is then not read, if
    `facts` say that it can be skipped.
    """
    if isinstance(source, bytes) and not span and (plain := plain_wav(source)):
        offset, frames, channels, own = plain
        samples = np.frombuffer(source, "<i2", frames * channels, offset).astype(np.float32)
        samples *= np.float32(1 / 32768)
        if channels > 1:
            samples = samples.reshape(frames, channels).mean(axis=1)
        return resample(samples, own, rate or own), rate or own
    with _opened(source, facts) as (file, _):
        parts = list(_blocks(file, source, rate, span, bool(facts and facts.seekable)))
        rate = rate or file.samplerate
    return parts[0] if len(parts) == 1 else np.concatenate(parts), rate


class Stream:
    """A long recording as `decode` gives it, to be sliced from start to end in little memory."""

    ndim = 1
    _start: int
    _held: np.ndarray

    def __init__(self, path: str | bytes, rate: int | None, facts: Facts | None = None) -> None:
        self._path, self._rate, self._facts = path, rate, facts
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
        def blocks(path: str | bytes, rate: int | None, facts: Facts | None) -> Iterator[Any]:
            with _opened(path, facts) as (file, _):
                yield from _blocks(file, path, rate, None, False)

        self._coming = blocks(self._path, self._rate, self._facts)
        self._start, self._held = 0, np.zeros(0, np.float32)


def checked(data: bytes) -> tuple[int, int]:
    """As `probe`, having also decoded a file of a kind that can hold NaN."""
    found = probe(data)
    if data[:4] in (b"RIFF", b"RIFX", b"RF64", b"FORM") and not plain_wav(data):
        decode(data)
    return found


def _blocks(
    file: Any, source: AudioFile, rate: int | None, span: tuple[float, float] | None, seek: bool
) -> Iterator[np.ndarray]:
    own = file.samplerate
    first, last = (round(time * own) for time in span) if span else (0, 2**62)
    pieces = file.samples(first, seek) if isinstance(file, ffmpeg.Track) else None
    pieces = pieces or _pieces(file, first, min(last, file.frames))
    left, resampler, ended = last - first, None, False
    while not ended:
        held, count = [], 0
        while count < min(left, _BLOCK) and (piece := next(pieces, None)) is not None:
            held.append(piece)
            count += len(piece)
        samples = (held[0] if len(held) == 1 else np.concatenate([_NOTHING, *held]))[:left]
        if not np.isfinite(samples).all():
            raise _unreadable(source, "it holds samples that are NaN or infinite")
        left -= len(samples)
        ended = count < _BLOCK or not left
        if rate not in (None, own) and not ended and not resampler:
            resampler = _soxr(own, rate).ResampleStream(own, rate, 1)
        yield (
            resampler.resample_chunk(samples, ended)
            if resampler
            else resample(samples, own, rate or own)
        )


def _pieces(file: Any, first: int, last: int) -> Iterator[np.ndarray]:
    """The mean of the channels, from libsndfile."""
    # An MP3 frame draws on those before it, so the first ones after a seek are silent.
    run_up = min(first, _MP3_RUN_UP_SECONDS * file.samplerate) if file.format == "MP3" else 0
    if first:
        file.seek(first - run_up)
    file.seekable = lambda: False  # Or soundfile seeks after each read, and an MP3 stutters.
    file.read(run_up, dtype="float32")
    for at in range(first, last, _BLOCK):
        frames = file.read(min(last - at, _BLOCK), dtype="float32")
        yield frames.mean(axis=1) if frames.ndim > 1 else frames


def resample(samples: np.ndarray, rate: int, target: int) -> np.ndarray:
    """Mono `samples` at the rate `target`."""
    if rate == target:
        return samples
    return _soxr(rate, target).resample(np.ascontiguousarray(samples, np.float32), rate, target)


def _soxr(rate: int, target: Any) -> Any:
    if min(rate, target) <= 0:
        raise InputError(f"Cannot resample from {rate} Hz to {target} Hz: a rate must be above 0.")
    return lazy.require("soxr", extra="audio", purpose=f"Resampling {rate} Hz to {target} Hz")


@contextlib.contextmanager
def _opened(source: AudioFile, facts: Facts | None = None) -> Iterator[tuple[Any, Any]]:
    """The file as libsndfile or else FFmpeg reads it, and its bytes."""
    soundfile = lazy.require("soundfile", extra="audio", purpose="Reading this audio")
    try:
        with contextlib.ExitStack() as stack:
            own = memory_file(source) if isinstance(source, bytes) else open(source, "rb", 0)  # noqa: SIM115
            raw = stack.enter_context(own)
            if not os.fstat(raw.fileno()).st_size:
                raise _unreadable(source, "it is empty")
            data: Any = source
            if not isinstance(source, bytes):
                data = stack.enter_context(mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ))
            file, mp3 = None, lengths.mp3_frames(b"" if facts else data)
            if not (facts.by_ffmpeg if facts else lengths.beyond_libsndfile(data, mp3)):
                # Given a descriptor, libsndfile goes by the content and not by the file's name.
                # It also reads without calling back into Python, so threads decode side by side.
                # A copy, as some versions close the descriptor on failure whatever they are told.
                with contextlib.suppress(soundfile.LibsndfileError):
                    file = stack.enter_context(soundfile.SoundFile(os.dup(raw.fileno())))
            if file is None or not (facts or lengths.confirmed(file, data, mp3)):
                file = stack.enter_context(ffmpeg.opened(data))
            yield file, data
    except ffmpeg.Unreadable as error:
        raise _unreadable(source, str(error)) from error
    except OSError as error:
        raise _unreadable(source, error.strerror or str(error)) from error
    except UnicodeEncodeError as error:
        raise _unreadable(source, "its name does not fit the locale; set PYTHONUTF8=1") from error
    except soundfile.LibsndfileError as error:
        cause = f"it is damaged or cut short ({error.error_string})"
        raise _unreadable(source, cause.replace(".)", ")")) from error


def _unreadable(source: AudioFile, cause: str) -> InputError:
    name = "the encoded audio" if isinstance(source, bytes) else source
    return InputError(f"Cannot read {name}: {cause}.")
