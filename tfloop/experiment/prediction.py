"""The predict command."""

import contextlib
import csv
import io
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfloop.data import paths, reading, sound, windows
from tfloop.data.clips import Clips, FileClips
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, log
from tfloop.experiment import scoring
from tfloop.experiment.flags import PredictSettings
from tfloop.run import files
from tfloop.run.folder import RunFolder
from tfloop.text import csv_text


def run(settings: PredictSettings) -> None:
    folder = RunFolder(settings.model_dir)
    folder.require_run("--model_dir")
    sources = paths.expand(settings.files, "--files", _inputs_among)
    spec = scoring.spec_of(folder)
    if settings.output and os.path.abspath(settings.output) in map(os.path.abspath, sources):
        raise InputError(f"--output={settings.output} is one of the input files.")
    groups = [
        _open(list(group), audio, spec, settings)
        for audio, group in itertools.groupby(sources, _is_audio)
    ]
    count = unscored = 0
    with _output(settings.output) as file, contextlib.redirect_stdout(sys.stderr):
        model = scoring.Trained(folder, settings.weights, settings.cpu_replicas)
        names = [csv_text(name) for name in model.classes]
        writer = csv.writer(file, lineterminator="\n")
        times = ["start", "end"] if spec.schema.rate else ["start_frame", "end_frame"]
        columns = ["rank", "label", "probability"] if settings.top_k else names
        writer.writerow(["id", *(times if settings.per_window else ()), *columns])
        for clips in groups:
            parts = scoring.probabilities(
                model.evaluator, clips, settings.batch_size, not settings.per_window
            )
            for row, key in zip(
                itertools.chain.from_iterable(parts), _keys(clips, settings.per_window)
            ):
                count, unscored = count + 1, unscored + bool(np.isnan(row).any())
                # Python writes a float with just the digits that tell it from every other.
                if settings.top_k:
                    top = np.argsort(-row, kind="stable")[: settings.top_k]
                    writer.writerows(
                        [*key, rank, names[c], float(row[c])] for rank, c in enumerate(top, 1)
                    )
                else:
                    writer.writerow([*key, *row.tolist()])
    if unscored:
        log.warning(f"{unscored:,} row(s) hold NaN.")
    if settings.output not in (None, "-"):
        print(
            f"Scored {count:,} {'windows' if settings.per_window else 'clips'}: {settings.output}"
        )


def _is_audio(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in sound.AUDIO_SUFFIXES


def _inputs_among(names: Sequence[str]) -> list[str]:
    return [name for name in names if _is_audio(name)] or paths.records_among(names)


def _open(sources: list[str], audio: bool, spec: DataSpec, settings: PredictSettings) -> Clips:
    if audio:
        return FileClips(sources, spec, skip=settings.skip_damaged)
    return reading.follow(sources, settings, spec, reading.Part(), False)


def _keys(clips: Clips, per_window: bool) -> Iterator[list[Any]]:
    """The first columns of each row."""
    ids, spec = [csv_text(name) for name in clips.ids()], clips.spec
    if not per_window:
        yield from ([name] for name in ids)
        return
    for clip, start in zip(*windows.cover(clips.lengths, spec, every=True)):
        span = max(int(start), 0), int(min(start + spec.window, clips.lengths[clip]))
        yield [
            ids[clip],
            *(round(edge / rate, 6) if (rate := spec.schema.rate) else edge for edge in span),
        ]


@contextlib.contextmanager
def _output(path: str | None) -> Iterator[IO[str]]:
    if path in (None, "-"):
        yield sys.stdout
        return
    target = Path(path or "")
    if target.is_dir():
        raise InputError(f"--output={path} is a folder. Name a file.")
    # A pipe or a device is written to as it is; a file appears only when it is whole.
    with (
        open(target, "wb")
        if target.exists() and not target.is_file()
        else files.replacing(target.resolve()) as raw
    ):
        text = io.TextIOWrapper(raw, encoding="utf-8", errors="surrogateescape", newline="")
        yield text
        text.detach()
