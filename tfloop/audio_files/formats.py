"""Tells recordings from other files, by their names and by their first bytes."""

import os
from collections.abc import Sequence

from tfloop.audio_files.containers import mpeg
from tfloop.audio_files.containers.truncation import MATROSKA_SIGNATURE
from tfloop.errors import listing, log


def _suffix_set(*lines: str) -> frozenset[str]:
    """Turns strings such as "wav mp3" into one set of suffixes, such as {".wav", ".mp3"}."""
    return frozenset(f".{word}" for word in " ".join(lines).split())


# The suffixes of audio files, and of videos, whose sound track is read.
SUFFIXES = _suffix_set(
    "wav wave rf64 bwf w64 aif aiff aifc au snd caf sph nist voc flac wv ape tta shn",
    "ogg oga opus spx mp3 mp2 mpga m4a m4b m4r aac adts ac3 eac3 wma amr awb 3ga mka weba",
    "mp4 m4v mov 3gp 3gpp 3g2 webm mkv avi wmv asf flv ogv mpg mpeg ts mts m2ts",
)
# The suffixes of files that often lie beside recordings, and hold no sound.
_DOCUMENT_SUFFIXES = _suffix_set(
    "txt md rst csv tsv json jsonl xml yaml yml cfg ini log html pdf doc docx xls xlsx db",
    "jpg jpeg png gif svg py sh ipynb lab phn wrd textgrid eaf srt vtt asd pk pkf reapeaks",
)
# Starts of files that are distinctive enough to need no further check.
_SIGNATURES = (
    b"NIST_1A\n",
    b"caff\0\1",
    b".snd\0\0",  # AU.
    b"#!AMR",
    b"Creative Voice",
    b"FLV\1",
    b"riff\x2e\x91\xcf\x11",  # Wave64.
    b"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # WMA.
)
_BYTES_TO_RECOGNIZE = 32768


def named_as_audio(name: str) -> bool:
    """Returns whether a file's name has the suffix of an audio or video format."""
    return _suffix(name) in SUFFIXES


def is_recording(path: str) -> bool:
    """Returns whether a file is a recording, by its suffix or else by its first bytes."""
    suffix = _suffix(path)
    if suffix in SUFFIXES:
        return True
    if suffix in _DOCUMENT_SUFFIXES or "tfrec" in suffix or not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return is_encoded(file.read(_BYTES_TO_RECOGNIZE))
    except OSError:
        return False


def warn_of_skipped_files(names: Sequence[str]) -> None:
    """Warns of files that were not taken as recordings, unless they are plainly documents."""
    doubtful = [name for name in names if _suffix(name) not in _DOCUMENT_SUFFIXES]
    if doubtful:
        log.warning(
            f"Left out {len(doubtful):,} file(s) that are hidden or in no known audio format: "
            f"{listing(doubtful, 5)}. If they hold sound, convert them to WAV."
        )


def is_encoded(data: bytes) -> bool:
    """Returns whether the bytes start an audio or video file, and are not raw samples.

    Raw samples may spell a short signature by chance, so a second field is checked after each.
    """
    signature = data[:4]
    if signature in (b"RIFF", b"RIFX", b"RF64"):
        return data[8:12] in (b"WAVE", b"AVI ")
    if signature == b"FORM":
        return data[8:12] in (b"AIFF", b"AIFC")
    if signature == b"fLaC":
        return data[5:8] == b"\0\0\x22"  # The length of the block that must come first.
    if signature == b"OggS":
        return data[4:6] == b"\0\2"  # The version, and the flag of a first page.
    if signature in (b"ID3\2", b"ID3\3", b"ID3\4"):
        # The tag's revision is 0, and each byte of its size has seven bits.
        return len(data) > 10 and data[4] == 0 and max(data[6:10]) < 0x80
    if signature == MATROSKA_SIGNATURE:
        return b"webm" in data[:64] or b"matroska" in data[:64]
    if signature == b"wvpk":
        return data[9:10] == b"\4"  # WavPack's major version.
    is_mp4 = data[:2] == b"\0\0" and data[4:8] == b"ftyp"
    return is_mp4 or data.startswith(_SIGNATURES) or mpeg.starts_with_frames(data)


def _suffix(name: str) -> str:
    """Returns the suffix of a file's name, in lower case and with its dot."""
    return os.path.splitext(name)[1].lower()
