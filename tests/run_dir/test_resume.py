"""Resuming from Python, and what guards a run's folder."""

import ctypes
import gc
import os
import resource
import shutil
import signal
import sys
import time
import zipfile

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from support import Records, dense, tagged

import tfloop
from tfloop.storage import stored_files

X, Y = tagged(22)


def model():
    return dense(3, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3))


def adam():
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 20))


class Counter(tfloop.Callback):
    count = 0

    def on_validation(self, trainer):
        self.count += 1
        return {"count": self.count}

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


def signal_at(step):
    def action(trainer, record):
        if record["step"] == step and record["event"] == "train":
            os.kill(os.getpid(), signal.SIGTERM)

    return Records(action)


def shuffled(seed=1):
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(22, seed=seed).batch(4)


SOURCES = {
    "arrays": (lambda: (X, Y), {"batch_size": 4}),
    "pipeline": (lambda: shuffled().filter(lambda *_: True), {}),
    "endless": (lambda: shuffled().repeat(), {"steps_per_epoch": 4}),
    "per epoch": (lambda: shuffled, {}),
}


@pytest.mark.parametrize(
    ("source", "replicas", "accum"),
    [("arrays", 2, 1), ("pipeline", 1, 2), ("endless", 1, 1), ("per epoch", 1, 1)],
)
def test_a_resumed_run_is_bit_identical(source, replicas, accum, tmp_path):
    make, keywords = SOURCES[source]

    def fit(folder, *more):
        options = {
            "ema_decay": 0.9,
            "seed": 5,
            "log_interval": 1,
            "valid_interval": 4,
            "accum_steps": accum,
        }
        trainer = support.trainer(
            model,
            tfloop.MultiLabel(3),
            replicas,
            adam,
            model_dir=folder,
            callbacks=[Counter(), *more],
            **options,
        )
        return trainer.fit(make(), support.batched((X, Y), 16), epochs=3, **keywords)

    expected = fit(tmp_path / "whole")
    with pytest.raises(tfloop.Interrupted, match="SIGTERM"):
        fit(tmp_path / "broken", signal_at(7))
    with open(tmp_path / "broken" / "metrics.jsonl", "a") as file:
        file.write('{"event": "train", "step": 99, "epoch": 9}\n{"event": "tra')
    assert fit(tmp_path / "broken") == expected
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_signal_during_validation_saves_and_the_validation_is_done_again(tmp_path):
    def fit(folder, signalled):
        def batches():
            for batch in support.batched((X, Y), 2).as_numpy_iterator():
                if signalled:
                    os.kill(os.getpid(), signal.SIGUSR1)
                yield batch

        valid = tf.data.Dataset.from_generator(batches, output_signature=shuffled().element_spec)
        trainer = support.trainer(
            model, tfloop.MultiLabel(3), model_dir=folder, ema_decay=0.5, seed=0
        )
        previous = signal.signal(signal.SIGUSR1, lambda *_: None)  # The prefetch may outlive fit.
        try:
            return trainer.fit((X, Y), valid, epochs=2, batch_size=4)
        finally:
            time.sleep(0.2)
            signal.signal(signal.SIGUSR1, previous)

    with pytest.raises(tfloop.Interrupted, match="step 6"):
        fit(tmp_path / "broken", True)
    assert fit(tmp_path / "broken", False) == fit(tmp_path / "whole", False)
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def plain(folder, replicas=1, *callbacks, **options):
    return support.trainer(
        lambda: dense(3),
        tfloop.MultiLabel(3),
        replicas,
        adam,
        model_dir=folder,
        callbacks=callbacks,
        log_interval=1,
        **options,
    )


def test_a_run_continues_on_another_number_of_replicas(tmp_path):
    whole = plain(None)
    expected = whole.fit((X, Y), batch_size=4, epochs=2)
    plain(tmp_path, 3, Records(lambda t, r: r["step"] == 8 and t.stop())).fit(
        (X, Y), batch_size=4, epochs=2
    )
    trainer = plain(tmp_path, 2)
    history = trainer.fit((X, Y), batch_size=4, epochs=2)
    assert history == [pytest.approx(row, abs=1e-5) for row in expected]
    support.assert_same_weights(trainer.model.get_weights(), whole.model.get_weights(), 1e-5)


def test_checkpoints_are_pruned_and_a_damaged_one_falls_back(tmp_path, caplog):
    options = {"checkpoint_interval": 4, "keep_checkpoints": 2, "keep_every_epochs": 2}
    expected = plain(tmp_path, **options).fit((X, Y), batch_size=4, epochs=3)
    folder, weights = tmp_path / "checkpoints", tfloop.load_model(tmp_path).get_weights()
    assert sorted(os.listdir(folder)) == [
        "epoch-00002.npz",
        "step-000000016.npz",
        "step-000000018.npz",
    ]
    data = bytearray((folder / "step-000000018.npz").read_bytes())
    data[data.index(weights[0].tobytes()) + 9] ^= 1
    (folder / "step-000000018.npz").write_bytes(data)
    (folder / ".step-000000019.npz.1.partial").write_text("left by a killed job")
    assert plain(tmp_path, **options).fit((X, Y), batch_size=4, epochs=3) == expected
    assert "step-000000018.npz is damaged" in caplog.text and len(os.listdir(folder)) == 3
    support.assert_same_weights(tfloop.load_model(tmp_path).get_weights(), weights)


def test_checkpoints_come_by_the_clock_too(tmp_path):
    plain(tmp_path, checkpoint_minutes=1e-9, keep_checkpoints=9).fit((X, Y), batch_size=4)
    assert {f"step-{n:09}.npz" for n in range(1, 7)} <= set(os.listdir(tmp_path / "checkpoints"))


def test_a_full_disk_ends_the_run_with_earlier_checkpoints_whole(tmp_path):
    trainer = plain(tmp_path)
    trainer.fit((X, Y), batch_size=22)
    weights, limits = trainer.model.get_weights(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(tfloop.RunError, match=r"Cannot write .*step-000000002"):
            trainer.fit((X, Y), batch_size=22, epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000001.npz"]
    support.assert_same_weights(tfloop.load_model(tmp_path).get_weights(), weights)


def test_a_second_job_and_other_settings_are_refused(tmp_path):
    def second_job(trainer, record):
        with pytest.raises(tfloop.InputError, match="Another job is training"):
            plain(tmp_path).fit((X, Y), batch_size=22)

    records = Records(second_job)
    plain(tmp_path, 1, records).fit((X, Y), batch_size=22)
    assert records.rows
    with pytest.raises(tfloop.InputError, match="batch_size was 22 and is now 4"):
        plain(tmp_path).fit((X, Y), batch_size=4)
    with pytest.raises(tfloop.InputError, match=r"model is not the one .*\(8, 3\) is now \(8, 2\)"):
        tfloop.load_model(tmp_path, model=dense(2))


def test_a_run_whose_checkpoints_were_deleted_is_not_overwritten(tmp_path):
    plain(tmp_path).fit((X, Y), (X, Y), batch_size=22, epochs=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(tfloop.InputError, match="would overwrite it"):
        plain(tmp_path).fit((X, Y), batch_size=22)
    assert tfloop.load_model(tmp_path).built and support.rows_of(tmp_path)[-1]["epoch"] == 2


def test_a_pickle_is_never_loaded_and_a_newer_format_is_named(tmp_path):
    path = tmp_path / "a.npz"
    stored_files.write_archive(path, {}, {})
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.array([print], object))
    with pytest.raises(stored_files.Damaged, match="allow_pickle"):
        stored_files.read_archive(path)
    stored_files.write_archive(path, {"format": 99}, {})
    with pytest.raises(tfloop.InputError, match="newer tfloop"):
        stored_files.read_archive(path)


def allocated():
    """Bytes in use. Resident pages come and go with the kernel and with what other tests freed."""

    class Mallinfo(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    libc.mallinfo2.restype = Mallinfo
    gc.collect()
    counts = libc.mallinfo2().counts
    # Mapped, on the heap, and at most 512 bytes for each of Python's small objects.
    return np.array([counts[4] + counts[7], 512 * sys.getallocatedblocks()])


@pytest.mark.slow
def test_memory_and_traces_are_flat_over_200_epochs(tmp_path):
    trainer = support.trainer(model, tfloop.MultiLabel(3), 2, model_dir=tmp_path, ema_decay=0.9)
    train, valid = (X, Y), shuffled()
    trainer.fit(train, valid, batch_size=8, epochs=20)
    before, evaluator = allocated(), trainer._evaluator
    trainer.fit(train, valid, batch_size=8, epochs=220)
    assert np.maximum(allocated() - before, 0).sum() < 15 << 20
    functions = [block.run for block in trainer._blocks.values()]
    functions += [block.validate for block in evaluator.blocks.values()]
    functions += [
        f
        for m in (trainer._state.metrics, evaluator.metrics)
        for f in (m._traced_results, m._traced_reset)
    ]
    assert [f.experimental_get_tracing_count() for f in functions] == [1] * 6


def test_another_model_task_or_layout_is_refused_and_overwrites_nothing(tmp_path, caplog):
    records = [support.example(audio=np.arange(36.0) * i, label=i % 2) for i in range(4)]
    path = support.write_records(tmp_path / "a.tfrecord", records)

    def fit(activation="relu", smoothing=0.0, shape=(6, -1)):
        layers = [keras.layers.Flatten(), keras.layers.Dense(4, activation), keras.layers.Dense(1)]
        task = tfloop.Binary(label_smoothing=smoothing)
        trainer = support.trainer(
            lambda: keras.Sequential(layers), task, model_dir=tmp_path / "run"
        )
        return trainer.fit(tfloop.data.TFRecords(path, feature_shape=shape), batch_size=4)

    history = fit()
    stored = [file.read_text() for file in sorted(tmp_path.glob("run/*.json"))]
    for change, message in [
        ({"activation": "sigmoid"}, "model's activation was 'relu' and is now 'sigmoid'"),
        ({"smoothing": 0.1}, "task's label_smoothing was 0.0 and is now 0.1"),
        ({"shape": (-1, 6)}, "data's bins_first was True and is now False"),
    ]:
        with pytest.raises(tfloop.InputError, match=message):
            fit(**change)
    assert fit() == history
    assert [file.read_text() for file in sorted(tmp_path.glob("run/*.json"))] == stored

    (tmp_path / "run" / "model.json").write_text(stored[1].replace(keras.__version__, "3.0.0"))
    assert fit(activation="sigmoid") == history and "activation was 'relu'" in caplog.text


def test_what_a_resumed_run_cannot_honour_is_warned_of(tmp_path, caplog):
    def trainer(rate=0.1, model=lambda: dense(3)):
        optimizer = lambda: keras.optimizers.SGD(rate)  # noqa: E731
        return support.trainer(model, tfloop.MultiLabel(3), 1, optimizer, model_dir=tmp_path)

    for epochs in (1, 2):
        trainer().fit((X, Y), batch_size=22, epochs=epochs)
    trainer(model=lambda: tfloop.load_model(tmp_path)).evaluate((X, Y), batch_size=22)
    assert not caplog.text
    trainer().evaluate((X, Y), batch_size=22)
    trainer(0.001).fit((-X, Y), batch_size=22)
    for text in ("does not hold the weights", "rate 0.001 is ignored", "arrays are not those"):
        assert text in caplog.text


def test_a_run_that_a_keras_callback_ended_stays_ended(tmp_path):
    def epochs(*callbacks):
        return len(plain(tmp_path, 1, *callbacks).fit((X, Y), (X, Y), batch_size=22, epochs=5))

    stoppers = [keras.callbacks.EarlyStopping(min_delta=9, patience=1) for _ in range(2)]
    assert [epochs(stoppers[0]), epochs(stoppers[1]), epochs()] == [2, 2, 5]


def test_other_data_is_read_by_the_classes_of_the_stored_run(tmp_path):
    def source(name, labels):
        records = [support.example(audio=np.eye(6)[v], label=v) for v in labels]
        return tfloop.data.TFRecords(support.write_records(tmp_path / name, records), top_labels=2)

    task, folder = tfloop.MultiLabel(2), tmp_path / "run"
    first = support.trainer(lambda: dense(2), task, model_dir=folder)
    first.fit(source("train", [0, 1, 1, 2, 2, 2]), batch_size=6)
    later = support.trainer(lambda: tfloop.load_model(folder), task, model_dir=folder)
    x, y = np.eye(6)[[0, 0, 0, 1, 1, 2]], np.eye(3)[[0, 0, 0, 1, 1, 2]][:, [2, 1]]
    assert later.evaluate(source("test", [0, 0, 0, 1, 1, 2]), batch_size=6) == pytest.approx(
        first.evaluate((x, y), batch_size=6)
    )
