"""Checks a FLAC file's stated length against its last frame, without decoding the file.

libsndfile believes the header. Counting with FFmpeg would add half to a short clip's decoding time.
"""

from tfloop.audio_files.containers import FileBytes

_BLOCK_SIZE_FIELD = slice(10, 12)  # The samples in every frame but the last.
_TAIL_BYTES_SEARCHED = 1 << 17
_FRAME_SYNC = b"\xff\xf8"
_LONGEST_FRAME_HEADER = 16
_FRAME_NUMBER_OFFSET = 4
_LAST_CODE_POINT = 0x10FFFF
# Some codes for the block size and the rate say that the value follows the frame's number.
_EXTRA_BYTES_BY_BLOCK_SIZE_CODE = {6: 1, 7: 2}
_EXTRA_BYTES_BY_RATE_CODE = {12: 1, 13: 2, 14: 2}
_CRC8_POLYNOMIAL = 0x107


def has_length(data: FileBytes, samples: int) -> bool:
    """Returns whether a FLAC file's last frame confirms a length of `samples` samples.

    Frames are numbered, and the length implies the last one's number. The result is also False if
    that cannot be checked.
    """
    block_size = int.from_bytes(data[_BLOCK_SIZE_FIELD], "big")
    if data[:4] != b"fLaC" or not block_size:
        return False
    last_number = (samples - 1) // block_size
    if last_number >= _LAST_CODE_POINT:
        return False
    last_frame = _encode_frame_number(last_number)
    frame_too_many = _encode_frame_number(last_number + 1)

    # Search backwards, so that a frame beyond the stated length is met first.
    tail_start = max(len(data) - _TAIL_BYTES_SEARCHED, 0)
    position = data.rfind(_FRAME_SYNC, tail_start)
    while position >= 0:
        header = data[position : position + _LONGEST_FRAME_HEADER]
        if _is_header_of_frame(header, last_frame):
            return True
        if _is_header_of_frame(header, frame_too_many):
            return False
        position = data.rfind(_FRAME_SYNC, tail_start, position)
    return False


def _encode_frame_number(number: int) -> bytes:
    """Encodes a frame's number as FLAC does, which is like a code point in UTF-8."""
    return chr(number).encode("utf-8", "surrogatepass")


def _is_header_of_frame(header: bytes, encoded_number: bytes) -> bool:
    """Returns whether the bytes are a frame's header with this number and a right checksum.

    The checksum tells a header from samples that happen to begin like one.
    """
    if not header.startswith(encoded_number, _FRAME_NUMBER_OFFSET):
        return False
    block_size_code, rate_code = divmod(header[2], 16)
    checksum_offset = (
        _FRAME_NUMBER_OFFSET
        + len(encoded_number)
        + _EXTRA_BYTES_BY_BLOCK_SIZE_CODE.get(block_size_code, 0)
        + _EXTRA_BYTES_BY_RATE_CODE.get(rate_code, 0)
    )
    return _crc8(header[: checksum_offset + 1]) == 0


def _crc8(data: bytes) -> int:
    """Returns the 8-bit CRC of the bytes. It is 0 if they end with the CRC of the rest."""
    crc = 0
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc <<= 1
            if crc > 0xFF:
                crc ^= _CRC8_POLYNOMIAL
    return crc
