"""A quick look at every recording, so that bad input is reported before the long work."""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence

from tfloop.corpus import parallel
from tfloop.corpus.entries import Clip
from tfloop.decoding import sound
from tfloop.errors import InputError, listing, log
from tfloop.util import lazy
from tfloop.util.progress import progress

HIGHEST_DEFAULT_RATE = 22050
_SAMPLED_BYTES = 16384


@dataclasses.dataclass(frozen=True, slots=True)
class Recording:
    facts: sound.Facts
    fingerprint: bytes  # The same for copies of a file.


def survey(clips: Sequence[Clip], workers: int, *, skip: bool) -> dict[str, Recording]:
    """The readable recordings by path. With `skip`, the others are a warning and no error."""
    lazy.require("soundfile", extra="audio", purpose="Reading recordings")
    files = list({clip.path: clip for clip in reversed(clips)}.values())[::-1]
    found, faults = {}, []
    update = progress(len(files), "recordings checked")
    for done, (clip, result) in enumerate(parallel.attempt(_inspect, files, workers), 1):
        if isinstance(result, InputError):
            faults.append(clip.about(str(result)))
        else:
            found[clip.path] = result
        update(done)
    if not found:
        hint = " If the paths start at another folder, give it as --audio_dir."
        raise InputError(
            f"None of the recordings can be read.{hint if files[0].line else ''}\n  "
            + listing(faults, 5, "\n  ")
        )
    report_unreadable(faults, f"{len(files):,} recordings", skip=skip)
    sound.warn_of_flaws({path: recording.facts for path, recording in found.items()})
    return found


def report_unreadable(faults: Sequence[str], total: str, *, skip: bool) -> None:
    if not faults:
        return
    lines = listing(faults, 50, "\n  ")
    if not skip:
        raise InputError(
            f"{len(faults):,} of {total} cannot be read. Mend them, or leave them out with "
            f"--skip_damaged.\n  {lines}"
        )
    log.warning(f"Skipped {len(faults):,} of {total}:\n  {lines}")


def choose_rate(recordings: Mapping[str, Recording], wanted: int | None) -> tuple[int, str]:
    """The rate to write, and a line that says why."""
    counts = Counter(recording.facts.rate for recording in recordings.values())
    rates = sorted(counts, key=lambda own: (counts[own], own), reverse=True)
    rate = wanted or min(rates[0], HIGHEST_DEFAULT_RATE)
    if rates == [rate]:
        return rate, f"Sample rate: {rate} Hz, the recordings' own."
    lazy.require("soxr", extra="audio", purpose="Resampling")
    sources = listing([f"{own} Hz ({counts[own]:,})" for own in rates], 5)
    hint = "" if wanted else " --sample_rate sets another."
    return rate, f"Sample rate: {rate} Hz, from recordings at {sources}.{hint}"


def _inspect(clip: Clip) -> Recording:
    if not (facts := sound.examine(clip.path)).frames:
        raise InputError(f"Cannot read {clip.path}: it holds no samples.")
    size, parts = os.path.getsize(clip.path), []
    with open(clip.path, "rb") as file:
        for offset in (0, size // 2, max(0, size - _SAMPLED_BYTES)):
            file.seek(offset)
            parts.append(file.read(_SAMPLED_BYTES))
    fingerprint = hashlib.sha256(b"".join([b"%d " % size, *parts])).digest()[:12]
    return Recording(facts, fingerprint)
