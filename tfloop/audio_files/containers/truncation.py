"""Notices that a file was cut short, for the containers in which FFmpeg reports no error."""

from tfloop.audio_files.containers import PIPED_SIZE, FileBytes, aiff, ogg

MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"  # WebM's too.
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_MATROSKA_LONGEST_NUMBER = 8

# ASF is the container of WMA and WMV.
_ASF_FILE_PROPERTIES_ID = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11"
_ASF_BYTES_SEARCHED = 4096
_ASF_FILE_SIZE_OFFSET = 40

_FLV_TAG_HEADER_BYTES = 11

# In a transport stream: the size of a packet, and the offset in it of the sync byte "G".
_SYNC_OFFSET_BY_PACKET_SIZE = {188: 0, 192: 4}


def is_cut(data: FileBytes) -> bool:
    """Returns whether a file ends before its container says that it should.

    The answer is False for a container that is not checked here.
    """
    signature = data[:4]
    if signature in (b"FORM", b"caff"):
        return aiff.is_cut(data)
    if data[8:12] == b"AVI ":
        stated_size = int.from_bytes(data[4:8], "little")
        return len(data) < stated_size < PIPED_SIZE
    asf_size = _stated_asf_size(data)
    if asf_size is not None:
        return len(data) < asf_size
    if signature == b"FLV\1":
        return _flv_is_cut(data)
    if signature == MATROSKA_SIGNATURE:
        return _matroska_is_cut(data)
    packet_size = _transport_packet_size(data)
    if packet_size is not None:
        return len(data) % packet_size > 0
    return signature == b"OggS" and not ogg.has_last_page(data)


def _stated_asf_size(data: FileBytes) -> int | None:
    """Returns the size in bytes that a WMA or WMV file states, or None for any other file."""
    if data[:1] != b"\x30":
        return None
    file_properties = data[:_ASF_BYTES_SEARCHED].find(_ASF_FILE_PROPERTIES_ID)
    if file_properties < 0:
        return None
    size_field = file_properties + _ASF_FILE_SIZE_OFFSET
    return int.from_bytes(data[size_field : size_field + 8], "little")


def _flv_is_cut(data: FileBytes) -> bool:
    """Returns whether an FLV file ends in the middle of a tag, which is FLV's word for a packet."""
    # A tag is followed by its size, in four bytes. Its header has the size of its content, in the
    # three bytes after the first. In a whole file the two agree for the last tag.
    tag_size = int.from_bytes(data[-4:], "big")
    content_size = int.from_bytes(data[-tag_size - 3 : -tag_size], "big")
    return content_size != tag_size - _FLV_TAG_HEADER_BYTES


def _matroska_is_cut(data: FileBytes) -> bool:
    """Returns whether a WebM or Matroska file ends in the middle of an element.

    Browsers state no length, but each element is an ID, a size and a content. So this follows the
    elements from the last cluster of packets on.
    """
    position = data.rfind(_MATROSKA_CLUSTER_ID)
    while 0 <= position < len(data):
        position += _matroska_number_bytes(data[position])  # Skips the ID.
        if position >= len(data):
            return True
        size_field_bytes = _matroska_number_bytes(data[position])
        if size_field_bytes > _MATROSKA_LONGEST_NUMBER:  # This is not an element.
            return False
        all_ones = (1 << 7 * size_field_bytes) - 1
        size = int.from_bytes(data[position : position + size_field_bytes], "big") & all_ones
        position += size_field_bytes
        if size != all_ones:  # Otherwise the size is unknown, and the inner elements come next.
            position += size
    return position > len(data)


def _matroska_number_bytes(first_byte: int) -> int:
    """Returns the length in bytes of a variable-length Matroska ID or size, from its first byte."""
    leading_zeros = 8 - first_byte.bit_length()
    return 1 + leading_zeros


def _transport_packet_size(data: FileBytes) -> int | None:
    """Returns the size of the packets in an MPEG transport stream, or None for any other file."""
    for packet_size, sync_offset in _SYNC_OFFSET_BY_PACKET_SIZE.items():
        first_sync_bytes = data[sync_offset : sync_offset + 4 * packet_size : packet_size]
        if first_sync_bytes == b"GGGG":
            return packet_size
    return None
