"""Which files are recordings, by their names and by their first bytes."""

import os
import struct
from collections.abc import Sequence
from typing import Any

from tfloop.errors import listing, log

SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "wav wave rf64 bwf w64 aif aiff aifc au snd caf sph nist voc flac wv ape tta shn",
        "ogg oga opus spx mp3 mp2 mpga m4a m4b m4r aac adts ac3 eac3 wma amr awb 3ga mka weba",
        "mp4 m4v mov 3gp 3gpp 3g2 webm mkv avi wmv asf flv ogv mpg mpeg ts mts m2ts",
    )
    for suffix in suffixes.split()
)
_DOCUMENTS = frozenset(
    f".{suffix}"
    for suffixes in (
        "txt md rst csv tsv json jsonl xml yaml yml cfg ini log html pdf doc docx xls xlsx db",
        "jpg jpeg png gif svg py sh ipynb lab phn wrd textgrid eaf srt vtt asd pk pkf reapeaks",
    )
    for suffix in suffixes.split()
)
_SIGNATURES = (
    *(b"NIST_1A\n", b"caff\0\1", b".snd\0\0", b"#!AMR", b"Creative Voice", b"FLV\1"),
    *(b"riff\x2e\x91\xcf\x11", b"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),  # Wave64 and WMA.
)
_HEAD_BYTES = 32768

_CHUNK = struct.Struct("<4sI")
_FORMAT = struct.Struct("<HHIIHH")
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
# By the first three bytes of an MP3 frame: its length in bytes, and its rate.
MP3_FRAMES = {
    bytes([0xFF, 0xE2 | version << 3 | plain, index << 4 | which << 2 | low]): (
        (144_000 if version == 3 else 72_000) * kbits // rate + (low >> 1),
        rate,
    )
    for version, rates in _MPEG_RATES.items()
    for which, rate in enumerate(rates)
    for index, kbits in enumerate(_MPEG1_KBITS if version == 3 else _MPEG2_KBITS)
    for plain in range(2)
    for low in range(4)
    if kbits
}


def named_as_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def is_recording(path: str) -> bool:
    """By its suffix or, if that tells nothing, by its content."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in SUFFIXES or suffix in _DOCUMENTS or "tfrec" in suffix or not os.path.isfile(path):
        return suffix in SUFFIXES
    try:
        with open(path, "rb") as file:
            return is_encoded(file.read(_HEAD_BYTES))
    except OSError:
        return False


def warn_of_others(names: Sequence[str]) -> None:
    """Counts the files beside recordings that were passed over and might hold sound."""
    if odd := [name for name in names if os.path.splitext(name)[1].lower() not in _DOCUMENTS]:
        log.warning(
            f"Left out {len(odd):,} file(s) that are hidden or in no known audio format: "
            f"{listing(odd, 5)}. If they hold sound, convert them to WAV."
        )


def is_encoded(data: bytes) -> bool:
    """Whether the bytes are an audio or video file, and not raw samples."""
    magic = data[:4]
    if magic in (b"RIFF", b"RIFX", b"RF64"):
        return data[8:12] in (b"WAVE", b"AVI ")
    if magic == b"FORM":
        return data[8:12] in (b"AIFF", b"AIFC")
    if magic == b"fLaC":
        return data[5:8] == b"\0\0\x22"  # The length of the block that must come first.
    if magic == b"OggS":
        return data[4:6] == b"\0\2"
    if magic in (b"ID3\2", b"ID3\3", b"ID3\4"):
        return len(data) > 10 and data[4] == 0 and max(data[6:10]) < 0x80
    if magic == b"\x1a\x45\xdf\xa3":
        return b"webm" in data[:64] or b"matroska" in data[:64]
    if magic == b"wvpk":
        return data[9:10] == b"\4"
    if data.startswith(_SIGNATURES) or (data[:2], data[4:8]) == (b"\0\0", b"ftyp"):
        return True
    return _is_stream(data, _mp3_frame) or _is_stream(data, _aac_frame)


def _is_stream(data: bytes, frame: Any) -> bool:
    # A sync word alone is also a quiet 16-bit sample, so several frames must follow each other.
    at, rates = 0, set()
    for count in range(4):
        if at == len(data):
            return count > 1
        size, rate = frame(data[at : at + 6])
        rates.add(rate)
        if not size or len(rates) > 1:
            return False
        at += size
    return True


def _mp3_frame(head: bytes) -> tuple[int, int]:
    return MP3_FRAMES.get(head[:3], (0, 0))


def _aac_frame(head: bytes) -> tuple[int, int]:
    bits = int.from_bytes(head, "big")
    size, rate = bits >> 5 & 0x1FFF, bits >> 26 & 15
    return (size, rate) if bits >> 32 & 0xFFF6 == 0xFFF0 and size > 7 and rate < 13 else (0, 0)


def wav_layout(data: Any) -> tuple[int, int, tuple[int, ...]] | None:
    """For a WAV file: where its samples start, their stated bytes, and the fields of 'fmt '."""
    if data[:4] not in (b"RIFF", b"RF64") or data[8:12] != b"WAVE":
        return None
    at, fields, large = 12, None, None
    while at + _CHUNK.size <= len(data):
        name, size = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        if name == b"fmt " and at + _FORMAT.size <= len(data):
            fields = _FORMAT.unpack_from(data, at)
        elif name == b"ds64":
            large = int.from_bytes(data[at + 8 : at + 16], "little")
        elif name == b"data" and fields:
            return at, size if large is None else large, fields
        at += size + size % 2
    return None


def samples_follow(data: Any, end: int) -> bool:
    """Whether what follows a WAV file's stated samples is more of them, and no chunk or tag."""
    if len(data) - end < 2 * _CHUNK.size:
        return False
    for at in (end, end + 1):  # Not every writer pads an odd chunk.
        name, size = _CHUNK.unpack_from(data, at)
        if name[:3] in (b"ID3", b"TAG", b"LIS", b"id3"):
            return False
        if all(32 <= byte < 127 for byte in name) and at + size <= len(data):
            return False
    # A finished header covers the whole file, or is followed only by padding.
    stated = int.from_bytes(data[4:8], "little") + 8
    return end <= 128 or (stated != len(data) and any(data[end : end + _HEAD_BYTES]))


def plain_wav(data: bytes | memoryview) -> tuple[int, int, int, int] | None:
    """For a 16-bit PCM WAV file: where its samples start, its frames, channels and rate."""
    if data[:4] != b"RIFF" or not (layout := wav_layout(data)):
        return None
    at, size, (code, channels, rate, _, _, bits) = layout
    if (code, bits) != (1, 16) or not channels or not rate:
        return None
    # A file that was written to a pipe claims more than it holds, and an unfinished one less.
    rest = len(data) - at
    size = rest if size >= rest or samples_follow(data, at + size) else size
    return at, size // (2 * channels), channels, rate
