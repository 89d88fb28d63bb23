"""Exact metrics beside scikit-learn, and how time grows with examples, classes and files."""

import itertools
import os
import statistics
import tempfile
import time

import harness
import keras
import numpy as np
import tensorflow as tf
from sklearn import metrics as oracle

import tfloop


def seconds(function, rounds=3):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def exact_metrics():
    random = np.random.default_rng(0)
    y = random.random((20_371, 527)) < 2.4 / 527
    scores = (random.normal(-7, 2, y.shape) + 5 * y).astype("float32")
    metric = tfloop.metrics.AUC(527)
    update = tf.function(metric.update_state)

    def ours():
        metric.reset_state()
        for start in range(0, len(y), 1024):
            update(y[start : start + 1024], scores[start : start + 1024])
        return metric.result()

    ours()
    pairs = [
        (
            seconds(ours, 1),
            seconds(
                lambda: (
                    oracle.roc_auc_score(y, scores),
                    oracle.average_precision_score(y, scores),
                ),
                1,
            ),
        )
        for _ in range(3)
    ]
    harness.case("Exact AUCs of 20,371 x 527 synthetic scores", "seconds")
    for name, times in zip(("tfloop, with its updates", "scikit-learn"), zip(*pairs)):
        print(f"  {name:<26}{harness.spread(times, 2)}")
    harness.verdict("speed, tfloop / scikit-learn", statistics.median(b / a for a, b in pairs), 3)


def epoch_seconds(examples=4000, classes=50, files=100):
    """Indexing, an epoch and exact validation on synthetic records; not tracing or compiling."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        os.mkdir(f"{scratch}/data")
        for number, rows in enumerate(np.array_split(np.arange(examples), files)):
            with tf.io.TFRecordWriter(f"{scratch}/data/{number}") as writer:
                for row in rows:
                    example = tf.train.Example()
                    example.features.feature["audio"].float_list.value.extend(
                        random.normal(size=128)
                    )
                    example.features.feature["labels"].int64_list.value.extend(
                        [row % classes, row * 7 % classes]
                    )
                    writer.write(example.SerializeToString())
        model = keras.Sequential([keras.layers.Dense(classes)])
        trainer = tfloop.Trainer(
            model, keras.optimizers.Adam(), tfloop.MultiLabel(classes), verbose=0
        )
        caches = itertools.count()

        def epoch():
            os.environ["TFLOOP_CACHE_DIR"] = f"{scratch}/cache{next(caches)}"
            records = tfloop.data.TFRecords(f"{scratch}/data")
            trainer.fit(records, records, epochs=trainer.epoch, batch_size=50)

        epoch()
        return seconds(epoch)


def growth():
    harness.case("Time for ten times as many", "as a multiple")
    base = epoch_seconds()
    for what, size in {"examples": 40_000, "classes": 500, "files": 1000}.items():
        harness.verdict(what, epoch_seconds(**{what: size}) / base, 11, higher=False)


if __name__ == "__main__":
    exact_metrics()
    growth()
