"""Checks of the length that libsndfile reads in a header, against the rest of the file."""

import re
from typing import Any, NamedTuple

from tfloop.decoding.formats import MP3_FRAMES, samples_follow, wav_layout

_UNKNOWN = 2**62  # libsndfile reports the greatest integer when a stream states no length.
_PIPED = 0x7FFF0000  # Programs that write to a pipe claim 2 or 4 GB.
_MISCOUNT = 44  # Some count the header among the samples.
_FLAC_TAIL = 1 << 17
# Where chunks begin, the bytes of their sizes, and the one with the samples.
_CHUNKED = {b"FORM": (12, 4, b"SSND"), b"caff": (8, 8, b"data")}
_WMA_FILE, _CLUSTER = b"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11", b"\x1f\x43\xb6\x75"
_TAGS = (b"TAG", b"APE", b"LYR")


class Mp3Frames(NamedTuple):
    """How many frames follow each other, how many the first one states, and where they end."""

    found: int
    stated: int
    end: int


def beyond_libsndfile(data: Any, mp3: Mp3Frames) -> bool:
    """Whether it is not worth trying, as its MP3 decoder prints complaints of its own."""
    count, stated, end = mp3
    if not count:
        return data[4:8] == b"ftyp" or data[:4] == b"\x1a\x45\xdf\xa3"
    whole = end == len(data) or data[end : end + 3] in _TAGS
    return not whole or stated not in (0, count - 1, count)


def confirmed(file: Any, data: Any, mp3: Mp3Frames) -> bool:
    """Whether libsndfile's `file` gives all the sound in `data`, and says how much that is."""
    if not 0 < file.frames < _UNKNOWN:
        return False
    if file.format == "MP3":
        # Without a length frame, libsndfile guesses from the first frame's bit rate.
        held = mp3.found * (1152 if file.samplerate >= 32000 else 576)
        return bool(mp3.found and mp3.stated) or abs(held - file.frames) <= file.samplerate / 25
    if file.format == "FLAC":
        return _flac_ends_at(data, file.frames)
    if file.format == "OGG":  # One stream, and not several joined.
        return _ogg_ends(data) and data.find(b"OggS\0\2", 1) < 0
    # Of plain samples, libsndfile counts no more than the file's size allows.
    return not (unfinished_wav(data) or mended_header(data))


def unfinished_wav(data: Any) -> bool:
    layout = wav_layout(data)
    return layout is not None and samples_follow(data, layout[0] + layout[1])


def mended_header(data: Any) -> bytes:
    """The start of an AU, AIFF or CAF file that holds more than it says, set right; else b""."""
    if data[:4] == b".snd":
        at, size = (int.from_bytes(data[i : i + 4], "big") for i in (4, 8))
        return data[:8] + b"\xff" * 4 if at + size + _MISCOUNT < len(data) else b""
    at, start, end = _samples_chunk(data)
    if not end or end + _MISCOUNT >= len(data) or re.match(rb"\0?[ -~]{4}\0", data[end : end + 6]):
        return b""
    return data[:at] + (len(data) - start).to_bytes(start - at, "big")


def _samples_chunk(data: Any) -> tuple[int, int, int]:
    """In AIFF or CAF, where its size is stated, where it starts and where it ends; else zeros."""
    at, width, name = _CHUNKED.get(data[:4], (len(data), 0, b""))
    while (start := at + 4 + width) <= len(data):
        end = start + int.from_bytes(data[at + 4 : start], "big")
        if data[at : at + 4] == name:
            return at + 4, start, end
        at = end + (end % 2 if width == 4 else 0)
    return 0, 0, 0


def cut_short(file: Any, data: Any) -> bool:
    """Whether a file of plain samples holds fewer than its header says."""
    if layout := wav_layout(data):
        piped = data[:4] == b"RIFF" and layout[1] >= _PIPED
        return not piped and layout[0] + layout[1] > len(data) + _MISCOUNT
    if file.format == "VOC":
        return "truncated" in file.extra_info.lower()
    if file.format == "NIST" and (count := re.search(rb"sample_count -i (\d+)", data[:1024])):
        return int(count[1]) > file.frames
    sizes = re.findall(r"(\d+) \(should be (\d+)\)", file.extra_info)
    return any(int(held) + _MISCOUNT < int(stated) < _PIPED for stated, held in sizes)


def container_is_cut(data: Any) -> bool:
    """For the kinds in which FFmpeg does not notice it."""
    if data[:4] in _CHUNKED:
        return len(data) + _MISCOUNT < _samples_chunk(data)[2] < _PIPED
    if data[8:12] == b"AVI ":
        return len(data) < int.from_bytes(data[4:8], "little") < _PIPED
    if data[:1] == b"\x30" and (at := data[:4096].find(_WMA_FILE)) > 0:
        return len(data) < int.from_bytes(data[at + 40 : at + 48], "little")
    if data[:4] == b"FLV\1":  # Each tag is followed by its size.
        size = int.from_bytes(data[-4:], "big")
        return int.from_bytes(data[-size - 3 : -size], "big") != size - 11
    if data[:4] == b"\x1a\x45\xdf\xa3":
        return _webm_is_cut(data)
    for at, packet in ((0, 188), (4, 192)):  # A transport stream.
        if data[at : at + 4 * packet : packet] == b"GGGG":
            return len(data) % packet > 0
    return data[:4] == b"OggS" and not _ogg_ends(data)


def _webm_is_cut(data: Any) -> bool:
    """Browsers state no length, but each element of the last cluster states its own size."""
    at = data.rfind(_CLUSTER)
    while 0 <= at < len(data):
        at += 9 - data[at].bit_length()
        if at >= len(data):
            return True
        if (width := 9 - data[at].bit_length()) > 8:
            return False
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width], "big") & unknown
        at += width + (0 if size == unknown else size)
    return at > len(data)


def mp3_frames(data: Any) -> Mp3Frames:
    at, count = 0, 0
    while data[at : at + 3] == b"ID3":
        at += 10 + sum(byte << 7 * i for i, byte in enumerate(reversed(data[at + 6 : at + 10])))
    field = re.search(b"(?s)(?:(?:Xing|Info).{4}|VBRI.{10})(.{4})", data[at : at + 56])
    stated = int.from_bytes(field[1], "big") if field else 0
    while frame := MP3_FRAMES.get(data[at : at + 3]):
        at, count = at + frame[0], count + 1
    return Mp3Frames(count, stated, at)


def _flac_ends_at(data: Any, samples: int) -> bool:
    """The last frame bears the number that the stated length implies."""
    block = int.from_bytes(data[10:12], "big")
    if data[:4] != b"fLaC" or not block or (last := (samples - 1) // block) >= 0x10FFFF:
        return False
    final, beyond = (chr(n).encode("utf-8", "surrogatepass") for n in (last, last + 1))
    at, floor = len(data), max(len(data) - _FLAC_TAIL, 0)
    while (at := data.rfind(b"\xff\xf8", floor, at)) >= 0:
        head = data[at : at + 16]
        for number in (final, beyond):
            if head.startswith(number, 4) and _flac_checksum_fits(head, 4 + len(number)):
                return number == final
    return False


def _flac_checksum_fits(head: bytes, fixed: int) -> bool:
    """Tells a frame's header from samples that happen to begin like one."""
    optional = {6: 1, 7: 2}.get(head[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(head[2] & 15, 0)
    crc = 0
    for byte in head[: fixed + optional + 1]:
        crc ^= byte
        for _ in range(8):
            crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return not crc


def _ogg_ends(data: Any) -> bool:
    """Its last page is whole, and marked as the last."""
    page = data[max(data.rfind(b"OggS\0"), 0) :]
    if len(page) < 27 or not page[5] & 4:
        return False
    return len(page) >= 27 + page[26] + sum(page[27 : 27 + page[26]])
