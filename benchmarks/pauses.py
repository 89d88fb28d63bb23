"""How long a GPU would stand idle in an epoch, under tfloop and under Keras's `fit`.

A GPU shortens the compiled calls and nothing else. So the pause is the main thread's time outside
them. tfloop runs on a second logical CPU device, for which it takes the paths that it takes for a
GPU. Both loops validate, keep the best weights and write a checkpoint in every epoch.
"""

import argparse
import statistics
import tempfile
import threading
import time
from typing import NamedTuple

import harness
import numpy as np

EPOCHS = 5
# A real epoch is long enough for a save to finish behind it. A sleep stands for that length.
SECONDS_BETWEEN_EPOCHS = 4


class Workload(NamedTuple):
    """A dense model, the size of its data, and the pause that tfloop aims at."""

    widths: list[int]  # Of the input and of each layer.
    train_examples: int
    valid_examples: int
    batch_size: int
    learning_rate: float
    target: float  # The longest pause that is wanted, as a share of `fit`'s.


WORKLOADS = {
    "527 labels": Workload(
        widths=[128, 256, 527],
        train_examples=22_160,
        valid_examples=20_371,
        batch_size=128,
        learning_rate=1e-3,
        target=0.5,
    ),
    "50 million weights": Workload(
        widths=[2048] * 13 + [50],
        train_examples=16,
        valid_examples=16,
        batch_size=16,
        learning_rate=1e-5,
        target=0.25,
    ),
}


class PauseMeter:
    """Adds up the main thread's time outside compiled calls, epoch by epoch."""

    def __init__(self):
        from tensorflow.python.eager.context import Context

        self.pauses = []
        self._since = time.perf_counter()
        call_function = Context.call_function

        def call_with_the_meter_stopped(*arguments, **keywords):
            if threading.current_thread() is not threading.main_thread() or not self.pauses:
                return call_function(*arguments, **keywords)
            self.pauses[-1] += time.perf_counter() - self._since
            results = call_function(*arguments, **keywords)
            self._since = time.perf_counter()
            return results

        Context.call_function = call_with_the_meter_stopped

    def begin_epoch(self):
        """Ends the last epoch's pause, sleeps for an epoch's length, and begins the next."""
        if self.pauses:
            self.pauses[-1] += time.perf_counter() - self._since
        self.pauses.append(0.0)
        time.sleep(SECONDS_BETWEEN_EPOCHS)
        self._since = time.perf_counter()

    def take_median(self):
        """Returns the median pause of a run, and starts afresh.

        It leaves out the first epoch, which traces, and the last, whose end is not marked.
        """
        median = statistics.median(self.pauses[1:-1])
        self.pauses = []
        return median


def synthetic(workload, examples):
    """Returns data in which about one label in 200 is positive. The first examples are the same."""
    inputs = np.random.default_rng(0).normal(size=(examples, workload.widths[0]))
    columns = np.resize(np.arange(workload.widths[0]), workload.widths[-1])
    return inputs.astype("float32"), np.float32(inputs[:, columns] > 2.5)


def build(workload):
    """Returns the workload's model and an optimizer for it."""
    import keras

    first, *hidden, labels = workload.widths
    layers = [keras.layers.Dense(width, activation="tanh") for width in hidden]
    model = keras.Sequential([keras.Input([first]), *layers, keras.layers.Dense(labels)])
    return model, keras.optimizers.Adam(workload.learning_rate)


def with_tfloop(workload, train, valid, folder, meter):
    """Trains with tfloop, on a device that is not the host."""
    import tensorflow as tf

    import tfloop

    class MarkEpochs(tfloop.Callback):
        def before_epoch(self, trainer):
            meter.begin_epoch()

    with tf.distribute.MirroredStrategy(["CPU:1"]).scope():
        task = tfloop.MultiLabel(workload.widths[-1])
        options = {"model_dir": folder, "monitor": "val_loss", "callbacks": [MarkEpochs()]}
        model, optimizer = build(workload)
        trainer = tfloop.Trainer(model, optimizer, task, **options)
    trainer.fit(train, valid, epochs=EPOCHS, batch_size=workload.batch_size)


def with_fit(workload, train, valid, folder, meter):
    """Trains with Keras's `fit`, and the callbacks that do what tfloop does at an epoch's end."""
    import keras

    model, optimizer = build(workload)
    options = {"multi_label": True, "from_logits": True}
    metrics = [keras.metrics.AUC(curve=curve, name=curve, **options) for curve in ("ROC", "PR")]
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=metrics, steps_per_execution=50)
    best = f"{folder}/best.weights.h5"
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: meter.begin_epoch()),
        keras.callbacks.ModelCheckpoint(best, save_best_only=True, save_weights_only=True),
        keras.callbacks.BackupAndRestore(f"{folder}/backup"),
    ]
    x, y = train
    model.fit(x, y, workload.batch_size, EPOCHS, validation_data=valid, callbacks=callbacks)


def set_up(loop, workload):
    """Returns a function that makes one run, and gives its median pause."""
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    meter = PauseMeter()
    train = synthetic(workload, workload.train_examples)
    valid = synthetic(workload, workload.valid_examples)

    def run():
        with tempfile.TemporaryDirectory() as folder:
            loop(workload, train, valid, folder, meter)
        return meter.take_median()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    harness.print_machine()
    for name in args.workloads:
        workload = WORKLOADS[name]
        harness.case(f"Pause with {name}", "idle seconds an epoch, median (least-most)")
        loops = {"tfloop": (set_up, with_tfloop, workload), "fit": (set_up, with_fit, workload)}
        pauses = {}
        for loop, rounds in harness.race(loops, args.rounds).items():
            if isinstance(rounds, str):
                raise SystemExit(f"{loop} fails: {rounds}")
            pauses[loop] = [pause for pause, _ in rounds]
            print(f"  {loop:<26}{harness.spread(pauses[loop], digits=3)}")
        ratio = statistics.median(np.divide(pauses["tfloop"], pauses["fit"]))
        harness.verdict("pause, tfloop / fit", ratio, workload.target, higher=False)


if __name__ == "__main__":
    main()
