"""Peak memory of the commands, on synthetic data that is large in each way."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import harness
import numpy as np
import soundfile

RATE, SECONDS, CLIPS_PER_GB = 16_000, 10, 3125


def write(folder, gigabytes):
    import tensorflow as tf

    noise = np.random.default_rng(0).integers(-3000, 3000, RATE * SECONDS, "<i2").tobytes()
    for shard in range(gigabytes):
        with tf.io.TFRecordWriter(f"{folder}/{shard}.tfrecord") as writer:
            for number in range(CLIPS_PER_GB):
                example = tf.train.Example()
                example.features.feature["audio"].bytes_list.value.append(noise)
                example.features.feature["label"].int64_list.value.append(number % 10)
                writer.write(example.SerializeToString())


def peak(folder, command, *flags):
    """In MiB. The cache starts empty."""
    env, start = {**os.environ, "TFLOOP_CACHE_DIR": tempfile.mkdtemp(dir=folder)}, time.monotonic()
    argv = [sys.executable, "-m", f"tfloop.{command}", *flags]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=env, cwd=folder)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    print(
        f"  {command}: {usage.ru_maxrss / 1024:,.0f} MiB, {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return usage.ru_maxrss / 1024


def records(folder):
    harness.case("An epoch of 1 GB, and of 10 GB")
    write(folder, 10)
    flags = ["--valid_fraction=0.05", "--audio_format=int16", f"--sample_rate={RATE}"]
    flags += ["--window_seconds=0.1", "--pooling=center", "--epochs=1", "--batch_size=64"]
    small, large = (
        peak(folder, "train", f"--train_files={files}", f"--model_dir=run{i}", *flags)
        for i, files in enumerate(("0.tfrecord", "*.tfrecord"))
    )
    harness.verdict("growth", large / small - 1, 0.25, higher=False)


def scores(folder):
    import tensorflow as tf

    random = np.random.default_rng(0)
    for clips, classes in ((10_000, 10_000), (200_000, 527)):
        harness.case(f"{clips:,} validation clips of {classes:,} classes, with the report")
        for name, count in (("train", 2_000), ("valid", clips)):
            with tf.io.TFRecordWriter(f"{folder}/{name}.tfrecord") as writer:
                for _ in range(count):
                    example = tf.train.Example()
                    feature = example.features.feature
                    feature["audio"].float_list.value.extend(random.normal(size=32))
                    feature["label"].int64_list.value.extend(random.integers(classes, size=3))
                    writer.write(example.SerializeToString())
        flags = ["--train_files=train.tfrecord", "--valid_files=valid.tfrecord", "--epochs=1"]
        flags += ["--feature_shape=16", f"--num_classes={classes}", "--label_format=index"]
        used = peak(folder, "train", *flags, f"--model_dir=run{classes}")
        harness.verdict("train, GB", used * 2**20 / 1e9, 2.5, higher=False)
        peak(
            folder,
            "evaluate",
            f"--model_dir=run{classes}",
            "--files=valid.tfrecord",
            "--resamples=8",
        )


def recordings(folder):
    harness.case("A recording of three minutes, and of three hours, in stereo at 44.1 kHz")
    minute = np.random.default_rng(0).integers(-3000, 3000, (60 * 44_100, 2), "i2")
    for minutes in (3, 180):
        with soundfile.SoundFile(f"{folder}/{minutes}.wav", "w", 44_100, 2) as file:
            for _ in range(minutes):
                file.write(minute)
    rows = [f"3.wav,{'ab'[i % 2]},{i},{i + 1}" for i in range(40)]
    for name, lines in (("short", rows), ("long", ["180.wav,a,,", *rows])):
        with open(f"{folder}/{name}.csv", "w") as file:
            print("path,label,start,end", *lines, sep="\n", file=file)
        flags = [f"--output_dir={name}", "--sample_rate=8000", "--valid_fraction=0"]
        peak(folder, "prepare", f"--manifest={name}.csv", *flags)
    peak(folder, "train", "--flagfile=short/data.cfg", "--model_dir=run", "--epochs=1")
    short, long = (peak(folder, "predict", "--model_dir=run", f"--files={n}.wav") for n in (3, 180))
    harness.verdict("growth of predict", long / short - 1, 0.25, higher=False)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (records, scores, recordings)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](scratch)
