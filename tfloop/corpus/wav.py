"""A clip as a record stores it: a mono 16-bit WAV file."""

import struct

import numpy as np

from tfloop.corpus.entries import Clip
from tfloop.decoding import sound
from tfloop.errors import InputError

HEADER = struct.Struct("<4sI8sIHHIIHH4sI")


def encode(clip: Clip, facts: sound.Facts, rate: int) -> bytes:
    """The clip's audio at `rate`."""
    samples, _ = sound.decode(clip.path, rate, clip.span, facts)
    if not len(samples):
        raise InputError(f"Cannot read {clip.id}: it holds no samples.")
    # Float files, lossy codecs and resampling can pass full scale, and clipping would distort.
    peak = max(1.0, float(samples.max()), -float(samples.min()))
    samples *= np.float32(32768 / peak)
    pcm = np.clip(np.rint(samples, out=samples), -32768, 32767, out=samples).astype("<i2")
    layout = (16, 1, 1, rate, 2 * rate, 2, 16)
    header = HEADER.pack(b"RIFF", 36 + pcm.nbytes, b"WAVEfmt ", *layout, b"data", pcm.nbytes)
    return header + pcm.data
