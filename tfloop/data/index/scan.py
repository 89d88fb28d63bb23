"""One pass over some files: where each record is, and what it holds."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data.index import columns, record_columns
from tfloop.data.index.columns import Columns
from tfloop.data.records.container import CHUNK, HEADER, IS_AUDIO, Chunk, Damage, RecordFile
from tfloop.data.records.schema import Schema
from tfloop.data.settings import ReadSettings
from tfloop.errors import InputError, listing

_SAMPLED_FILES, _SAMPLED_RECORDS, _SAMPLED_BYTES, _SAMPLED_CHUNK = 8, 16, 4 << 20, 1 << 18
_PREPARE = "python -m tfloop.prepare turns labelled recordings into records."


class Scanned(NamedTuple):
    """Files are numbered from 0, as they were given."""

    columns: Columns
    damage: list[tuple[int, int, str]]  # File, offset and problem.
    compressed: list[int]  # The files that are compressed.


def scan(
    paths: Sequence[str],
    stamps: Sequence[tuple],
    settings: ReadSettings,
    schema: Schema | None,
    tell: Callable[[int], None] = lambda size: None,
) -> Scanned:
    """Without a schema only the records' places are noted. `tell` gets the bytes that are done."""
    found, parts = Scanned({}, [], []), []
    waiting: list[tuple[int, int, Chunk]] = []  # Small files are noted together.

    def flush() -> None:
        if waiting:
            part, faults = _noted(waiting, schema)
            for file, number, offset, fault in faults:
                if not settings.skip_damaged:
                    raise InputError(f"{where(paths[file], number, offset)}: {fault}")
                found.damage.append((file, offset, fault))
            parts.append(part)
            waiting.clear()

    held = untold = 0

    def advance(size: int) -> None:
        nonlocal untold
        tell(size := min(size, untold))
        untold -= size

    for i, (path, stamp) in enumerate(zip(paths, stamps)):
        number, untold = 0, stamp[1]
        file = RecordFile(path, stamp, settings.max_record_mb << 20, tell=advance)
        if file.compression:
            found.compressed.append(i)
        for item in file:
            if isinstance(item, Chunk):
                waiting.append((i, number, item))
                number, held = number + len(item.starts), held + len(item.data)
                advance(int(item.sizes.sum()))
            if isinstance(item, Damage) or held >= CHUNK // 2:
                flush()
                held = 0
            if isinstance(item, Damage):
                if not settings.skip_damaged:
                    raise refusal(item)
                found.damage.append((i, item.offset, item.problem))
        advance(untold)
    flush()
    return found._replace(columns=columns.joined(parts))


def _noted(
    chunks: Sequence[tuple[int, int, Chunk]], schema: Schema | None
) -> tuple[Columns, list[tuple[int, int, int, str]]]:
    """Chunks come with their file and their first record's number; faults also with an offset."""
    files, firsts, pieces = zip(*chunks)
    counts, lengths = np.array([(len(piece.starts), len(piece.data)) for piece in pieces]).T
    data = b"".join(piece.data for piece in pieces)
    starts = np.concatenate([piece.starts for piece in pieces])
    sizes = np.concatenate([piece.sizes for piece in pieces])
    offsets = starts - HEADER + np.repeat([piece.offset for piece in pieces], counts)
    starts += np.repeat(lengths.cumsum() - lengths, counts)
    footers: np.ndarray = np.ndarray(len(data) - 3, "<u4", data, 0, 1)[starts + sizes]
    owners, numbers = np.repeat(np.int32(files), counts), columns.ranges(np.array(firsts), counts)
    places = {"file": owners, "offset": offsets, "size": sizes, "checksum": footers}
    noted, faults = record_columns.note(schema, data, starts, sizes) if schema else ({}, {})
    part = {name: np.delete(column, list(faults)) for name, column in places.items()} | noted
    named = [(int(owners[r]), int(numbers[r]), int(offsets[r]), text) for r, text in faults.items()]
    return part if len(faults) < len(starts) else {}, named


def sample(paths: Sequence[str], settings: ReadSettings) -> Iterator[tuple[str, bytes]]:
    """The first records of a few files, each with where it is."""
    damage, found = [], False
    spread = list(paths[:: -(-len(paths) // _SAMPLED_FILES)])
    for attempt, path in enumerate([*spread, *paths]):
        if attempt >= len(spread) and (found or not settings.skip_damaged):
            break
        room = _SAMPLED_BYTES
        for number, item in zip(range(_SAMPLED_RECORDS), _records(path, settings)):
            if isinstance(item, Damage):
                damage.append(item)
                continue
            found, room = True, room - len(item[1])
            yield where(path, number, item[0]), item[1]
            if room <= 0:
                break
    if not found and damage and damage[0].problem == IS_AUDIO:
        raise refusal(damage[0])
    if not found:
        raise InputError(f"Found no record to read:{lines(list(dict.fromkeys(damage)))}")


def _records(path: str, settings: ReadSettings) -> Iterator[tuple[int, bytes] | Damage]:
    (stamp,) = storage.file_versions([path])
    for item in RecordFile(path, stamp, settings.max_record_mb << 20, _SAMPLED_CHUNK):
        if isinstance(item, Damage):
            yield item
        else:
            for start, size in zip(item.starts.tolist(), item.sizes.tolist()):
                yield item.offset + start - HEADER, item.data[start : start + size]


def refusal(damage: Damage) -> InputError:
    mend = "Replace the file, or pass --skip_damaged to go on without."
    return InputError(f"{damage}. {_PREPARE if damage.problem == IS_AUDIO else mend}")


def where(path: str, number: int, offset: int) -> str:
    return f"{path}, record {number} (offset {offset})"


def lines(damage: Sequence[Damage]) -> str:
    return "\n  " + listing(damage, 10, "\n  ") if damage else ""
