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

RATE, CLASSES, CLIPS_PER_SHARD, EPOCHS = 16_000, 8, 400, 3


def upload_shards(url, count, scratch):
    """Ten-second clips, with one class in each shard."""
    import tensorflow as tf

    noise, path = np.random.default_rng(0), scratch / "shard"
    for shard in range(count):
        with tf.io.TFRecordWriter(str(path)) as writer:
            for _ in range(CLIPS_PER_SHARD):
                samples = noise.integers(-999, 999, 10 * RATE, "<i2") * (1 + shard % CLASSES)
                example = tf.train.Example()
                example.features.feature["audio"].bytes_list.value.append(samples.tobytes())
                example.features.feature["label"].int64_list.value.append(shard % CLASSES)
                writer.write(example.SerializeToString())
        storage.upload(path, f"{url}/{shard:03}.tfrecord")


def as_on_a_new_machine(scratch):
    for name in ("TFLOOP_CACHE_DIR", "TMPDIR"):
        os.environ[name] = tempfile.mkdtemp(dir=scratch)


def saved_step(run):
    urls = [entry.url for entry in storage.entries(f"{run}/checkpoints/")]
    return max(map(int, re.findall(r"/step-(\d+)\.npz", " ".join(urls))), default=0)


def main(scratch, proxy):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--shards", type=int, default=8, help="of 128 MB each")
    args, root, chance = parser.parse_args(), f"s3://{object_store.BUCKET}", random.Random(0)
    upload_shards(f"{root}/data", args.shards, scratch)
    flags = [f"--train_files={root}/data", "--audio_format=int16", f"--sample_rate={RATE}"]
    flags += [
        "--valid_fraction=0.02",
        "--window_seconds=0.1",
        "--pooling=center",
        "--nojit_compile",
    ]
    flags += [
        f"--epochs={EPOCHS}",
        "--batch_size=64",
        "--log_interval=2",
        "--checkpoint_interval=3",
    ]
    proxy.delay = 0.02
    as_on_a_new_machine(scratch)
    proxy.log.clear()
    soak.finish([*flags, f"--model_dir={root}/whole"], 1)
    sizes = [r.bytes for r in proxy.log if r.range and "/data/" in r.path]
    stored = sum(entry.size for entry in storage.entries(f"{root}/data/"))
    print(
        f"Indexing and {EPOCHS} epochs of {stored / 1e9:.2f} GB: {len(sizes):,} requests for "
        f"{sum(sizes) / 1e9:.2f} GB of data, and {len(proxy.log) - len(sizes):,} others.",
        flush=True,
    )
    for fault in ("throttle", "cut", "drop"):
        proxy.fail(fault, share=0.01)
    flags.append(f"--model_dir={root}/broken")
    steps = EPOCHS * args.shards * CLIPS_PER_SHARD // 64
    for kill in range(args.kills):
        as_on_a_new_machine(scratch)
        # Past a new checkpoint each time, or every start might begin at the first step again.
        wanted = max(saved_step(f"{root}/broken") + 1, steps * kill // (args.kills + 2))
        with soak.started(flags, 1) as (process,):
            while saved_step(f"{root}/broken") < wanted:
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.3)
            time.sleep(chance.uniform(0, 0.5))
            assert process.poll() is None, "the run ended too soon"
        print(f"Killed with step {saved_step(f'{root}/broken')} in the bucket.", flush=True)
    as_on_a_new_machine(scratch)
    soak.finish(flags, 1)
    same = soak.identical(f"{root}/broken", f"{root}/whole")
    faults = sum(request.fault is not None for request in proxy.log)
    print(f"{args.kills} kills, {faults} spoilt requests: {'identical' if same else 'DIFFERENT'}.")
    return 0 if same else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, object_store.running() as server:
        for key in [key for key in os.environ if key.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[key]
        os.environ.update(server.environment)
        sys.exit(main(Path(folder), server))
