"""Fits annotated segments to their recordings, and cuts negatives from between them."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tfloop.corpus.clip import Clip, Span
from tfloop.corpus.inspection import Recording
from tfloop.corpus.names import sorted_names, tidy
from tfloop.corpus.settings import NegativeSettings
from tfloop.errors import InputError, listing, log

_ROUNDING_SECONDS = 0.1  # An end this far past the recording's is not worth a warning.
_SHORTEST_NEGATIVE_SECONDS = 0.01


def cut(
    clips: Sequence[Clip], recordings: Mapping[str, Recording], settings: NegativeSettings
) -> tuple[list[Clip], list[str]]:
    """Returns the clips with their final spans and labels, and notes on what was done."""
    result = [_resolve_span(clip, recordings[clip.path].facts.seconds) for clip in clips]
    notes: list[str] = []
    if any(clip.span for clip in result):
        result, notes = _cut_segments(result, recordings, settings)
    elif settings.negatives:
        raise InputError("--negatives needs a manifest with start and end columns.")

    negative_label = tidy(settings.negative_label or "")
    if negative_label:
        result = [
            dataclasses.replace(clip, labels=clip.labels or (negative_label,)) for clip in result
        ]
    return result, notes


def _resolve_span(clip: Clip, recording_seconds: float) -> Clip:
    """Gives a clip the span that its row means, now that the recording's length is known."""
    if not clip.span:
        return clip
    if clip.slack and recording_seconds <= clip.span.seconds + clip.slack:
        return dataclasses.replace(clip, span=None)
    if clip.span.end == math.inf:
        return dataclasses.replace(clip, span=Span(clip.span.start, recording_seconds))
    return clip


def _cut_segments(
    clips: Sequence[Clip], recordings: Mapping[str, Recording], settings: NegativeSettings
) -> tuple[list[Clip], list[str]]:
    """Shares labels between overlapping segments, and adds negatives if they are wanted."""
    negative_seconds = settings.negative_seconds or _median_seconds(clips)
    clips_by_path = defaultdict(list)
    for clip in _fit_to_recordings(clips, recordings):
        clips_by_path[clip.path].append(clip)

    result = []
    num_negatives = 0
    num_relabelled = 0
    for path, segments in clips_by_path.items():
        recording_seconds = recordings[path].facts.seconds
        if settings.negatives:
            template = segments[0]
            # A row with neither times nor label only says that nothing else happens.
            segments = [clip for clip in segments if clip.span or clip.labels]
            covered = sorted(_span_of(clip, recording_seconds) for clip in segments)
            for gap in _pieces_of_gaps(covered, recording_seconds, negative_seconds):
                result.append(dataclasses.replace(template, labels=(), span=gap))
                num_negatives += 1
        relabelled = _share_labels(segments, recording_seconds)
        num_relabelled += sum(new.labels != old.labels for new, old in zip(relabelled, segments))
        result += relabelled

    notes = []
    if num_relabelled:
        notes.append(f"Overlaps: {num_relabelled:,} segments also took the labels of another.")
    if settings.negatives:
        notes.append(
            f"Negatives: {num_negatives:,} clips of up to {negative_seconds:g} s between the "
            "segments."
        )
    return result, notes


def _median_seconds(clips: Sequence[Clip]) -> float:
    """Returns the median length of the segments, in whole hundredths of a second."""
    median = statistics.median(clip.span.seconds for clip in clips if clip.span)
    return max(round(median, 2), _SHORTEST_NEGATIVE_SECONDS)


def _span_of(clip: Clip, recording_seconds: float) -> Span:
    return clip.span or Span(0.0, recording_seconds)


def _fit_to_recordings(clips: Sequence[Clip], recordings: Mapping[str, Recording]) -> list[Clip]:
    """Shortens segments that end after their recording, and refuses those that start after it."""
    fitted = []
    outside = []
    shortened = []
    for clip in clips:
        facts = recordings[clip.path].facts
        span = _span_of(clip, facts.seconds)
        description = clip.with_line(f"{clip.id}, in a recording of {facts.seconds:g} s")
        if round(span.start * facts.rate) >= facts.frames:
            outside.append(description)
        elif span.end > facts.seconds:
            if span.end > facts.seconds + _ROUNDING_SECONDS:
                shortened.append(description)
            clip = dataclasses.replace(clip, span=Span(span.start, facts.seconds))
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


def _share_labels(clips: Sequence[Clip], recording_seconds: float) -> list[Clip]:
    """Gives each segment of a recording the labels of those that it overlaps well with."""
    spans = [_span_of(clip, recording_seconds) for clip in clips]
    labels = [set(clip.labels) for clip in clips]
    still_open: list[int] = []  # The earlier segments that reach into the current one.
    for current in sorted(range(len(clips)), key=lambda index: spans[index]):
        still_open = [index for index in still_open if spans[index].end > spans[current].start]
        for earlier in still_open:
            if _overlap_well(spans[earlier], spans[current]):
                labels[current].update(clips[earlier].labels)
                labels[earlier].update(clips[current].labels)
        still_open.append(current)
    return [
        dataclasses.replace(clip, labels=tuple(sorted_names(clip_labels)))
        for clip, clip_labels in zip(clips, labels)
    ]


def _overlap_well(earlier: Span, later: Span) -> bool:
    """Tells whether two spans overlap for at least half of the shorter one."""
    overlap = min(earlier.end, later.end) - later.start
    return 2 * overlap >= min(earlier.seconds, later.seconds)


def _pieces_of_gaps(
    covered: Sequence[Span], recording_seconds: float, piece_seconds: float
) -> Iterator[Span]:
    """Cuts what the sorted spans leave free into pieces. A rest under half a piece is dropped."""
    end_of_recording = Span(recording_seconds, recording_seconds)
    gap_start = 0.0
    for span in [*covered, end_of_recording]:
        gap_end = span.start
        num_pieces = int((gap_end - gap_start) / piece_seconds + 0.5)
        for piece in range(num_pieces):
            start = gap_start + piece * piece_seconds
            end = gap_start + (piece + 1) * piece_seconds
            yield Span(start, min(end, gap_end))
        gap_start = max(gap_start, span.end)
