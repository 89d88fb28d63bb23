"""Sets of clips: TFRecords, or audio files."""

import abc
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfloop.data import sound
from tfloop.data.labels import Labels
from tfloop.data.records import catalog, schema
from tfloop.data.records.index import Index
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, listing, log
from tfloop.fingerprints import checksum

# In bytes: the most that a set may hold decoded, and what an array costs beyond its values.
_MOST_KEPT, _OVERHEAD = 256 << 20, 400
_LONGEST_WHOLE = 1 << 21  # In samples.


class Clips(abc.ABC):
    spec: DataSpec
    lengths: np.ndarray  # In samples or frames.
    checksums = np.zeros(0)  # Of each clip's audio and id, if they are known.
    labels: Labels | None = None
    slow = False  # Whether decoding is worth several threads.

    def __len__(self) -> int:
        return len(self.lengths)

    def fingerprint(self) -> str:
        """Tells other data from this, wherever its files have moved."""
        labels = (self.labels.rows, self.labels.columns) if self.labels else ()
        outline = checksum([np.concatenate([self.lengths, *labels]).astype("<i8")])
        content = checksum([self.checksums, *([self.labels.values] if self.labels else [])])
        return f"{len(self)} clips, checksum {outline}-{content}"

    @abc.abstractmethod
    def read(self, number: int) -> np.ndarray: ...

    @abc.abstractmethod
    def ids(self) -> list[str]: ...


class RecordClips(Clips):
    """Some of the records of an index. A small set is decoded once, and kept in memory."""

    def __init__(
        self, index: Index, spec: DataSpec, records: np.ndarray, labels: Labels | None
    ) -> None:
        self.index, self.spec, self._records = index, spec, records
        self.lengths, self.checksums = (index.notes[key][records] for key in ("length", "content"))
        self.labels = labels and labels.of_clips(records)
        # Reading and converting large records releases the interpreter's lock.
        self.slow = float(index.sizes.mean()) > 1 << 16
        size = 4 * int(self.lengths.sum()) * (spec.schema.bins or 1) + _OVERHEAD * len(records)
        self._kept: dict[int, np.ndarray] | None = {} if size <= _MOST_KEPT else None

    def read(self, number: int) -> np.ndarray:
        if self._kept is None:
            return self._decoded(number)
        if number not in self._kept:
            self._kept[number] = self._decoded(number)
        return self._kept[number]

    def not_finite(self) -> list[str]:
        """Where the clips are that hold NaN or infinity."""
        broken = self._records[~np.isfinite(self.index.notes["peak"][self._records])]
        return [self.index.where(record) for record in broken]

    def _decoded(self, number: int) -> np.ndarray:
        record = self._records[number]
        try:
            return self.spec.schema.clip(schema.parse(self.index.read(record)))
        except InputError as error:
            raise InputError(f"{self.index.where(record)}: {error}") from error

    def ids(self) -> list[str]:
        ids = catalog.ids_in(self.index.notes)
        return [ids[record] or self._by_place(record) for record in self._records]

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
        lengths, problems = [], []
        for path in paths:
            try:
                frames, own_rate = sound.probe(path)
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
        self.lengths = np.array(lengths)
        # A stream is read in order, so by one thread.
        self.slow = self.lengths.max() <= _LONGEST_WHOLE

    def read(self, number: int) -> Any:
        path, rate = self._paths[number], self.spec.schema.sample_rate
        long = self.lengths[number] > _LONGEST_WHOLE
        return sound.Stream(path, rate) if long else sound.decode(path, rate)[0]

    def ids(self) -> list[str]:
        return self._paths
