"""Event files for TensorBoard."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfloop import storage
from tfloop.errors import InputError
from tfloop.tracking.callback import Callback, TrainerView
from tfloop.tracking.delivery import Delivery, scalars


class TensorBoard(Callback):
    """Writes each record's figures as scalars, to `log_dir` or else to `model_dir/tensorboard`."""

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
        self._first_step = trainer.progress.step + 1
        self._delivery = Delivery("TensorBoard", trainer, self._connect, self._send, self._close)

    def on_record(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        self._delivery.add(record)

    def on_end(self, trainer: TrainerView) -> None:
        self._delivery.finish()

    def _connect(self, trainer: TrainerView, earlier: int) -> int:
        folder = Path(self._log_dir or f"{trainer.model_dir}/tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        written = any(folder.glob("events.out.tfevents.*"))
        # Plain records: no TensorFlow op runs in this thread, and writing needs no extra.
        self._file = tf.io.TFRecordWriter(
            str(folder / f"events.out.tfevents.{time.time():.6f}.tfloop")
        )
        self._write(file_version="brain.Event:2")
        # TensorBoard then drops what a killed run logged after its last checkpoint.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._write(step=self._first_step, session_log=start)
        return earlier if written else 0

    def _send(self, records: list[Mapping[str, Any]], total: int) -> None:
        summary = tf.compat.v1.Summary
        for record in records:
            values = [summary.Value(tag=k, simple_value=v) for k, v in scalars(record).items()]
            self._write(step=record["step"], summary=summary(value=values))
        self._file.flush()

    def _close(self, trainer: TrainerView) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        self._file.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
