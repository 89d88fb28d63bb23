"""Synthetic TFRecords in the usual layouts, and a well-made `tf.data` pipeline for each."""

import io
from typing import NamedTuple

import numpy as np

BATCH, CLASSES, RATE, SHARDS, BANDS = 64, 50, 16_000, 8, 96


class Layout(NamedTuple):
    form: str
    clips: int
    length: int  # In samples or frames.
    window: tuple
    target: float | None = None  # As a multiple of tf.data, where that can read it.
    flags: dict = {}


# Each is too large, as float32, for tfloop to keep it in memory.
LAYOUTS = {
    "1 s WAV": Layout("WAV", 16_384, RATE, (RATE,), 2),
    "10 s WAV": Layout("WAV", 2_560, 10 * RATE, (4 * RATE,), 2),
    "30 s floats": Layout("floats", 512, 30 * RATE, (3 * RATE,), 4, {"sample_rate": RATE}),
    "log-mel": Layout("bands", 1_280, 1_876, (187, BANDS), 3, {"feature_shape": (BANDS, -1)}),
    "embeddings": Layout("frames", 102_400, 10, (10, 128), 1.2),
    "10 s FLAC": Layout("FLAC", 512, 10 * RATE, (4 * RATE,)),
    "10 s MP3": Layout("MP3", 512, 10 * RATE, (4 * RATE,)),
    "10 s resampled": Layout("WAV", 512, 441_000, (4 * RATE,), None, {"sample_rate": RATE}),
}


def write(folder, layout):
    """Returns the files. Their records differ only in their labels."""
    import soundfile
    import tensorflow as tf

    random, record = np.random.default_rng(0), tf.train.SequenceExample()
    features = record.context.feature
    if layout.form == "frames":
        frames = record.feature_lists.feature_list["audio_embedding"].feature
        frames.extend(
            tf.train.Feature(bytes_list={"value": [random.bytes(128)]}) for _ in range(10)
        )
    elif layout.form in ("floats", "bands"):
        count = layout.length * (BANDS if layout.form == "bands" else 1)
        features["audio"].float_list.value.extend(random.uniform(-1, 1, count))
    else:
        rate, file = RATE if layout.length % RATE == 0 else 44_100, io.BytesIO()
        soundfile.write(file, random.normal(0, 0.1, layout.length), rate, format=layout.form)
        features["audio"].bytes_list.value.append(file.getvalue())
    paths = [f"{folder}/{shard}.tfrecord" for shard in range(SHARDS)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for labels in random.integers(CLASSES, size=(layout.clips // SHARDS, 2)).tolist():
                features["labels"].int64_list.value[:] = labels
                writer.write(record.SerializeToString())
    return paths


def pipeline(paths, layout):
    """Endless batches. It cuts each window before it converts, and parses small records in bulk."""
    import tensorflow as tf

    auto, size = tf.data.AUTOTUNE, layout.window[0]
    labels = {"labels": tf.io.FixedLenFeature([2], tf.int64)}

    def multi_hot(parsed):
        return tf.reduce_max(tf.one_hot(parsed["labels"], CLASSES), -2)

    def embeddings(records):
        lists = {"audio_embedding": tf.io.FixedLenSequenceFeature([], tf.string)}
        context, frames, _ = tf.io.parse_sequence_example(records, labels, lists)
        return tf.io.decode_raw(frames["audio_embedding"], tf.uint8), multi_hot(context)

    def window(record):
        shape = {"WAV": [], "floats": [layout.length], "bands": [BANDS, layout.length]}[layout.form]
        audio = tf.io.FixedLenFeature(shape, tf.float32 if shape else tf.string)
        parsed = tf.io.parse_single_example(record, {"audio": audio, **labels})
        at = tf.random.uniform([], maxval=layout.length - size + 1, dtype=tf.int32)
        if shape:
            return tf.transpose(parsed["audio"][..., at : at + size]), multi_hot(parsed)
        samples = tf.strings.substr(parsed["audio"], 44 + 2 * at, 2 * size)
        return tf.io.decode_raw(samples, tf.int16), multi_hot(parsed)

    def as_floats(x, y):
        x = tf.cast(tf.ensure_shape(x, [BATCH, *layout.window]), tf.float32)
        return x * 2.0**-15 if layout.form == "WAV" else x, y

    records = tf.data.TFRecordDataset(paths, num_parallel_reads=auto).repeat().shuffle(256)
    if layout.form == "frames":
        batches = records.batch(BATCH, True).map(embeddings, auto)
    else:
        batches = records.map(window, auto).batch(BATCH, True)
    return batches.map(as_floats, auto).prefetch(auto)
