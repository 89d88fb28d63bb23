"""Peak memory of `train` for an epoch of 1 GB and of 10 GB of synthetic records."""

import os
import subprocess
import sys
import tempfile

import harness
import numpy as np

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


def peak_megabytes(folder, files, run):
    flags = [
        f"--train_files={folder}/{files}",
        f"--model_dir={folder}/{run}",
        "--valid_fraction=0.05",
    ]
    flags += [
        "--audio_format=int16",
        f"--sample_rate={RATE}",
        "--window_seconds=0.1",
        "--pooling=center",
    ]
    command = [sys.executable, "-m", "tfloop.train", *flags, "--epochs=1", "--batch_size=64"]
    process = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env={**os.environ, "TFLOOP_CACHE_DIR": folder}
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(scratch, 10)
        small, large = (
            peak_megabytes(scratch, "0.tfrecord", "small"),
            peak_megabytes(scratch, "*.tfrecord", "large"),
        )
    print(f"Peak memory of train: {small:.0f} MiB for 1 GB, {large:.0f} MiB for 10 GB")
    harness.verdict("growth", large / small - 1, 0.25, higher=False)
