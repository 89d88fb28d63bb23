"""The update on any number of replicas, against a plain one-device loop."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_weights, batched, dense, tagged

import tfloop


def sigmoid_losses(y, logits, weight):
    return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, logits), 1) * weight


def plain_loop(model, optimizer, batches, losses=sigmoid_losses, epochs=1, clip=None, ema=None):
    """Returns the model's weights, or their moving average."""
    averages = model.get_weights()
    for x, y, weight in list(batches) * epochs:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(y, model(x, training=True), weight)) + sum(model.losses)
        gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_weights)]
        optimizer.apply(
            tf.clip_by_global_norm(gradients, clip)[0] if clip else gradients,
            model.trainable_weights,
        )
        averages = [
            (ema or 0) * a + (1 - (ema or 0)) * w for a, w in zip(averages, model.get_weights())
        ]
    return averages


def weighted(rows, seed=0):
    return (
        *tagged(rows, seed=seed),
        np.random.default_rng(seed).uniform(0, 2, rows).astype("float32"),
    )


def momentum():
    return keras.optimizers.SGD(0.2, momentum=0.9)


def adamw():
    optimizer = keras.optimizers.AdamW(
        keras.optimizers.schedules.CosineDecay(0.02, 20), weight_decay=0.1
    )
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    ("replicas", "accum", "xla"),
    [(1, 1, None), (2, 1, None), (4, 1, False), (1, 3, False), (2, 3, None), (4, 3, False)],
)
def test_weights_equal_a_plain_loop(replicas, accum, xla):
    data = weighted(33)  # The last batch has one example.
    trainer = support.trainer(
        lambda: dense(3, l2=0.01),
        tfloop.MultiLabel(3),
        replicas,
        adamw,
        clip_norm=0.1,
        accum_steps=accum,
        jit_compile=xla,
    )
    history = trainer.fit(batched(data, 8), epochs=3)
    expected = plain_loop(dense(3, l2=0.01), adamw(), batched(data, 8 * accum), epochs=3, clip=0.1)
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    assert [row["examples"] for row in history] == [33] * 3
    assert trainer.step == int(trainer.optimizer.iterations.numpy()) == (15 if accum == 1 else 6)


@pytest.mark.slow
@settings(max_examples=8)
@given(
    rows=st.integers(1, 30),
    batch=st.integers(1, 12),
    replicas=st.integers(1, 4),
    accum=st.integers(1, 3),
    clip=st.sampled_from([None, 0.05]),
    known_length=st.booleans(),
    log_interval=st.integers(1, 4),
)
def test_any_sizes_and_options(rows, batch, replicas, accum, clip, known_length, log_interval):
    data = weighted(rows, seed=rows)
    dataset = batched(data, batch) if known_length else batched(data, batch).filter(lambda *_: True)
    options = {"clip_norm": clip, "accum_steps": accum, "log_interval": log_interval}
    trainer = support.trainer(
        lambda: dense(3, l2=0.02), tfloop.MultiLabel(3), replicas, momentum, **options
    )
    trainer.fit(dataset, epochs=2)
    expected = plain_loop(
        dense(3, l2=0.02), momentum(), batched(data, batch * accum), epochs=2, clip=clip
    )
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(0.5, global_clipnorm=0.05),
        lambda: keras.optimizers.Nadam(0.01, clipnorm=0.05),
        lambda: keras.optimizers.RMSprop(0.01, clipvalue=0.01, weight_decay=0.1),
    ],
)
def test_an_optimizers_own_clipping_comes_after_the_reduction(optimizer):
    def model():
        return dense(
            3,
            keras.layers.Dense(
                4, kernel_initializer="ones", kernel_constraint=keras.constraints.MaxNorm(1)
            ),
        )

    data = batched(weighted(21), 8)
    trainer = support.trainer(model, tfloop.MultiLabel(3), 2, optimizer)
    trainer.fit(data)
    assert_same_weights(trainer.model.get_weights(), plain_loop(model(), optimizer(), data), 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "mend"),
    [
        (lambda: keras.optimizers.Adam(gradient_accumulation_steps=2), "accum_steps"),
        (lambda: keras.optimizers.Adam(use_ema=True), "ema_decay"),
        (lambda: keras.optimizers.Adam(loss_scale_factor=8.0), "mixed_float16"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "inner_optimizer"),
    ],
)
def test_other_optimizer_features_name_the_option_to_use(optimizer, mend):
    with pytest.raises(tfloop.InputError, match=mend):
        support.trainer(lambda: dense(3), tfloop.MultiLabel(3), 1, optimizer)


def test_class_weights_and_smoothing_count_once():
    x, _, weight = weighted(19)
    y, classes = np.arange(19) % 3, np.float32([1, 3, 0.5])

    def losses(y, logits, weight):
        smoothed = keras.losses.categorical_crossentropy(tf.one_hot(y, 3), logits, True, 0.1)
        return smoothed * weight * classes[y]

    task = tfloop.MultiClass(3, class_weights={1: 3, 2: 0.5}, label_smoothing=0.1)
    trainer = support.trainer(lambda: dense(3), task, 2, momentum)
    trainer.fit(batched((x, y, weight), 6))
    expected = plain_loop(dense(3), momentum(), batched((x, y, weight), 6), losses)
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)


def test_positive_weights_and_smoothing_of_labels():
    (x, y), weights = tagged(9), np.float32([1, 4, 2])
    expected = tf.nn.weighted_cross_entropy_with_logits(0.8 * y + 0.1, x[:, :3], weights)
    task = tfloop.MultiLabel(3, class_weights=weights, label_smoothing=0.2)
    np.testing.assert_allclose(task.loss(y, x[:, :3]), np.mean(expected, 1), rtol=1e-5)


@pytest.mark.parametrize(("replicas", "accum"), [(1, 1), (2, 2), (4, 1)])
def test_tokens_average_over_the_real_ones_of_the_global_batch(replicas, accum):
    random = np.random.default_rng(0)
    tokens = random.integers(1, 7, (13, 9))
    tokens[np.arange(9) >= random.integers(1, 10, (13, 1))] = 0
    targets, traces = np.where(tokens > 0, tokens % 6 + 1, 0), []

    class Counted(tfloop.TokenPrediction):
        def forward(self, model, x, training):
            traces.append(training)
            return model(x, training=training)

    def model():
        table = keras.layers.Embedding(
            7, 7, embeddings_initializer=keras.initializers.RandomNormal(seed=1)
        )
        return keras.Sequential([keras.Input([None], dtype="int64"), table])

    def losses(y, logits, _):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)[y > 0]

    def trimmed(x, y):
        length = tf.reduce_max(tf.math.count_nonzero(x, 1))
        return x[:, :length], y[:, :length]

    data = batched((tokens, targets), 3).map(trimmed)
    trainer = support.trainer(
        model, Counted(0), replicas, momentum, accum_steps=accum, jit_compile=None
    )
    trainer.fit(data, epochs=2)
    assert len(traces) == 1 + replicas
    expected = plain_loop(
        model(), momentum(), batched((tokens, targets, np.ones(13)), 3 * accum), losses, 2
    )
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    logits, real = expected[0][tokens], targets > 0
    mean = float(np.mean(losses(targets, logits, None)))
    accuracy = np.mean(logits.argmax(-1)[real] == targets[real])
    wanted = {
        "loss": mean,
        "perplexity": np.exp(mean),
        "accuracy": accuracy,
        "tokens": real.sum(),
        "examples": 13,
    }
    assert trainer.evaluate(data) == pytest.approx(wanted, rel=1e-4)


def stateful():
    return dense(
        3, keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.2, seed=1)
    )


@pytest.mark.parametrize(
    ("policy", "accum"), [("float32", 1), ("float32", 2), ("mixed_float16", 1)]
)
def test_an_infinity_on_one_replica_leaves_no_trace(policy, accum, precision):
    precision(policy)
    x, y = tagged(24 * accum)
    bad = x.copy()
    bad[16 * accum - 1, 0] = np.inf  # The last row of the second step, so on replica 1.
    good = np.r_[: 8 * accum, 16 * accum : 24 * accum]
    runs = []
    for data in ((bad, y), (x[good], y[good])):
        trainer = support.trainer(
            stateful, tfloop.MultiLabel(3), 2, adamw, accum_steps=accum, ema_decay=0.5
        )
        record = trainer.fit(batched(data, 8))[0]
        variables = [*trainer.model.variables, *trainer.optimizer.variables]
        copies = [
            c for v in variables for c in trainer.strategy.experimental_local_results(v.value)
        ]
        runs.append((record, [copy.numpy() for copy in copies], trainer.predict(x, batch_size=8)))
    (ours, *our_state), (theirs, *their_state) = runs
    assert (ours["skipped_steps"], ours["step"], theirs["skipped_steps"]) == (1, 3, 0)
    # In float16 the loss scale was halved, which changes the rounding.
    tolerance = 0 if policy == "float32" else 2e-3
    assert_same_weights(
        [*our_state[0], our_state[1]], [*their_state[0], their_state[1]], 3 * tolerance
    )
    for name in ("loss", "auc_roc", "f1", "examples"):
        assert ours[name] == pytest.approx(theirs[name], abs=tolerance)
    if policy != "float32":
        assert ours["loss_scale"] == theirs["loss_scale"] / 2


def test_a_run_of_bad_steps_ends_training_and_keeps_the_last_good_checkpoint(tmp_path):
    x, y = tagged(200)
    x[20:] = np.nan
    trainer = support.trainer(
        lambda: dense(3), tfloop.MultiLabel(3), model_dir=tmp_path, checkpoint_interval=2
    )
    with pytest.raises(tfloop.RunError, match="diverged"):
        trainer.fit(batched((x, y), 4))
    expected = plain_loop(
        dense(3), keras.optimizers.SGD(0.1), batched((x[:20], y[:20], np.ones(20, "f")), 4)
    )
    assert_same_weights(tfloop.load_model(tmp_path, "last").get_weights(), expected, 1e-6)
    assert trainer.fit(batched(tagged(200), 4))[0]["examples"] > 20  # With sound data it goes on.


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_follows_float32(policy, precision):
    data = batched(weighted(32), 8)
    expected = plain_loop(dense(3), momentum(), data)
    precision(policy)
    trainer = support.trainer(lambda: dense(3), tfloop.MultiLabel(3), 2, momentum)
    trainer.fit(data)
    assert_same_weights(trainer.model.get_weights(), expected, 5e-3)
    assert trainer.predict(data).dtype == np.float32


def test_dropout_masks_differ_between_replicas():
    def model():
        return keras.Sequential(
            [
                keras.Input([64]),
                keras.layers.Dense(64, use_bias=False, kernel_initializer="ones"),
                keras.layers.Dropout(0.5),
            ]
        )

    class Total(tfloop.Task):
        def loss(self, y, outputs):
            return tf.reduce_sum(outputs, 1)

    trainer = support.trainer(model, Total(), 2, lambda: keras.optimizers.SGD(1.0))
    trainer.fit((np.ones((2, 64)), np.zeros(2)), batch_size=2)
    # A unit's gradient counts the replicas that kept it; equal masks would never give 1.
    assert set(1 - trainer.model.get_weights()[0][0]) == {0, 1, 2}


def test_validation_and_best_weights_use_the_mean_statistics_and_survive_empty_replicas(tmp_path):
    def model():
        return keras.Sequential(
            [keras.Input([6]), keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dense(3)]
        )

    x, y = tagged(9)
    trainer = support.trainer(model, tfloop.MultiLabel(3), 2, model_dir=tmp_path)
    record = trainer.fit(batched((x, y), 8), batched((x, y), 8))[0]
    first, second = x[:4].mean(0) / 4 + x[8] / 2, x[4:8].mean(0) / 2
    best = tfloop.load_model(tmp_path)
    np.testing.assert_allclose(best.layers[0].moving_mean, (first + second) / 2, atol=1e-6)
    np.testing.assert_allclose(trainer.model.layers[0].moving_mean.numpy(), first, atol=1e-6)
    assert record["val_loss"] == pytest.approx(np.mean(sigmoid_losses(y, best(x), 1)), abs=1e-6)


def test_synchronized_batch_normalization_equals_one_device():
    def model():
        return dense(3, keras.layers.BatchNormalization(synchronized=True, momentum=0.5))

    data = batched(weighted(21), 9)  # Uneven shares, and at last an empty one.
    trainer = support.trainer(model, tfloop.MultiLabel(3), 4, momentum)
    trainer.fit(data, epochs=2)
    assert_same_weights(
        trainer.model.get_weights(), plain_loop(model(), momentum(), data, epochs=2), 1e-5
    )


def test_the_average_is_validated_and_kept_while_the_live_weights_train_on(tmp_path):
    arrays = weighted(24)
    data = batched(arrays, 8)
    trainer = support.trainer(
        lambda: dense(3), tfloop.MultiLabel(3), 2, momentum, ema_decay=0.8, model_dir=tmp_path
    )
    history = trainer.fit(data, data, epochs=2)
    live = plain_loop(dense(3), momentum(), data, epochs=2)
    assert_same_weights(trainer.model.get_weights(), live, 1e-5)
    assert_same_weights(tfloop.load_model(tmp_path, "last").get_weights(), live, 1e-5)
    best = tfloop.load_model(tmp_path)
    assert_same_weights(
        best.get_weights(), plain_loop(dense(3), momentum(), data, epochs=2, ema=0.8), 1e-5
    )
    loss = np.mean(sigmoid_losses(arrays[1], best(arrays[0]), arrays[2]))
    assert history[-1]["val_loss"] == pytest.approx(loss, abs=1e-6)


def test_schedules_follow_their_formulas():
    def rates(schedule, steps):
        return [float(schedule(step)) for step in steps]

    assert rates(tfloop.schedules.step_decay(1.0, 10, 0.5), [9, 10, 25]) == [1, 0.5, 0.25]
    cosine = tfloop.schedules.cosine(1.0, 109, warmup_steps=9)
    assert rates(cosine, [0, 4, 9, 59, 109]) == pytest.approx([0.1, 0.5, 1, 0.5, 0], abs=1e-6)
    assert rates(tfloop.schedules.one_cycle(1.0, 100), [0, 30, 100]) == pytest.approx(
        [0.04, 1, 1e-4], abs=1e-6
    )


def test_dropout_draws_what_keras_would():
    def model():
        middle = [keras.layers.Dropout(0.4, seed=3), keras.layers.Reshape((4, 2))]
        middle += [keras.layers.SpatialDropout1D(0.3, seed=4), keras.layers.Flatten()]
        return dense(3, *middle)

    data, trainer = weighted(16), support.trainer(model, tfloop.MultiLabel(3), 1, momentum)
    trainer.fit(batched(data, 8), epochs=2)
    expected = plain_loop(model(), momentum(), batched(data, 8), epochs=2)
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)


def test_dropout_by_example_keeps_its_rate_and_differs_by_example_and_step(caplog):
    masks = []

    class Seen(tfloop.Task):
        def loss(self, y, outputs):
            tf.numpy_function(lambda values: masks.append(values > 0), [outputs], [])
            return outputs

    def model():
        layers = [keras.layers.GaussianNoise(0.01, name="hiss"), keras.layers.Dropout(0.25)]
        return keras.Sequential([support.passthrough(501), *layers])

    still = lambda: keras.optimizers.SGD(0.0)  # noqa: E731
    trainer = support.trainer(model, Seen(), 2, still, replica_invariant=True)
    trainer.fit((np.ones((12, 501)),) * 2, batch_size=6)
    rows = np.concatenate(masks)
    assert rows.shape == (12, 501) and rows.mean() == pytest.approx(0.75, abs=0.02)
    assert np.abs(np.corrcoef(rows) - np.eye(12)).max() < 0.2
    assert "hiss will draw other random numbers" in caplog.text
