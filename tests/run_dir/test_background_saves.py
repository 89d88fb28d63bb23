"""Saves are written behind the steps, and still keep the promises of docs/runs.md."""

import errno
import os
import shutil
import threading
import time

import keras
import numpy as np
import pytest
import support
from support import assert_same_weights, dense, rows_of, tagged

import tfloop
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import stored_files

DATA = tagged(12)


def make_trainer(folder, *callbacks, replicas=1, **options):
    return support.trainer(
        lambda: dense(3, keras.layers.BatchNormalization()),
        tfloop.MultiLabel(3),
        replicas,
        lambda: keras.optimizers.Adam(0.01),
        model_dir=folder,
        callbacks=callbacks,
        **{"monitor": "val_loss", "keep_checkpoints": 9, "seed": 0, **options},
    )


def fit(trainer, epochs=3):
    """Trains for epochs of three steps."""
    return trainer.fit(DATA, DATA, epochs=epochs, batch_size=4)


def saved_steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.npz"))


@pytest.fixture
def before_flush(monkeypatch):
    """Takes a function to run whenever a background write is about to be flushed to the disk."""

    def install(action):
        real_fsync = os.fsync

        def fsync(file):
            if threading.current_thread() is not threading.main_thread():
                action()
            real_fsync(file)

        monkeypatch.setattr(os, "fsync", fsync)

    return install


@pytest.fixture
def slow_disk(before_flush):
    before_flush(lambda: time.sleep(0.1))


@pytest.mark.parametrize("replicas", [1, 2])
def test_steps_go_on_during_a_save_and_do_not_change_it(replicas, before_flush, tmp_path):
    whole = make_trainer(tmp_path / "one_epoch", replicas=replicas, ema_decay=0.5)
    fit(whole, epochs=1)
    trainer = make_trainer(tmp_path / "run", replicas=replicas, ema_decay=0.5)
    steps_at_flush = []

    def hold_until_the_next_epoch_is_trained():
        support.wait_for(lambda: trainer.step >= 6, seconds=60)
        time.sleep(0.2)
        steps_at_flush.append(trainer.step)

    before_flush(hold_until_the_next_epoch_is_trained)
    fit(trainer)
    # The second save waited for the first, so that only one copy of the state was pending.
    assert steps_at_flush[:2] == [6, 6]
    stored = stored_files.read_archive(tmp_path / "run" / "checkpoints" / "step-000000003.npz")[1]
    expected = support.last_arrays(tmp_path / "one_epoch")
    assert stored.keys() == expected.keys()
    assert_same_weights(stored.values(), expected.values())


def test_the_folder_as_a_kill_would_leave_it_at_any_write_resumes_exactly(before_flush, tmp_path):
    run = tmp_path / "run"
    moments = []

    def copy_the_folder():
        if len(moments) < 6:
            moments.append(shutil.copytree(run, tmp_path / f"moment{len(moments)}"))

    before_flush(copy_the_folder)
    fit(make_trainer(run, log_interval=2))
    assert len(moments) == 6
    for moment in moments:
        fit(make_trainer(moment, log_interval=2))
        support.assert_same_run(moment, run)
        best = [RunFolder(folder).weights("best") for folder in (moment, run)]
        assert best[0].header == best[1].header
        assert_same_weights(best[0].values, best[1].values)


def test_fit_returns_only_once_all_is_on_the_disk(slow_disk, tmp_path):
    trainer = make_trainer(tmp_path)
    fit(trainer)
    assert saved_steps(tmp_path) == [3, 6, 9]
    assert not list(tmp_path.rglob("*.partial"))
    assert (
        stored_files.read_archive(tmp_path / "best" / "weights.npz")[0]["step"]
        == trainer.best["step"]
    )


def test_a_stop_signal_waits_for_the_disk(slow_disk, tmp_path):
    class SignalInSecondEpoch(tfloop.Callback):
        def before_steps(self, trainer):
            if trainer.step == 3:
                support.signal_now()
            return 1

    with pytest.raises(tfloop.Interrupted, match="at step 4"):
        fit(make_trainer(tmp_path, SignalInSecondEpoch()))
    assert saved_steps(tmp_path) == [3, 4]


@pytest.mark.parametrize("epochs", [1, 1000])
def test_a_failed_write_ends_the_run_and_nothing_is_written_behind_it(
    epochs, before_flush, tmp_path
):
    def full_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    before_flush(full_disk)
    trainer = make_trainer(tmp_path)
    with pytest.raises(tfloop.RunError, match=r"Cannot write .*weights\.npz: No space left"):
        fit(trainer, epochs)
    assert trainer.status == "failed"
    assert trainer.step <= 6
    assert saved_steps(tmp_path) == []
    assert rows_of(tmp_path) == []


def test_the_same_trainer_makes_up_for_failed_writes(before_flush, tmp_path):
    disk_is_full = True

    def flush():
        if disk_is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    before_flush(flush)
    trainer = make_trainer(tmp_path, log_interval=1)
    with pytest.raises(tfloop.RunError, match="No space left"):
        fit(trainer, epochs=1)
    disk_is_full = False
    fit(trainer, epochs=1)
    assert RunFolder(tmp_path).weights("best").header["step"] == 3
    fit(trainer, epochs=2)
    assert [row["step"] for row in rows_of(tmp_path)] == [1, 2, 3, 3, 4, 5, 6, 6]


class ReadsFiles(tfloop.Callback):
    def __init__(self, folder):
        self.folder = folder
        self.seen = []

    def on_record(self, trainer, record):
        self.look()

    def look(self):
        best = stored_files.read_archive(self.folder / "best" / "weights.npz")[0]
        self.seen.append((rows_of(self.folder)[-1]["step"], best["step"], saved_steps(self.folder)))


class KerasReadsFiles(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.reader = ReadsFiles(folder)
        self.seen = self.reader.seen

    def on_epoch_end(self, epoch, logs=None):
        self.reader.look()


@pytest.mark.parametrize("kind", [ReadsFiles, KerasReadsFiles])
def test_callbacks_find_the_files_as_if_they_had_been_written_at_once(kind, slow_disk, tmp_path):
    callback = kind(tmp_path)
    fit(make_trainer(tmp_path, callback))
    assert callback.seen == [(3, 3, []), (6, 6, [3]), (9, 9, [3, 6])]


def test_a_keras_callback_finds_the_last_checkpoint_when_an_epoch_begins(slow_disk, tmp_path):
    seen = []
    looks = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: seen.append(saved_steps(tmp_path))
    )
    fit(make_trainer(tmp_path, looks))
    assert seen == [[], [3], [3, 6]]


def test_asking_for_the_folder_or_loading_from_it_waits_for_the_disk(slow_disk, tmp_path):
    seen = []

    class Looks(tfloop.Callback):
        def before_epoch(self, trainer):
            if trainer.epoch == 2:
                seen.append(saved_steps(trainer.model_dir))
            if trainer.epoch == 3:
                stored = tfloop.load_model(tmp_path)
                assert_same_weights(stored.get_weights(), trainer.model.get_weights())
                seen.append(saved_steps(tmp_path))

    fit(make_trainer(tmp_path, Looks()))
    assert seen == [[3], [3, 6]]


def test_a_callback_that_only_logs_need_not_wait(before_flush, tmp_path):
    records = support.Records()
    records.reads_files = False
    before_flush(lambda: support.wait_for(lambda: len(records.rows) >= 6, seconds=60))
    fit(make_trainer(tmp_path, records, log_interval=1), epochs=2)
    assert len(rows_of(tmp_path)) == len(records.rows) == 8


def test_weights_that_a_callback_changes_after_a_validation_are_in_the_checkpoint(tmp_path):
    def clear_bias(trainer, record):
        trainer.model.weights[-1].assign(np.zeros(3))

    fit(make_trainer(tmp_path, support.Records(clear_bias)), epochs=1)
    folder = RunFolder(tmp_path)
    assert folder.weights("best").values[-1].all()
    assert not folder.weights("last").values[-1].any()


def test_the_best_weights_and_the_checkpoint_share_one_copy(monkeypatch, tmp_path):
    written = []
    write_archive = stored_files.write_archive

    def spy(path, header, arrays):
        written.append(arrays)
        write_archive(path, header, arrays)

    monkeypatch.setattr(stored_files, "write_archive", spy)
    fit(make_trainer(tmp_path), epochs=1)
    best, checkpoint = written
    kernel = next(iter(best))
    assert best[kernel] is checkpoint[kernel]
