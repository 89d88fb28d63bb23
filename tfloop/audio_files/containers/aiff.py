"""Checks and mends the stated size of the samples in AIFF files, and in the similar CAF and AU.

A recorder that stops early leaves a header that states too little, and the decoders believe it.
"""

import re
from typing import NamedTuple

from tfloop.audio_files.containers import PIPED_SIZE, SIZE_TOLERANCE, FileBytes


class _ChunkFormat(NamedTuple):
    """How a container lays out its chunks, each of which is a name, a size and a content."""

    first_chunk_offset: int
    size_field_bytes: int
    pads_to_even_size: bool
    samples_chunk_name: bytes


class _Chunk(NamedTuple):
    """The byte offsets of a chunk's size field, of its content, and of its stated end."""

    size_field: int
    start: int
    end: int


_AIFF = _ChunkFormat(
    first_chunk_offset=12, size_field_bytes=4, pads_to_even_size=True, samples_chunk_name=b"SSND"
)
_CAF = _ChunkFormat(
    first_chunk_offset=8, size_field_bytes=8, pads_to_even_size=False, samples_chunk_name=b"data"
)
_FORMATS_BY_SIGNATURE = {b"FORM": _AIFF, b"caff": _CAF}
_CHUNK_NAME_BYTES = 4
# Perhaps a byte of padding, then a printable name, and the high byte of a modest size.
_CHUNK_START = re.compile(rb"\0?[ -~]{4}\0")
_CHUNK_START_BYTES = 6

_AU_OFFSET_FIELD = slice(4, 8)
_AU_SIZE_FIELD = slice(8, 12)
_AU_UNKNOWN_SIZE = b"\xff\xff\xff\xff"


def mend_header(data: FileBytes) -> bytes:
    """Returns new first bytes for an AIFF, CAF or AU file whose header states too few samples.

    They end with the corrected size field. For any other file the result is b"".
    """
    if data[:4] == b".snd":
        return _mend_au_header(data)
    chunk = _find_samples_chunk(data)
    if chunk is None or chunk.end + SIZE_TOLERANCE >= len(data):
        return b""
    if _CHUNK_START.match(data[chunk.end : chunk.end + _CHUNK_START_BYTES]):
        return b""  # What follows is another chunk, and not more samples.
    true_size = len(data) - chunk.start
    size_field_bytes = chunk.start - chunk.size_field
    return data[: chunk.size_field] + true_size.to_bytes(size_field_bytes, "big")


def is_cut(data: FileBytes) -> bool:
    """Returns whether this is an AIFF or CAF file that holds fewer samples than it states."""
    chunk = _find_samples_chunk(data)
    return chunk is not None and len(data) + SIZE_TOLERANCE < chunk.end < PIPED_SIZE


def _mend_au_header(data: FileBytes) -> bytes:
    """Returns an AU file's first bytes with the size set to "unknown", if it was too small.

    If the stated size is large enough, it returns b"".
    """
    offset = int.from_bytes(data[_AU_OFFSET_FIELD], "big")
    stated_size = int.from_bytes(data[_AU_SIZE_FIELD], "big")
    if offset + stated_size + SIZE_TOLERANCE >= len(data):
        return b""
    return data[: _AU_SIZE_FIELD.start] + _AU_UNKNOWN_SIZE


def _find_samples_chunk(data: FileBytes) -> _Chunk | None:
    """Returns the chunk that holds an AIFF or CAF file's samples, or None if there is none."""
    chunk_format = _FORMATS_BY_SIGNATURE.get(data[:4])
    if chunk_format is None:
        return None
    position = chunk_format.first_chunk_offset
    while position + _CHUNK_NAME_BYTES + chunk_format.size_field_bytes <= len(data):
        size_field = position + _CHUNK_NAME_BYTES
        start = size_field + chunk_format.size_field_bytes
        end = start + int.from_bytes(data[size_field:start], "big")
        if data[position:size_field] == chunk_format.samples_chunk_name:
            return _Chunk(size_field, start, end)
        position = end
        if chunk_format.pads_to_even_size:
            position += end % 2
    return None
