"""What the two decoders have in common: an open sound track, and the facts about a file."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

# The flaws of a file that can still be read, worded as they are in warnings.
CUT_SHORT = "Cut short"
DAMAGED = "Damaged in places"


class Unreadable(Exception):
    """A file's sound cannot be read. The text is the cause, without the file's name."""


class Facts(NamedTuple):
    """What an audio file really holds, whatever its header says, and how to read it again.

    Attributes:
        frames: The number of samples in each channel.
        rate: The sample rate, in Hz.
        flaw: `CUT_SHORT`, `DAMAGED` or None.
        by_ffmpeg: Whether FFmpeg has to read the file, and not libsndfile.
        seekable: Whether a span can be reached without decoding all that comes before it.
    """

    frames: int
    rate: int
    flaw: str | None = None
    by_ffmpeg: bool = False
    seekable: bool = True

    @property
    def seconds(self) -> float:
        """The length in seconds."""
        return self.frames / self.rate


class Track(Protocol):
    """The sound of an open file. It can be either examined or read, once.

    Attributes:
        rate: The sample rate, in Hz.
    """

    rate: int

    def examine(self) -> Facts:
        """Returns the track's true length, and any flaw of its file."""

    def read(self, start: int, stop: int, *, may_seek: bool, block: int) -> Iterator[np.ndarray]:
        """Yields the mean of the channels as float32, in pieces.

        Args:
            start: The number of the first sample.
            stop: The number of the first sample that is not needed. The pieces may go beyond it.
            may_seek: Whether the file is known to be `seekable`.
            block: How many samples to read at once, where the decoder leaves a choice.
        """
