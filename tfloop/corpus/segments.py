"""Annotated stretches of long recordings, and the negatives between them."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tfloop.corpus.entries import Clip, natural, tidy
from tfloop.corpus.inspection import Recording
from tfloop.corpus.settings import Cutting
from tfloop.errors import InputError, listing, log

_ROUNDING_SECONDS = 0.1  # An end this far past the recording's is not worth a warning.


def cut(
    clips: Sequence[Clip], recordings: Mapping[str, Recording], cutting: Cutting
) -> tuple[list[Clip], list[str]]:
    """The clips to write, and lines that say what was done."""
    clips = [_settled(clip, recordings[clip.path].facts.seconds) for clip in clips]
    lengths = [clip.span[1] - clip.span[0] for clip in clips if clip.span]
    if cutting.negatives and not lengths:
        raise InputError("--negatives needs a manifest with start and end columns.")
    notes = []
    if lengths:
        by_recording = defaultdict(list)
        for clip in _fit(clips, recordings):
            by_recording[clip.path].append(clip)
        piece = cutting.negative_seconds or max(round(statistics.median(lengths), 2), 0.01)
        clips, gained, added = [], 0, 0
        for path, rows in by_recording.items():
            seconds = recordings[path].facts.seconds
            if cutting.negatives:
                # A row with neither times nor label only says that nothing else happens.
                marked = [clip for clip in rows if clip.span or clip.labels]
                gaps = _gaps(sorted(_span(clip, seconds) for clip in marked), seconds, piece)
                negatives = [dataclasses.replace(rows[0], labels=(), span=gap) for gap in gaps]
                clips += negatives
                rows, added = marked, added + len(negatives)
            shared = _share_labels(rows, seconds)
            gained += sum(new.labels != old.labels for new, old in zip(shared, rows))
            clips += shared
        if gained:
            notes.append(f"Overlaps: {gained:,} segments also took the labels of another.")
        if cutting.negatives:
            notes.append(f"Negatives: {added:,} clips of up to {piece:g} s between the segments.")
    if fill := tidy(cutting.negative_label or ""):
        clips = [c if c.labels else dataclasses.replace(c, labels=(fill,)) for c in clips]
    return list(clips), notes


def _settled(clip: Clip, seconds: float) -> Clip:
    """With the span that its row means, now that the recording's length is known."""
    if not clip.span:
        return clip
    start, end = clip.span
    if clip.slack and seconds <= end - start + clip.slack:
        return dataclasses.replace(clip, span=None)
    return dataclasses.replace(clip, span=(start, seconds)) if end == math.inf else clip


def _span(clip: Clip, seconds: float) -> tuple[float, float]:
    return clip.span or (0.0, seconds)


def _fit(clips: Sequence[Clip], recordings: Mapping[str, Recording]) -> list[Clip]:
    """The clips, with no segment reaching past the end of its recording."""
    fitted, outside, shortened = [], [], []
    for clip in clips:
        recording = recordings[clip.path].facts
        start, end = _span(clip, recording.seconds)
        fault = clip.about(f"{clip.id}, in a recording of {recording.seconds:g} s")
        if round(start * recording.rate) >= recording.frames:
            outside.append(fault)
        elif end > recording.seconds:
            if end > recording.seconds + _ROUNDING_SECONDS:
                shortened.append(fault)
            clip = dataclasses.replace(clip, span=(start, recording.seconds))
        fitted.append(clip)
    if outside:
        raise InputError(
            "These segments start after their recording ends. Times are in seconds from its "
            "start; if the files are already cut, give --start_column=none.\n  "
            + listing(outside, 10, "\n  ")
        )
    if shortened:
        lines = listing(shortened, 5, "\n  ")
        log.warning(f"These segments end after their recording, and were shortened:\n  {lines}")
    return fitted


def _share_labels(clips: Sequence[Clip], seconds: float) -> list[Clip]:
    """Segments that overlap for half of the shorter one are each labelled as both."""
    spans = [_span(clip, seconds) for clip in clips]
    labels = [set(clip.labels) for clip in clips]
    running: list[int] = []
    for i in sorted(range(len(clips)), key=spans.__getitem__):
        start, end = spans[i]
        running = [j for j in running if spans[j][1] > start]
        for j in running:
            if 2 * (min(end, spans[j][1]) - start) >= min(end - start, spans[j][1] - spans[j][0]):
                labels[i].update(clips[j].labels)
                labels[j].update(clips[i].labels)
        running.append(i)
    return [dataclasses.replace(c, labels=tuple(natural(each))) for c, each in zip(clips, labels)]


def _gaps(
    spans: Sequence[tuple[float, float]], seconds: float, piece: float
) -> Iterator[tuple[float, float]]:
    """Pieces of what the sorted `spans` leave free. A rest under half a piece is dropped."""
    at = 0.0
    for start, end in [*spans, (seconds, seconds)]:
        for i in range(int((start - at) / piece + 0.5)):
            yield at + i * piece, min(at + (i + 1) * piece, start)
        at = max(at, end)
