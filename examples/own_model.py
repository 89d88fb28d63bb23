"""Your own Keras model and your own TFRecord pipeline, trained by tfloop's loop.

    python examples/own_model.py --train='shards/train-*' --valid='shards/valid-*' --model_dir=run

Each record holds `audio`, 8,000 floats, and `tags`, five zeros and ones. Without files, the script
writes synthetic ones.
"""

import argparse
import glob
import tempfile

import keras
import numpy as np
import tensorflow as tf

import tfloop

RATE, TAGS = 8000, 5


def pipeline(pattern, shuffle):
    def parse(records):
        spec = {
            "audio": tf.io.FixedLenFeature([RATE], tf.float32),
            "tags": tf.io.FixedLenFeature([TAGS], tf.int64),
        }
        parsed = tf.io.parse_example(records, spec)
        return parsed["audio"], parsed["tags"]

    records = tf.data.TFRecordDataset(sorted(glob.glob(pattern)))
    # With a seed, all workers see the same batches, and a resumed run sees them again.
    return (records.shuffle(1000, seed=0) if shuffle else records).batch(32).map(parse).prefetch(2)


def build_model():
    return keras.Sequential(
        [
            tfloop.audio.LogMel(RATE, mels=32),
            keras.layers.BatchNormalization(momentum=0.8),
            keras.layers.Conv1D(32, 3, activation="relu"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(TAGS),  # Logits: the task applies the sigmoid.
        ]
    )


def synthesize(path, count, seed):
    """Noise with one tone for each tag that is set."""
    random = np.random.default_rng(seed)
    tones = np.sin(2 * np.pi * 500 * np.outer(np.arange(1, TAGS + 1), np.arange(RATE) / RATE))
    with tf.io.TFRecordWriter(path) as writer:
        for tags in (random.random((count, TAGS)) < 0.3).astype(int):
            example = tf.train.Example()
            audio = 0.05 * tags @ tones + random.normal(0, 0.1, RATE)
            example.features.feature["audio"].float_list.value.extend(audio)
            example.features.feature["tags"].int64_list.value.extend(tags)
            writer.write(example.SerializeToString())
    return path


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--train", "--valid", "--model_dir"):
        parser.add_argument(flag)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--cpu_replicas", type=int)
    args = parser.parse_args()

    strategy = tfloop.make_strategy(cpu_replicas=args.cpu_replicas)
    if not args.train:
        args.train = synthesize(f"{scratch}/train", 300, seed=0)
        args.valid = synthesize(f"{scratch}/valid", 100, seed=1)
    with strategy.scope():
        trainer = tfloop.Trainer(
            build_model(),
            keras.optimizers.AdamW(1e-2),
            tfloop.MultiLabel(TAGS),
            model_dir=args.model_dir,
        )
    valid = pipeline(args.valid, shuffle=False) if args.valid else None
    return trainer.fit(pipeline(args.train, shuffle=True), valid, epochs=args.epochs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
