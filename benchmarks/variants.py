"""The loops that `steps.py` compares.

Each public function runs in a process of its own. It sets one loop up, and returns a function that
runs a round of steps and returns their number. TensorFlow is imported only then, since the choice
of Keras and of the devices must come first.
"""

import os
import time
from typing import Any, NamedTuple

import numpy as np

BATCH_SIZE = 64
BATCHES_IN_MEMORY = 64
LOG_INTERVAL = 50
POSITIVES_PER_EXAMPLE = 2.4  # As in AudioSet.


class Workload(NamedTuple):
    input_shape: tuple[int, ...]
    labels: int


WORKLOADS = {
    "50 labels": Workload(input_shape=(128,), labels=50),
    "527 labels": Workload(input_shape=(128,), labels=527),
    "CNN": Workload(input_shape=(64, 40, 1), labels=50),
}


class _PlainStep(NamedTuple):
    """A hand-written training step, with the metrics and the optimizer that it updates."""

    function: Any
    metrics: list
    optimizer: Any


# tfloop.


def tfloop_fit(workload, replicas, *, xla=None, fused=False, policy="float32", keras_aucs=False):
    """`Trainer.fit`, with its logging, and with its own AUCs or else with Keras's."""
    strategy, data = _start(workload, replicas)
    import keras

    import tfloop

    class StopAtStep(tfloop.Callback):
        step = 0

        def on_record(self, trainer, record):
            if record["step"] >= self.step:
                trainer.stop()

    keras.mixed_precision.set_global_policy(policy)
    stopper = StopAtStep()
    with strategy.scope():
        model = _model(workload, fused=fused)
        metrics = _keras_aucs(workload) if keras_aucs else None
        task = tfloop.MultiLabel(WORKLOADS[workload].labels, metrics=metrics)
        optimizer = keras.optimizers.Adam()
        trainer = tfloop.Trainer(model, optimizer, task, jit_compile=xla, callbacks=[stopper])

    def run(steps):
        stopper.step = trainer.step + steps
        trainer.fit(data, epochs=None, steps_per_epoch=10**6)

    return _rounds_of(run)


def tfloop_block(workload, replicas):
    """tfloop's own compiled block, with XLA by its rule, and no AUC, F1 or logging."""
    strategy, data = _start(workload, replicas)
    import keras

    import tfloop

    with strategy.scope():
        task = tfloop.MultiLabel(WORKLOADS[workload].labels, metrics=[])
        trainer = tfloop.Trainer(_model(workload), keras.optimizers.Adam(), task)
    job = trainer._make_job(data, steps_per_epoch=LOG_INTERVAL)
    return _rounds_of_blocks(job.block_at(0).run, iter(data))


# Its peers.


def plain_block(workload, replicas, *, xla):
    """A hand-written block, with no metrics, no guard and no logging."""
    strategy, data = _start(workload, replicas)
    import tensorflow as tf

    step = _plain_step(strategy, workload, xla=xla, with_metrics=False)

    @tf.function
    def block(iterator, steps):
        for _ in tf.range(steps):
            strategy.run(step.function, next(iterator))
        return tf.identity(step.optimizer.iterations)

    return _rounds_of_blocks(block, iter(strategy.experimental_distribute_dataset(data)))


def reading_back(workload, replicas):
    """A hand-written loop that reads its metrics back after every step, for a progress bar."""
    strategy, data = _start(workload, replicas)
    import tensorflow as tf

    step = _plain_step(strategy, workload, xla=False, with_metrics=True)
    names = [metric.name for metric in step.metrics]
    iterator = iter(strategy.experimental_distribute_dataset(data))

    @tf.function
    def step_and_results(iterator):
        strategy.run(step.function, next(iterator))
        return [metric.result() for metric in step.metrics]

    def run(steps):
        bar = tf.keras.utils.Progbar(steps, stateful_metrics=names)
        for _ in range(steps):
            results = step_and_results(iterator)
            bar.add(1, [(name, float(value)) for name, value in zip(names, results)])

    return _rounds_of(run)


def keras_fit(workload, replicas, *, fused=False, **compile_options):
    """Keras's `fit`, with its two AUCs."""
    strategy, data = _start(workload, replicas)
    import keras

    with strategy.scope():
        model = _model(workload, fused=fused)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        metrics = _keras_aucs(workload)
        model.compile(keras.optimizers.Adam(), loss, metrics=metrics, **compile_options)
    return _rounds_of(lambda steps: model.fit(data, steps_per_epoch=steps))


def keras_fit_at_best(workload, replicas, *, xla, fused=False):
    """Keras's `fit`, with a whole log interval in each compiled call."""
    return keras_fit(
        workload, replicas, fused=fused, steps_per_execution=LOG_INTERVAL, jit_compile=xla
    )


def orbit_controller(workload, replicas, *, xla=False):
    """Orbit's loop. It runs on legacy Keras, whose BatchNormalization is fused."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    strategy, data = _start(workload, replicas)
    import orbit

    step = _plain_step(strategy, workload, xla=xla, with_metrics=True)
    global_step = step.optimizer.iterations

    class Trainer(orbit.StandardTrainer):
        def train_step(self, iterator):
            strategy.run(step.function, next(iterator))

        def train_loop_end(self):
            return {metric.name: metric.result() for metric in step.metrics}

    controller = orbit.Controller(
        strategy=strategy,
        trainer=Trainer(strategy.experimental_distribute_dataset(data)),
        global_step=global_step,
        steps_per_loop=LOG_INTERVAL,
    )
    return _rounds_of(lambda steps: controller.train(int(global_step.numpy()) + steps))


# What they share. It uses `tf.keras`, which is legacy Keras for Orbit and Keras 3 for the others.


def _start(workload, replicas):
    """Returns a strategy, and an endless data set of batches that are held in memory."""
    import tensorflow as tf

    strategy = _strategy(replicas)
    input_shape, labels = WORKLOADS[workload]
    random = np.random.default_rng(0)
    x = random.normal(size=(BATCHES_IN_MEMORY, BATCH_SIZE, *input_shape))
    y = random.random((BATCHES_IN_MEMORY, BATCH_SIZE, labels)) < POSITIVES_PER_EXAMPLE / labels
    batches = tf.data.Dataset.from_tensor_slices((x.astype("float32"), y.astype("float32")))
    return strategy, batches.cache().repeat()


def _strategy(replicas):
    """Returns a strategy over GPUs if there are enough, and else over logical CPU devices."""
    import tensorflow as tf

    kind = "GPU"
    if len(tf.config.list_physical_devices("GPU")) < replicas:
        kind = "CPU"
        tf.config.set_visible_devices([], "GPU")
        cpu = tf.config.list_physical_devices("CPU")[0]
        logical_devices = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(cpu, logical_devices)
    if replicas == 1:
        return tf.distribute.get_strategy()
    return tf.distribute.MirroredStrategy([f"{kind}:{number}" for number in range(replicas)])


def _model(workload, *, fused=False):
    """Builds the workload's model. With `fused`, the CNN has tfloop's fused normalization."""
    import tensorflow as tf

    layers = tf.keras.layers
    normalization = layers.BatchNormalization
    if fused:
        import tfloop

        normalization = tfloop.audio.FusedBatchNormalization

    if workload == "CNN":
        body = []
        for channels in (16, 32, 64):
            body.append(layers.Conv2D(channels, 3, padding="same"))
            body += [normalization(), layers.ReLU(), layers.MaxPooling2D()]
        body.append(layers.GlobalAveragePooling2D())
    else:
        body = [layers.Dense(256, activation="relu")]
    input_shape, labels = WORKLOADS[workload]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *body, layers.Dense(labels)])


def _keras_aucs(workload):
    import tensorflow as tf

    options = {"multi_label": True, "num_labels": WORKLOADS[workload].labels, "from_logits": True}
    return [tf.keras.metrics.AUC(curve=curve, name=curve, **options) for curve in ("ROC", "PR")]


def _plain_step(strategy, workload, *, xla, with_metrics):
    """Returns the usual hand-written step, with the mean loss and Keras's AUCs or without."""
    import tensorflow as tf

    metrics = []
    with strategy.scope():
        model = _model(workload)
        optimizer = tf.keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        if with_metrics:
            metrics = [tf.keras.metrics.Mean(name="loss"), *_keras_aucs(workload)]

    def backward(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits), axis=1)
            loss = tf.reduce_sum(losses) / BATCH_SIZE
        return tape.gradient(loss, model.trainable_variables), losses, logits

    def step(x, y):
        gradients, losses, logits = backward(x, y)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        if with_metrics:
            mean_loss, *aucs = metrics
            mean_loss.update_state(losses)
            for auc in aucs:
                auc.update_state(y, logits)

    # XLA cannot hold the sum over replicas, so with several it gets only the backward pass.
    if xla and strategy.num_replicas_in_sync == 1:
        step = tf.function(step, jit_compile=True)
    elif xla:
        backward = tf.function(backward, jit_compile=True)
    return _PlainStep(step, metrics, optimizer)


def _rounds_of(run):
    """Warms `run(steps)` up, and sizes a round to whole log intervals and about a second."""
    run(LOG_INTERVAL)
    next_steps = LOG_INTERVAL

    def run_round():
        nonlocal next_steps
        steps = next_steps
        began = time.perf_counter()
        run(steps)
        steps_per_second = steps / (time.perf_counter() - began)
        next_steps = max(1, round(steps_per_second / LOG_INTERVAL)) * LOG_INTERVAL
        return steps

    return run_round


def _rounds_of_blocks(block, iterator):
    """Returns rounds of a compiled block, which is called once for each log interval."""

    def run(steps):
        for _ in range(steps // LOG_INTERVAL):
            result = block(iterator, np.int32(LOG_INTERVAL))
        result.numpy()  # Waits for the device.

    return _rounds_of(run)
