"""What each worker of test_per_worker.py runs: `python per_worker_jobs.py FOLDER JOB...`.

Each job's result goes to FOLDER/JOB-WORKER.json.
"""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import support
import tensorflow as tf

import tfloop

BATCH = 4
UNEQUAL = [9, 0, 22, 3]
DELAY_SECONDS = 0.25  # In each of 30 steps, which outweighs the stalls of a busy machine.


def shard_of(sizes, worker):
    """Returns a worker's inputs, labels and weights."""
    x, y = support.tagged(sizes[worker], seed=worker)
    return x, y, np.random.default_rng(worker).uniform(0, 2, len(x)).astype("float32")


def in_memory(sizes):
    def batches(epoch, context):
        return support.batched(shard_of(sizes, context.input_pipeline_id), BATCH)

    return tfloop.data.PerWorker(batches)


def model():
    return support.dense(3, l2=0.01)


def synchronized_model():
    return support.dense(3, keras.layers.BatchNormalization(synchronized=True))


def optimizer():
    return keras.optimizers.SGD(0.1, momentum=0.9)


def make_trainer(build=model, **options):
    with tfloop.make_strategy().scope():
        options = {"verbose": 0, "jit_compile": False, **options}
        return tfloop.Trainer(build(), optimizer(), tfloop.MultiLabel(3), **options)


def outcome(trainer, history):
    weights = [weight.tolist() for weight in trainer.model.get_weights()]
    return {"history": history, "weights": weights, "steps": trainer.step}


def records(folder):
    """Reads a quarter of the files in the folder, and notes each record that it decodes."""
    decoded = []
    form = {
        "number": tf.io.FixedLenFeature([], tf.int64),
        "x": tf.io.FixedLenFeature([6], tf.float32),
        "y": tf.io.FixedLenFeature([3], tf.float32),
    }

    def decode(record):
        fields = tf.io.parse_single_example(record, form)
        tf.numpy_function(lambda number: decoded.append(int(number)), [fields["number"]], [])
        return fields["x"], fields["y"]

    def batches(epoch, context):
        paths = sorted(map(str, folder.glob("*.tfrecord")))
        own_paths = paths[context.input_pipeline_id :: context.num_input_pipelines]
        size = context.get_per_replica_batch_size(4 * BATCH)
        return tf.data.TFRecordDataset(own_paths).map(decode).batch(size)

    trainer = make_trainer(jit_compile=None)
    history = trainer.fit(tfloop.data.PerWorker(batches), epochs=2)
    return {**outcome(trainer, history), "decoded": decoded}


def unequal(folder):
    trainer = make_trainer()
    history = trainer.fit(in_memory(UNEQUAL), in_memory(UNEQUAL[::-1]), epochs=2)
    return outcome(trainer, history)


def accumulated(folder):
    trainer = make_trainer(accum_steps=4)
    return outcome(trainer, trainer.fit(in_memory(UNEQUAL), epochs=2))


def synchronized(folder):
    trainer = make_trainer(synchronized_model)
    return outcome(trainer, trainer.fit(in_memory(UNEQUAL), epochs=2))


def unsynchronized_model():
    normalization = keras.layers.BatchNormalization(momentum=0.5)
    return keras.Sequential([keras.Input([6]), normalization, support.dense(3)])


def statistics(folder):
    """Only worker 2 has data. The run is then resumed, to validate once more."""
    data = in_memory([0, 0, 22, 0])
    for epochs in (1, 2):
        trainer = make_trainer(unsynchronized_model, model_dir=folder / "statistics")
        history = trainer.fit(data, data, epochs=epochs)
    if trainer.is_chief:
        stored = tfloop.load_model(folder / "statistics", which="last").get_weights()
        return {"history": history, "weights": [weight.tolist() for weight in stored]}
    return None


def ragged(folder):
    """No stand-in can be made up for ragged inputs, so the empty worker borrows a row."""

    class Densify(tfloop.MultiLabel):
        def forward(self, model, x, training):
            return model(x.to_tensor(shape=[None, 6]))

    def batches(epoch, context):
        dense = in_memory(UNEQUAL).function(epoch, context)
        return dense.map(lambda x, *rest: (tf.RaggedTensor.from_tensor(x), *rest))

    with tfloop.make_strategy().scope():
        trainer = tfloop.Trainer(model(), optimizer(), Densify(3), verbose=0, jit_compile=False)
    return outcome(trainer, trainer.fit(tfloop.data.PerWorker(batches), epochs=2))


def refusals(folder):
    def endless(epoch, context):
        batches = in_memory([4] * 4).function(epoch, context)
        return batches.repeat() if context.input_pipeline_id == 1 else batches

    messages = []
    for data in (in_memory([0] * 4), tfloop.data.PerWorker(endless)):
        try:
            make_trainer().fit(data)
        except tfloop.InputError as error:
            messages.append(str(error))
    return messages


def shuffled(epoch, context):
    shard = shard_of([22, 9], context.input_pipeline_id)
    return tf.data.Dataset.from_tensor_slices(shard).shuffle(22, seed=epoch).batch(BATCH)


def fit_shuffled(folder, stop_at=None, steps_per_epoch=None):
    stopper = support.Records(lambda trainer, row: row["step"] == stop_at and trainer.stop())
    trainer = make_trainer(model_dir=folder, log_interval=1, callbacks=[stopper])
    data = tfloop.data.PerWorker(shuffled)
    return trainer.fit(data, data, epochs=3, steps_per_epoch=steps_per_epoch)


def resumed(folder):
    for name, steps_per_epoch in (("passes", None), ("steps", 5)):
        fit_shuffled(folder / f"whole-{name}", None, steps_per_epoch)
        fit_shuffled(folder / f"broken-{name}", 8, steps_per_epoch)
        fit_shuffled(folder / f"broken-{name}", None, steps_per_epoch)
    fit_shuffled(folder / "unfinished", stop_at=8)


def slow_input(folder):
    def batches(epoch, context):
        def rows():
            for _ in range(30):
                time.sleep(DELAY_SECONDS * context.input_pipeline_id)
                yield support.tagged(BATCH)

        form = (tf.TensorSpec([None, 6]), tf.TensorSpec([None, 3]))
        return tf.data.Dataset.from_generator(rows, output_signature=form)

    make_trainer(model_dir=folder / "slow_input").fit(tfloop.data.PerWorker(batches))


def slow_model(folder):
    worker = tfloop.make_strategy().cluster_resolver.task_id

    class Slow(keras.layers.Identity):
        def call(self, x):
            def later(values):
                time.sleep(DELAY_SECONDS * worker)
                return values

            return tf.ensure_shape(tf.numpy_function(later, [x], x.dtype), x.shape)

    def build():
        return keras.Sequential([keras.Input([6]), Slow(), support.dense(3)])

    make_trainer(build, model_dir=folder / "slow_model").fit(support.tagged(120), batch_size=4)


if __name__ == "__main__":
    os.fsync = lambda file: None  # On a busy disk, the chief would hold the others back too.
    index = tfloop.make_strategy().cluster_resolver.task_id
    home = Path(sys.argv[1])
    for job in sys.argv[2:]:
        (home / f"{job}-{index}.json").write_text(json.dumps(globals()[job](home)))
