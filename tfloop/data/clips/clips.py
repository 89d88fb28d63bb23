"""Sets of clips: TFRecords, or audio files."""

import abc
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfloop import storage
from tfloop.data.clips import record_cutters
from tfloop.data.clips.cutter import WindowReader
from tfloop.data.index import record_columns
from tfloop.data.index.index import Index
from tfloop.data.labels.labels import Labels
from tfloop.data.readers.bucket import AccessPlan
from tfloop.data.spec import DataSpec
from tfloop.decoding import sound
from tfloop.errors import InputError, listing, log
from tfloop.util.content_hashes import content_hash

_LONGEST_WHOLE = 1 << 21  # In samples.


class Clips(abc.ABC):
    spec: DataSpec
    lengths: np.ndarray  # In samples or frames.
    checksums = np.zeros(0)  # Of each clip's audio and id, if they are known.
    labels: Labels | None = None

    def __len__(self) -> int:
        return len(self.lengths)

    def fingerprint(self) -> str:
        """Tells other data from this, wherever its files have moved."""
        labels = (self.labels.rows, self.labels.columns) if self.labels else ()
        outline = content_hash([np.concatenate([self.lengths, *labels]).astype("<i8")])
        values = [self.labels.values] if self.labels else []
        if unknown := self.labels and self.labels.unknown:
            values += [unknown.rows, unknown.columns]
        content = content_hash([self.checksums, *values])
        return f"{len(self)} clips, checksum {outline}-{content}"

    @abc.abstractmethod
    def window_reader(self, visits: AccessPlan) -> WindowReader: ...

    @abc.abstractmethod
    def ids(self) -> list[str]: ...


class RecordClips(Clips):
    """Some of the records of an index."""

    def __init__(
        self, index: Index, spec: DataSpec, records: np.ndarray, labels: Labels | None
    ) -> None:
        self.index, self.spec, self.records = index, spec, records
        self.lengths, self.checksums = (
            index.columns[key][records] for key in ("length", "content")
        )
        self.labels = labels and labels.of_clips(records)

    def window_reader(self, visits: AccessPlan) -> WindowReader:
        return record_cutters.window_reader(self.index, self.records, self.spec, visits)

    def subset(self, places: np.ndarray) -> "RecordClips":
        """The clips at these places, which rise."""
        part = RecordClips(self.index, self.spec, self.records[places], None)
        part.labels = self.labels and self.labels.of_clips(places)
        return part

    def not_finite(self) -> list[str]:
        """Where the clips are that hold NaN or infinity."""
        broken = self.records[~np.isfinite(self.index.columns["peak"][self.records])]
        return [self.index.where(record) for record in broken]

    def ids(self) -> list[str]:
        ids = record_columns.ids_in(self.index.columns)
        return [ids[record] or self._by_place(record) for record in self.records]

    def _by_place(self, record: int) -> str:
        path, number = self.index.place(record)
        return f"{os.path.basename(path)}:{number}"


class FileClips(Clips):
    """Audio files, resampled to a run's rate."""

    def __init__(self, paths: Sequence[str], spec: DataSpec, *, skip: bool) -> None:
        self._paths: list[str] = []
        self.spec, rate = spec, spec.schema.sample_rate
        if not rate:
            raise InputError(
                f"This model was trained on stored features ({spec.schema.audio_key!r}), not on "
                "audio, so it cannot score audio files. Give it TFRecords like its training data."
            )
        lengths, problems, found = [], [], {}
        for path in paths:
            try:
                found[path] = sound.examine(_source(path))
                frames, own_rate = found[path][:2]
                if not frames:
                    raise InputError("it holds no samples")
                lengths.append(max(1, round(frames * rate / own_rate)))
                self._paths.append(path)
            except InputError as error:
                problems.append(str(error) if path in str(error) else f"{path}: {error}")
        if problems:
            lines = listing(problems, 10, "\n  ")
            message = f"Cannot read {len(problems)} audio file(s):\n  {lines}"
            if not skip or not lengths:
                raise InputError(f"{message}\n--skip_damaged scores the others.")
            log.warning(message)
        sound.warn_of_flaws(found)
        self.lengths, self._facts = np.array(lengths), found

    def window_reader(self, visits: AccessPlan) -> WindowReader:
        # A stream is read in order, so by one thread.
        return WindowReader(self.spec, self._read, None, self.lengths.max() <= _LONGEST_WHOLE)

    def _read(self, number: int) -> Any:
        path, rate = self._paths[number], self.spec.schema.sample_rate
        if self.lengths[number] > _LONGEST_WHOLE:
            return sound.Stream(_source(path), rate, self._facts[path])
        return sound.decode(_source(path), rate, facts=self._facts[path])[0]

    def ids(self) -> list[str]:
        return self._paths


def _source(path: str) -> str | bytes:
    return storage.read(path) if storage.is_url(path) else path
