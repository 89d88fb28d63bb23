"""Windows that pass their thresholds, as events in the formats of Raven and Audacity."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.storage.text import csv_text

_SUFFIXES = {"raven": ".Table.1.selections.txt", "audacity": ".txt"}
_RAVEN_HEADER = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)"),
    *("High Freq (Hz)", "Begin File", "Begin Path", "File Offset (s)", "Score", "Annotation"),
)


class Event(NamedTuple):
    start: float
    end: float
    label: int
    score: float  # Of its best window.


def find(windows: Iterable[tuple[np.ndarray, np.ndarray]], thresholds: np.ndarray) -> list[Event]:
    """`windows` are one recording's spans and scores, in order. Those that touch are joined."""
    ended, last = [], dict[int, Event]()
    for (start, end), scores in windows:
        for label in np.flatnonzero(scores >= thresholds).tolist():
            event = Event(float(start), float(end), label, float(scores[label]))
            if (before := last.get(label)) and before.end >= start:
                event = event._replace(start=before.start, score=max(before.score, event.score))
            elif before:
                ended.append(before)
            last[label] = event
    return sorted([*ended, *last.values()])


def file_names(recordings: Sequence[str], kind: str) -> list[str]:
    """Names by which `prepare` finds each table's recording, in folders like theirs."""
    whole = [os.path.abspath("/" * storage.is_url(path) + path) for path in recordings]
    top = os.path.commonpath([os.path.dirname(path) for path in whole])
    names = [os.path.relpath(path, top) for path in whole]
    stems = [os.path.splitext(name)[0] for name in names]
    counts = Counter(stem.casefold() for stem in stems)
    return [
        (name if counts[stem.casefold()] > 1 else stem) + _SUFFIXES[kind]
        for name, stem in zip(names, stems)
    ]


def render(
    events: Sequence[Event], kind: str, recording: str, classes: Sequence[str], rate: int
) -> str:
    rows: list[Sequence[object]] = [_RAVEN_HEADER] if kind == "raven" else []
    files = _cell(os.path.basename(recording)), _cell(storage.absolute(recording))
    for number, event in enumerate(events, 1):
        start, end, label = f"{event.start:.6f}", f"{event.end:.6f}", _cell(classes[event.label])
        box = number, "Spectrogram 1", 1, start, end, 0, rate // 2
        raven = (*box, *files, start, f"{event.score:.4f}", label)
        rows.append(raven if kind == "raven" else (start, end, label))
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def _cell(text: str) -> str:
    """Neither program knows quotes, so a cell can hold no tab or line break."""
    return csv_text(text.translate(dict.fromkeys(map(ord, "\t\r\n"), " ")))
