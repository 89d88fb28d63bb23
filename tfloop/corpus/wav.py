"""A clip as a record stores it: a mono 16-bit WAV file."""

import struct

import numpy as np

from tfloop import lazy
from tfloop.corpus.clips import Clip
from tfloop.data import sound
from tfloop.errors import InputError

HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_MP3_RUN_UP_SECONDS = 2


def encode(clip: Clip, rate: int) -> bytes:
    """The clip's audio at `rate`."""
    samples, own = _stretch(clip.path, *clip.span) if clip.span else sound.decode(clip.path)
    samples = sound.resample(samples, own, rate)
    if not len(samples):
        raise InputError(f"Cannot read {clip.id}: it holds no samples.")
    # Float files, lossy codecs and resampling can pass full scale, and clipping would distort.
    peak = max(1.0, float(samples.max()), -float(samples.min()))
    samples *= np.float32(32768 / peak)
    pcm = np.clip(np.rint(samples, out=samples), -32768, 32767, out=samples).astype("<i2")
    layout = (16, 1, 1, rate, 2 * rate, 2, 16)
    header = HEADER.pack(b"RIFF", 36 + pcm.nbytes, b"WAVEfmt ", *layout, b"data", pcm.nbytes)
    return header + pcm.data


def _stretch(path: str, start: float, end: float) -> tuple[np.ndarray, int]:
    """Part of a recording, read without the rest."""
    soundfile = lazy.require("soundfile", extra="audio", purpose="Reading recordings")
    where = f"Cannot read {path} from {start:g} to {end:g} s"
    try:
        with open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
            rate = file.samplerate
            first, last = round(start * rate), round(end * rate)
            # An MP3 frame draws on those before it, so the first ones after a seek are silent.
            run_up = min(first, _MP3_RUN_UP_SECONDS * rate) if file.format == "MP3" else 0
            file.seek(first - run_up)
            frames = file.read(run_up + last - first, dtype="float32", always_2d=True)[run_up:]
    except (OSError, soundfile.LibsndfileError) as error:
        raise InputError(f"{where}: {str(error).rstrip('.')}.") from error
    if not np.isfinite(frames).all():
        raise InputError(f"{where}: it holds samples that are NaN or infinite.")
    return frames.mean(axis=1), rate
