"""Follows the frames of MP3 and AAC files, which have no header for the whole file.

The frames' headers distinguish such a file from raw samples. They also reveal an MP3 that
libsndfile would not read whole: one that is joined from several, or whose length it would guess
wrongly.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from tfloop.audio_files.containers import FileBytes

# The values of the version field in an MP3 frame's header.
_MPEG_1 = 3
_MPEG_2 = 2
_MPEG_2_5 = 0
# The other fields of the header are indices into these tables.
_SAMPLE_RATES = {
    _MPEG_1: (44100, 48000, 32000),
    _MPEG_2: (22050, 24000, 16000),
    _MPEG_2_5: (11025, 12000, 8000),
}
_MPEG_1_KILOBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)

_ID3_HEADER_BYTES = 10
# Encoders may give the number of frames in a first, silent frame, after one of these names.
_STATED_FRAMES = re.compile(b"(?:(?:Xing|Info).{4}|VBRI.{10})(.{4})", re.DOTALL)
_STATED_FRAMES_WITHIN = 56

_AAC_SYNC_MASK = 0xFFF6
_AAC_SYNC = 0xFFF0
_AAC_HEADER_BYTES = 7
_AAC_SAMPLE_RATES = 13

_HEADER_BYTES_READ = 6
_FRAMES_TO_RECOGNIZE = 4


class _Frame(NamedTuple):
    """A frame's size in bytes, and its sample rate: in Hz for MP3, and as an index for AAC."""

    size: int
    rate: int


class Mp3Frames(NamedTuple):
    """The MP3 frames with which a file starts.

    Attributes:
        held: How many frames follow each other without a gap. It is 0 if the file is no MP3.
        stated: The frame count in the first frame's Xing, Info or VBRI tag, or 0 if it has none.
        end: The byte offset of the last frame's end. It is past the end of a truncated file.
    """

    held: int
    stated: int
    end: int


def samples_in_mp3_frame(rate: int) -> int:
    """Returns how many samples of each channel an MP3 frame holds at a sample rate."""
    return 1152 if rate in _SAMPLE_RATES[_MPEG_1] else 576


def _tabulate_mp3_headers() -> dict[bytes, _Frame]:
    """Maps each valid first three bytes of an MP3 header to the frame's size and sample rate."""
    frames = {}
    for version, rates in _SAMPLE_RATES.items():
        kilobits = _MPEG_1_KILOBITS if version == _MPEG_1 else _MPEG_2_KILOBITS
        # Bit rate index 0 means "free format", in which the header does not give the frame's size.
        indices = itertools.product(range(len(rates)), range(1, len(kilobits)))
        for rate_index, bit_rate_index in indices:
            rate = rates[rate_index]
            size = samples_in_mp3_frame(rate) * 1000 * kilobits[bit_rate_index] // (8 * rate)
            for no_checksum, padding, private in itertools.product((0, 1), repeat=3):
                second_byte = 0xE2 | version << 3 | no_checksum
                third_byte = bit_rate_index << 4 | rate_index << 2 | padding << 1 | private
                frames[bytes([0xFF, second_byte, third_byte])] = _Frame(size + padding, rate)
    return frames


_MP3_HEADERS = _tabulate_mp3_headers()


def count_mp3_frames(data: FileBytes) -> Mp3Frames:
    """Counts the MP3 frames that follow each other from the start of a file, after its ID3 tags."""
    position = _skip_id3_tags(data)
    stated_field = _STATED_FRAMES.search(data[position : position + _STATED_FRAMES_WITHIN])
    stated = int.from_bytes(stated_field[1], "big") if stated_field else 0
    held = 0
    while frame := _MP3_HEADERS.get(data[position : position + 3]):
        position += frame.size
        held += 1
    return Mp3Frames(held, stated, position)


def starts_with_frames(data: bytes) -> bool:
    """Returns whether the bytes start with several MP3 frames, or several AAC frames."""
    return _frames_follow(data, _parse_mp3_header) or _frames_follow(data, _parse_aac_header)


def _skip_id3_tags(data: FileBytes) -> int:
    """Returns the position of the first byte after the ID3 tags with which a file starts."""
    position = 0
    while data[position : position + 3] == b"ID3":
        size = 0
        for byte in data[position + 6 : position + _ID3_HEADER_BYTES]:  # Seven bits in each.
            size = (size << 7) + byte
        position += _ID3_HEADER_BYTES + size
    return position


def _frames_follow(data: bytes, parse_header: Callable[[bytes], _Frame | None]) -> bool:
    """Returns whether `data` starts with four valid frames that have the same sample rate.

    Two or three are enough if they are all of `data`.
    """
    # One header proves nothing, as its sync word is also a quiet 16-bit sample.
    position = 0
    rates = set()
    for frames_seen in range(_FRAMES_TO_RECOGNIZE):
        if position == len(data):
            return frames_seen > 1
        frame = parse_header(data[position : position + _HEADER_BYTES_READ])
        if frame is None:
            return False
        rates.add(frame.rate)
        if len(rates) > 1:
            return False
        position += frame.size
    return True


def _parse_mp3_header(header: bytes) -> _Frame | None:
    """Returns the frame size and rate in an MP3 header, or None if the bytes are not one."""
    return _MP3_HEADERS.get(header[:3])


def _parse_aac_header(header: bytes) -> _Frame | None:
    """Returns the frame size and rate index in six bytes of an ADTS header, or None if invalid."""
    bits = int.from_bytes(header, "big")
    sync = bits >> 32 & _AAC_SYNC_MASK
    rate_index = bits >> 26 & 0xF
    size = bits >> 5 & 0x1FFF
    if sync == _AAC_SYNC and size > _AAC_HEADER_BYTES and rate_index < _AAC_SAMPLE_RATES:
        return _Frame(size, rate_index)
    return None
