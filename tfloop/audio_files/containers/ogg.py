"""Checks the pages of an Ogg file.

Ogg states no length, so to both decoders a file that was cut is merely shorter. Of several files
that were joined, libsndfile reads only the first.
"""

from tfloop.audio_files.containers import FileBytes

_PAGE_START = b"OggS\0"
_FIRST_PAGE_START = b"OggS\0\2"
_FLAGS_OFFSET = 5
_LAST_PAGE_FLAG = 4
_SEGMENT_COUNT_OFFSET = 26
_PAGE_HEADER_BYTES = 27


def has_last_page(data: FileBytes) -> bool:
    """Returns whether an Ogg file ends with a whole page that is marked as the last."""
    page = data[max(data.rfind(_PAGE_START), 0) :]
    if len(page) < _PAGE_HEADER_BYTES or not page[_FLAGS_OFFSET] & _LAST_PAGE_FLAG:
        return False
    # The header is followed by a byte for the size of each segment, and then by the segments.
    segments_start = _PAGE_HEADER_BYTES + page[_SEGMENT_COUNT_OFFSET]
    segment_sizes = page[_PAGE_HEADER_BYTES:segments_start]
    return len(page) >= segments_start + sum(segment_sizes)


def has_several_streams(data: FileBytes) -> bool:
    """Returns whether a second stream begins in an Ogg file, as it does where files were joined."""
    return data.find(_FIRST_PAGE_START, 1) >= 0
