"""An epoch from TFRecords with validation, beside a `tf.data` pipeline with Keras's `fit`.

Both train the built-in model for the data, and then a light one, which leaves more of the time to
the loop. TFLOOP_DATA names a folder with audioset/ and fsdd/.
"""

import argparse
import glob
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

import harness

FSDD_RATE, FSDD_WINDOW = 8000, 6400


def build(name, light):
    import keras
    from keras import layers

    from tfloop import audio

    if not light and name == "AudioSet":
        return audio.attention_model((10, 128), 527)
    if not light:
        return audio.small_cnn((FSDD_WINDOW,), 10, sample_rate=FSDD_RATE)
    if name == "AudioSet":
        body = [keras.Input((10, 128)), layers.GlobalAveragePooling1D()]
        body += [layers.BatchNormalization(), layers.Dense(256, "relu")]
        return keras.Sequential([*body, layers.Dense(527)])
    body = [keras.Input([FSDD_WINDOW]), audio.LogMel(FSDD_RATE, mels=40)]
    body += [layers.BatchNormalization()]
    body += [layers.Conv1D(64, 3, strides=2, activation="relu") for _ in range(3)]
    return keras.Sequential([*body, layers.GlobalMaxPooling1D(), layers.Dense(10)])


def setup(name, light):
    import keras

    import tfloop

    strategy = tfloop.make_strategy()
    task, batch = (
        (tfloop.MultiLabel(527), 128) if name == "AudioSet" else (tfloop.MultiClass(10), 32)
    )
    with strategy.scope():
        return strategy, build(name, light), keras.optimizers.Adam(), task, batch


def with_tfloop(name, light, train, valid):
    import tfloop

    strategy, model, optimizer, task, batch = setup(name, light)

    class Waiting(tfloop.Callback):
        def on_record(self, trainer, record):
            self.share = record["input_wait"]

    waiting = Waiting()
    trainer = tfloop.Trainer(model, optimizer, task, strategy=strategy, callbacks=[waiting])
    sources = [tfloop.data.TFRecords(files) for files in (train, valid)]

    def epoch():
        trainer.fit(*sources, epochs=trainer.epoch, batch_size=batch)
        return waiting.share

    epoch()
    return epoch


def with_fit(name, light, train, valid, steps_per_execution):
    import keras
    import tensorflow as tf

    strategy, model, optimizer, task, batch = setup(name, light)

    def audioset(records):
        context, frames, _ = tf.io.parse_sequence_example(
            records,
            {"labels": tf.io.VarLenFeature(tf.int64)},
            {"audio_embedding": tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True)},
        )
        x = tf.cast(
            tf.io.decode_raw(frames["audio_embedding"], tf.uint8, fixed_length=128), tf.float32
        )
        y = tf.cast(tf.sparse.to_indicator(context["labels"], 527), tf.float32)
        return tf.ensure_shape(x, [None, 10, 128]), tf.ensure_shape(y, [None, 527])

    def fsdd(record):
        parsed = tf.io.parse_single_example(
            record, dict.fromkeys(("audio", "label"), tf.io.FixedLenFeature([], tf.string))
        )
        samples = tf.audio.decode_wav(parsed["audio"], 1, FSDD_WINDOW).audio[:, 0]
        return samples, tf.one_hot(tf.strings.to_number(parsed["label"], tf.int32), 10)

    def pipeline(pattern, shuffle):
        auto = tf.data.AUTOTUNE
        records = tf.data.TFRecordDataset(
            sorted(glob.glob(pattern)), num_parallel_reads=auto
        ).cache()
        records = records.shuffle(10_000) if shuffle else records
        parsed = (
            records.batch(batch).map(audioset, auto)
            if name == "AudioSet"
            else records.map(fsdd, auto).batch(batch)
        )
        return parsed.prefetch(auto)

    with strategy.scope():
        options = {"multi_label": True, "num_labels": task.num_classes, "from_logits": True}
        loss = (
            keras.losses.BinaryCrossentropy
            if name == "AudioSet"
            else keras.losses.CategoricalCrossentropy
        )
        metrics = [keras.metrics.AUC(curve=curve, name=curve, **options) for curve in ("ROC", "PR")]
        model.compile(
            optimizer,
            loss(from_logits=True),
            metrics=metrics,
            steps_per_execution=steps_per_execution,
        )
    data = pipeline(train, True), pipeline(valid, False)

    def epoch():
        model.fit(data[0], validation_data=data[1])

    epoch()
    return epoch


def seconds_until(argv, wanted=None, **env):
    """Until the command ends, or prints a line that holds `wanted`."""
    start = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([sys.executable, *argv], env={**os.environ, **env}, **pipes) as process:
        found = any(wanted and wanted in line for line in process.stdout)
        seconds = time.perf_counter() - start
        process.kill()
    assert found or not wanted, f"{argv} never printed {wanted!r}"
    return seconds


def start_up(train, valid, rounds):
    harness.case("Start-up", "seconds")
    times = {
        "import tensorflow": [],
        "first step, no index yet": [],
        "--help": [],
        "a flag error": [],
    }
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            flags = [
                f"--train_files={train}",
                f"--valid_files={valid}",
                f"--model_dir={scratch}/run",
                "--log_interval=1",
            ]
            measured = [
                seconds_until(["-c", "import tensorflow; print('in', flush=True)"], "in"),
                seconds_until(["-m", "tfloop.train", *flags], " step 1/", TFLOOP_CACHE_DIR=scratch),
                seconds_until(["-m", "tfloop.train", "--help"]),
                seconds_until(["-m", "tfloop.train", "--epoch=1"]),
            ]
        for values, value in zip(times.values(), measured):
            values.append(value)
    for name, values in times.items():
        print(f"  {name:<26}{harness.spread(values, 2)}")
    medians = [statistics.median(values) for values in times.values()]
    harness.verdict("first step, beyond the import", medians[1] - medians[0], 10, higher=False)
    harness.verdict("--help and flag errors", max(medians[2:]), 1, higher=False)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, data = parser.parse_args().rounds, os.environ.get("TFLOOP_DATA")
    if not data:
        print("Skipping the end-to-end benchmark: TFLOOP_DATA is not set.")
        return
    prepare = [
        "-m",
        "tfloop.prepare",
        f"--manifest={data}/fsdd/manifest.csv",
        f"--output_dir={scratch}/fsdd",
    ]
    subprocess.run([sys.executable, *prepare], check=True, capture_output=True)
    sets = {
        "AudioSet": (f"{data}/audioset/bal_train/*", f"{data}/audioset/eval/*"),
        "FSDD": (f"{scratch}/fsdd/train-*", f"{scratch}/fsdd/valid-*"),
    }
    for name, light in itertools.product(sets, (False, True)):
        case, model = (name, light, *sets[name]), "light" if light else "built-in"
        harness.case(f"{name}, {model} model", "seconds an epoch, median (least-most)")
        fits = {f"fit, {steps} a call": (with_fit, *case, steps) for steps in (1, 50)}
        results = harness.race({"tfloop": (with_tfloop, *case), **fits}, rounds)
        for variant, turns in results.items():
            shown = turns if isinstance(turns, str) else harness.spread([s for _, s in turns], 2)
            print(f"  {variant:<26}{shown}")
        working = [results[fit] for fit in fits if not isinstance(results[fit], str)]
        if working and not isinstance(results["tfloop"], str):
            ratio = min(
                statistics.median(
                    theirs[1] / ours[1] for ours, theirs in zip(results["tfloop"], fit)
                )
                for fit in working
            )
            harness.verdict("speed, tfloop / fit at its best", ratio, 1.5)
            waits = [share for share, _ in results["tfloop"]]
            harness.verdict(
                "share of time waiting for input", statistics.median(waits), 0.1, higher=False
            )
    start_up(*sets["AudioSet"], rounds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
