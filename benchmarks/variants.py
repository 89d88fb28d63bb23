"""The loops that `steps.py` compares. Each sets up and returns a function that runs some steps."""

import os
import time

import numpy as np

BATCH, LOG_INTERVAL = 64, 50
WORKLOADS = {"50 labels": ((128,), 50), "527 labels": ((128,), 527), "CNN": ((64, 40, 1), 50)}


def start(workload, replicas, legacy=False):
    """TensorFlow, Keras, a strategy over GPUs if there are enough, and batches held in memory."""
    if legacy:
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    devices = [f"GPU:{i}" for i in range(len(tf.config.list_physical_devices("GPU")))][:replicas]
    if len(devices) < replicas:
        tf.config.set_visible_devices([], "GPU")
        logical = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
        devices = [f"CPU:{i}" for i in range(replicas)]
    strategy = (
        tf.distribute.MirroredStrategy(devices) if replicas > 1 else tf.distribute.get_strategy()
    )
    (shape, labels), random = WORKLOADS[workload], np.random.default_rng(0)
    x = random.normal(size=(64, BATCH, *shape)).astype("float32")
    y = (random.random((64, BATCH, labels)) < 2.4 / labels).astype("float32")  # As in AudioSet.
    return tf, tf.keras, strategy, tf.data.Dataset.from_tensor_slices((x, y)).cache().repeat()


def build(keras, workload, normalization=None):
    (shape, labels), layers = WORKLOADS[workload], keras.layers
    body = [layers.Dense(256, activation="relu")]
    if workload == "CNN":
        body = []
        for channels in (16, 32, 64):
            norm = (normalization or layers.BatchNormalization)()
            body += [
                layers.Conv2D(channels, 3, padding="same"),
                norm,
                layers.ReLU(),
                layers.MaxPooling2D(),
            ]
        body.append(layers.GlobalAveragePooling2D())
    return keras.Sequential([keras.Input(shape), *body, layers.Dense(labels)])


def keras_aucs(keras, workload):
    options = {"multi_label": True, "num_labels": WORKLOADS[workload][1], "from_logits": True}
    return [keras.metrics.AUC(curve=curve, name=curve, **options) for curve in ("ROC", "PR")]


def rounds_of(run):
    """Warms `run(steps)` up, and sizes a round to whole log intervals and about a second."""
    run(LOG_INTERVAL)
    state = {"steps": LOG_INTERVAL}

    def turn():
        steps, began = state["steps"], time.perf_counter()
        run(steps)
        fitting = steps / (time.perf_counter() - began)
        state["steps"] = max(1, round(fitting / LOG_INTERVAL)) * LOG_INTERVAL
        return steps

    return turn


def tfloop_fit(workload, replicas, xla=None, fused=False, policy="float32", own_aucs=True):
    _, keras, strategy, data = start(workload, replicas)
    import tfloop

    keras.mixed_precision.set_global_policy(policy)

    class Until(tfloop.Callback):
        def on_record(self, trainer, record):
            if record["step"] >= self.step:
                trainer.stop()

    until = Until()
    with strategy.scope():
        model = build(keras, workload, tfloop.audio.FusedBatchNormalization if fused else None)
        metrics = None if own_aucs else keras_aucs(keras, workload)
        task = tfloop.MultiLabel(WORKLOADS[workload][1], metrics=metrics)
        trainer = tfloop.Trainer(
            model, keras.optimizers.Adam(), task, jit_compile=xla, callbacks=[until]
        )

    def run(steps):
        until.step = trainer.step + steps
        trainer.fit(data, epochs=None, steps_per_epoch=10**6)

    return rounds_of(run)


def tfloop_block(workload, replicas):
    """tfloop's own compiled block, with XLA by its rule, and no AUC, F1 or logging."""
    _, keras, strategy, data = start(workload, replicas)
    import tfloop

    with strategy.scope():
        task = tfloop.MultiLabel(WORKLOADS[workload][1], metrics=[])
        trainer = tfloop.Trainer(build(keras, workload), keras.optimizers.Adam(), task)
    _, block_at = trainer._train_blocks(trainer._feeds.feed("train", data, None, running=True))
    return _in_blocks(block_at(0).run, iter(data))


def _in_blocks(block, iterator):
    def run(steps):
        for _ in range(steps // LOG_INTERVAL):
            done = block(iterator, np.int32(LOG_INTERVAL))
        done.numpy()

    return rounds_of(run)


def _plain_step(tf, keras, strategy, workload, xla=False, metrics=False):
    """The usual hand-written step, and its metrics."""
    with strategy.scope():
        model, optimizer = build(keras, workload), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        meters = [keras.metrics.Mean(name="loss"), *keras_aucs(keras, workload)] if metrics else []

    def gradients(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            losses = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits), 1)
            loss = tf.reduce_sum(losses) / BATCH
        return tape.gradient(loss, model.trainable_variables), losses, logits

    alone = strategy.num_replicas_in_sync == 1
    backward = tf.function(gradients, jit_compile=True) if xla and not alone else gradients

    def step(x, y):
        grads, losses, logits = backward(x, y)
        optimizer.apply_gradients(zip(grads, model.trainable_variables))
        for meter in meters:
            meter.update_state(*((losses,) if meter is meters[0] else (y, logits)))

    return tf.function(step, jit_compile=True) if xla and alone else step, meters, optimizer


def plain_block(workload, replicas, xla):
    """A hand-written block, with no metrics, no guard and no logging."""
    tf, keras, strategy, data = start(workload, replicas)
    step, _, optimizer = _plain_step(tf, keras, strategy, workload, xla)

    @tf.function
    def block(iterator, steps):
        for _ in tf.range(steps):
            strategy.run(step, next(iterator))
        return tf.identity(optimizer.iterations)

    return _in_blocks(block, iter(strategy.experimental_distribute_dataset(data)))


def reading_back(workload, replicas):
    tf, keras, strategy, data = start(workload, replicas)
    step, meters, _ = _plain_step(tf, keras, strategy, workload, metrics=True)
    iterator = iter(strategy.experimental_distribute_dataset(data))

    @tf.function
    def one(iterator):
        strategy.run(step, next(iterator))
        return [meter.result() for meter in meters]

    def run(steps):
        bar = keras.utils.Progbar(steps, stateful_metrics=[meter.name for meter in meters])
        for _ in range(steps):
            bar.add(1, [(meter.name, float(value)) for meter, value in zip(meters, one(iterator))])

    return rounds_of(run)


def keras_fit(workload, replicas, fused=False, **options):
    _, keras, strategy, data = start(workload, replicas)
    from tfloop.audio import FusedBatchNormalization

    with strategy.scope():
        model = build(keras, workload, FusedBatchNormalization if fused else None)
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(), loss, metrics=keras_aucs(keras, workload), **options)
    return rounds_of(lambda steps: model.fit(data, steps_per_epoch=steps))


def keras_fit_at_best(workload, replicas, xla, fused=False):
    return keras_fit(workload, replicas, fused, steps_per_execution=LOG_INTERVAL, jit_compile=xla)


def orbit_controller(workload, replicas, xla=False):
    """On legacy Keras, whose BatchNormalization is fused."""
    tf, keras, strategy, data = start(workload, replicas, legacy=True)
    import orbit

    step, meters, optimizer = _plain_step(tf, keras, strategy, workload, xla, metrics=True)

    class Trainer(orbit.StandardTrainer):
        def train_step(self, iterator):
            strategy.run(step, next(iterator))

        def train_loop_end(self):
            return {meter.name: meter.result() for meter in meters}

    trainer = Trainer(strategy.experimental_distribute_dataset(data))
    controller = orbit.Controller(
        strategy=strategy,
        trainer=trainer,
        global_step=optimizer.iterations,
        steps_per_loop=LOG_INTERVAL,
    )
    return rounds_of(lambda steps: controller.train(int(optimizer.iterations.numpy()) + steps))
