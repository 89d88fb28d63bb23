"""Kills a run whose data and folder are in S3, and compares it with an unbroken one.

Each start has an empty cache and an empty TMPDIR. The server is SeaweedFS on loopback, behind a
proxy that delays every request and spoils some. The synthetic data is too large to be held whole.
"""

import argparse
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soak

from tfloop import storage

sys.path.append(str(soak.ROOT / "tests"))
import object_store

RATE = 16_000
CLASSES = 8
CLIP_SECONDS = 10
CLIPS_PER_SHARD = 400
EPOCHS = 3
BATCH_SIZE = 64

DATA_URL = f"s3://{object_store.BUCKET}/data"
UNBROKEN_URL = f"s3://{object_store.BUCKET}/whole"
BROKEN_URL = f"s3://{object_store.BUCKET}/broken"
FLAGS = [
    f"--train_files={DATA_URL}",
    "--audio_format=int16",
    f"--sample_rate={RATE}",
    "--valid_fraction=0.02",
    "--window_seconds=0.1",
    "--pooling=center",
    "--nojit_compile",
    f"--epochs={EPOCHS}",
    f"--batch_size={BATCH_SIZE}",
    "--log_interval=2",
    "--checkpoint_interval=3",
]
BROKEN_FLAGS = [*FLAGS, f"--model_dir={BROKEN_URL}"]


def upload_shards(count, scratch):
    """Uploads shards of noise. Each holds one class, which its loudness tells."""
    import tensorflow as tf

    generator = np.random.default_rng(0)
    path = scratch / "shard"
    for shard in range(count):
        label = shard % CLASSES
        with tf.io.TFRecordWriter(str(path)) as writer:
            for _ in range(CLIPS_PER_SHARD):
                noise = generator.integers(-999, 999, CLIP_SECONDS * RATE, "<i2")
                samples = noise * (1 + label)
                example = tf.train.Example()
                example.features.feature["audio"].bytes_list.value.append(samples.tobytes())
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
        storage.upload(path, f"{DATA_URL}/{shard:03}.tfrecord")


def as_on_a_new_machine(scratch):
    """Gives the next job an empty cache and an empty TMPDIR."""
    for name in ("TFLOOP_CACHE_DIR", "TMPDIR"):
        os.environ[name] = tempfile.mkdtemp(dir=scratch)


def saved_step():
    """Returns the step of the broken run's newest checkpoint in the bucket, or 0."""
    steps = []
    for url in storage.find(f"{BROKEN_URL}/checkpoints"):
        match = re.search(r"/step-(\d+)\.npz", url)
        if match:
            steps.append(int(match[1]))
    return max(steps, default=0)


def train_unbroken(proxy):
    """Trains the run to compare with, and prints how many requests that took."""
    proxy.log.clear()
    soak.finish([*FLAGS, f"--model_dir={UNBROKEN_URL}"], 1)
    data_reads = [request for request in proxy.log if request.range and "/data/" in request.path]
    read_bytes = sum(request.bytes for request in data_reads)
    stored_bytes = sum(entry.size for entry in storage.entries(f"{DATA_URL}/"))
    other_count = len(proxy.log) - len(data_reads)
    print(
        f"Indexing and {EPOCHS} epochs of {stored_bytes / 1e9:.2f} GB: {len(data_reads):,} "
        f"requests for {read_bytes / 1e9:.2f} GB of data, and {other_count:,} others.",
        flush=True,
    )


def train_and_kill(step, chance):
    """Starts the broken run, and kills it shortly after it has saved `step` or a later one."""
    with soak.started(BROKEN_FLAGS, 1) as (process,):
        while saved_step() < step:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.3)
        time.sleep(chance.uniform(0, 0.5))
        assert process.poll() is None, "the run ended too soon"
    print(f"Killed with step {saved_step()} in the bucket.", flush=True)


def main(scratch, proxy):
    """Runs the soak test, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--shards", type=int, default=8, help="of 128 MB each")
    args = parser.parse_args()
    upload_shards(args.shards, scratch)
    proxy.delay = 0.02
    as_on_a_new_machine(scratch)
    train_unbroken(proxy)

    for fault in ("throttle", "cut", "drop"):
        proxy.fail(fault, share=0.01)
    chance = random.Random(0)
    total_steps = EPOCHS * args.shards * CLIPS_PER_SHARD // BATCH_SIZE
    for kill in range(args.kills):
        as_on_a_new_machine(scratch)
        evenly_spread_step = total_steps * kill // (args.kills + 2)
        # Past a new checkpoint each time, or every start might begin at the first step again.
        train_and_kill(max(saved_step() + 1, evenly_spread_step), chance)
    as_on_a_new_machine(scratch)
    soak.finish(BROKEN_FLAGS, 1)

    is_identical = soak.identical(BROKEN_URL, UNBROKEN_URL)
    spoilt_count = sum(request.fault is not None for request in proxy.log)
    verdict = "identical" if is_identical else "DIFFERENT"
    print(f"{args.kills} kills, {spoilt_count} spoilt requests: {verdict}.")
    return 0 if is_identical else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, object_store.running() as server:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")):
                del os.environ[name]
        os.environ.update(server.environment)
        sys.exit(main(Path(folder), server))
