"""Writes a run's metrics to event files for TensorBoard."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfloop import storage
from tfloop.errors import InputError
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.delivery import Delivery, Record, scalars

_FILE_PREFIX = "events.out.tfevents."


class TensorBoard(Callback):
    """A callback that writes the metrics of each record as scalars for TensorBoard.

    Args:
        log_dir: A local folder for the event files. By default they go to `tensorboard` in the
            Trainer's `model_dir`.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        if log_dir and storage.is_url(storage.checked(log_dir)):
            raise InputError(
                f"TensorBoard's log_dir must be a local folder, not {log_dir}. Without it the "
                "events go to model_dir, which may be a URL."
            )
        self._log_dir = log_dir

    def on_start(self, trainer: TrainerView) -> None:
        if not self._log_dir and not trainer.model_dir:
            raise InputError("TensorBoard needs a log_dir, or a Trainer with a model_dir.")
        folder = Path(self._log_dir or f"{trainer.model_dir}/tensorboard")
        event_file = _EventFile(folder, first_step=trainer.progress.step + 1)
        self._delivery = Delivery("TensorBoard", trainer, event_file)

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        self._delivery.add(record)

    def on_end(self, trainer: TrainerView) -> None:
        self._delivery.finish()


class _EventFile:
    """The event file of one `fit`, as a `delivery.Tracker`.

    It is written with a plain TFRecord writer, so that no TensorFlow op runs on the background
    thread, and the `tensorboard` package is not needed.

    Args:
        folder: Where the file is made.
        first_step: The first step that this `fit` takes.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._folder = folder
        self._first_step = first_step

    def connect(self, earlier_records: int) -> int:
        """Starts a new event file, and returns how many records TensorBoard already has.

        That is taken to be `earlier_records` if the folder has an older event file, and else 0.
        """
        self._folder.mkdir(parents=True, exist_ok=True)
        has_older_files = any(self._folder.glob(f"{_FILE_PREFIX}*"))
        path = self._folder / f"{_FILE_PREFIX}{time.time():.6f}.tfloop"
        self._writer = tf.io.TFRecordWriter(str(path))
        self._write_event(file_version="brain.Event:2")
        # TensorBoard then drops what a killed run logged after its last checkpoint.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._write_event(step=self._first_step, session_log=start)
        return earlier_records if has_older_files else 0

    def send(self, records: list[Record], total: int) -> None:
        """Writes one event with the scalars of each record."""
        for record in records:
            summary = tf.compat.v1.Summary()
            for name, value in scalars(record).items():
                summary.value.add(tag=name, simple_value=value)
            self._write_event(step=record["step"], summary=summary)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        event = tf.compat.v1.Event(wall_time=time.time(), **fields)
        self._writer.write(event.SerializeToString())
