"""The paths that GPUs take: on stand-ins in every test run, and on real ones by `make test-gpu`.

Stand-ins are CPU devices other than the host, which get batches prefetched and reduce by
TensorFlow's collective ops.
"""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from loop.test_update import adamw, plain_loop, weighted
from sklearn import metrics as oracle
from support import assert_same_weights, batched, dense, tagged

import tfloop
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.loop.steps import gradient_sums

L = keras.layers


def trainer_on(strategy, model, optimizer=adamw, task=None, **options):
    with strategy.scope():
        options = {"verbose": 0, "jit_compile": False, **options}
        return tfloop.Trainer(model(), optimizer(), task or tfloop.MultiLabel(3), **options)


def one_cpu():
    return tf.distribute.OneDeviceStrategy("/CPU:0")


def test_weights_and_metric_state_are_on_every_device(strategy):
    x, y = tagged(65)
    trainer = trainer_on(strategy, lambda: dense(3))
    history = trainer.fit(batched((x, y), 16), (x, y), batch_size=16)
    group = trainer._group
    assert group.host not in group.devices
    for variable in (
        *trainer.model.weights,
        *trainer._state.metrics.variables,
        *trainer._evaluator.metrics.variables,
    ):
        assert [copy.device for copy in group.copies(variable)] == group.devices
    scores = trainer.predict(x, batch_size=16)
    np.testing.assert_allclose(scores, trainer.model(x), atol=1e-5)
    assert history[-1]["val_auc_roc"] == pytest.approx(oracle.roc_auc_score(y, scores), abs=1e-6)


@pytest.mark.parametrize(
    ("accum", "xla", "known_length"), [(1, None, True), (1, False, False), (3, False, False)]
)
def test_weights_equal_a_plain_loop(strategy, accum, xla, known_length):
    data = weighted(33)  # The last batch has one example.
    options = {"clip_norm": 0.1, "accum_steps": accum, "jit_compile": xla}
    trainer = trainer_on(strategy, lambda: dense(3, l2=0.01), **options)
    batches = batched(data, 8) if known_length else batched(data, 8).filter(lambda *_: True)
    history = trainer.fit(batches, epochs=2)
    expected = plain_loop(dense(3, l2=0.01), adamw(), batched(data, 8 * accum), epochs=2, clip=0.1)
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    assert [row["examples"] for row in history] == [33] * 2


def test_with_tf32_as_by_default_weights_stay_near_a_plain_loop(strategy):
    data = weighted(32)
    expected = plain_loop(dense(3), keras.optimizers.SGD(0.1), batched(data, 8))
    tf.config.experimental.enable_tensor_float_32_execution(True)  # The fixture puts it back.
    trainer = trainer_on(strategy, lambda: dense(3), lambda: keras.optimizers.SGD(0.1))
    trainer.fit(batched(data, 8))
    assert_same_weights(trainer.model.get_weights(), expected, 1e-3)


def test_float16_skips_an_infinity_on_the_last_device(strategy, precision):
    precision("mixed_float16")
    x, y = tagged(64)
    x[15, 0] = np.inf
    trainer = trainer_on(strategy, lambda: dense(3))
    history = trainer.fit(batched((x, y), 16), epochs=2)
    assert history[-1]["skipped_steps"] == 2 and history[-1]["loss"] < history[0]["loss"]
    assert all(np.isfinite(weight).all() for weight in trainer.model.get_weights())


def test_no_layer_gets_an_empty_batch_and_no_stand_in_row_counts(strategy):
    class Picky(L.Layer):
        def call(self, x):
            with tf.control_dependencies([tf.debugging.assert_positive(tf.shape(x)[0])]):
                return tf.identity(x)

    def model():
        return dense(3, Picky(), L.BatchNormalization(synchronized=True))

    data = weighted(10)  # The last batch has two examples.
    trainer = trainer_on(strategy, model, lambda: keras.optimizers.SGD(0.05))
    history = trainer.fit(batched(data, 8), batched(data, 9))
    expected = plain_loop(model(), keras.optimizers.SGD(0.05), batched(data, 8))
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    assert (history[0]["examples"], history[0]["val_examples"]) == (10, 10)
    assert trainer.predict(data[0], batch_size=9).shape == (10, 3)


def test_large_gradients_go_in_buckets_that_need_not_wait_for_each_other(strategy, monkeypatch):
    if strategy.num_replicas_in_sync == 1:
        pytest.skip("one device reduces nothing")
    monkeypatch.setattr(gradient_sums, "_BUCKET_BYTES", 300)

    def model():
        return dense(3, L.Dense(8, kernel_initializer="identity"))

    data = weighted(16)
    trainer = trainer_on(strategy, model, jit_compile=None)
    trainer.fit(batched(data, 8))
    expected = plain_loop(model(), adamw(), batched(data, 8))
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)

    job = trainer._make_job(batched(data, 8))
    block = job.block_at(0).run
    graph = block.get_concrete_function(job.train.one_pass(), np.int32(1)).graph
    (loop,) = (op for op in graph.get_operations() if op.type == "While")
    ops = loop._body_graph.get_operations()
    reductions = [op for op in ops if op.type == "CollectiveReduceV2"]
    assert len(reductions) == 2 * strategy.num_replicas_in_sync

    def needs(op):
        seen, waiting = set(), [op]
        while waiting:
            if (op := waiting.pop()) not in seen:
                seen.add(op)
                waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        return {op.type for op in seen}

    # The first layer's gradient is the one that passes through the activation.
    assert ["TanhGrad" in needs(op) for op in (reductions[0], reductions[-1])] == [False, True]


def random_layers():
    layers = [L.Dropout(0.3), L.BatchNormalization(), L.Reshape((4, 2)), L.SpatialDropout1D(0.2)]
    layers += [tfloop.audio.SpecAugment(), L.Dropout(0.2, noise_shape=(1, 4, 2)), L.Flatten()]
    return dense(3, L.Dense(7), L.Dropout(0.1), L.Dense(8), *layers)


@pytest.mark.slow
def test_an_invariant_run_is_the_same_on_one_cpu_and_when_it_moves(strategy, tmp_path):
    def fit(where, epochs, xla=False, **options):
        keras.utils.set_random_seed(0)
        options |= {"replica_invariant": True, "seed": 1, "jit_compile": xla}
        trainer = trainer_on(where, random_layers, lambda: keras.optimizers.SGD(0.05), **options)
        trainer.fit(tagged(18), epochs=epochs, batch_size=8)
        return trainer.model.get_weights()

    expected = fit(one_cpu(), 2, xla=True)
    fit(strategy, 1, model_dir=tmp_path)
    assert_same_weights(fit(support.strategy(2), 2, model_dir=tmp_path), expected, 1e-5)


@pytest.mark.slow
def test_a_resumed_pipeline_is_bit_identical(strategy, tmp_path):
    def fit(folder, *callbacks):
        data = tf.data.Dataset.from_tensor_slices(tagged(22)).shuffle(22, seed=1).batch(4)
        options = {"model_dir": folder, "log_interval": 1, "callbacks": callbacks}
        trainer_on(strategy, lambda: dense(3), **options).fit(data, epochs=3)

    fit(tmp_path / "whole")
    fit(tmp_path / "broken", support.Records(lambda t, row: row["step"] == 8 and t.stop()))
    fit(tmp_path / "broken")
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_sparse_and_ragged_inputs_are_cut_between_the_devices(strategy):
    class Densify(tfloop.MultiLabel):
        def forward(self, model, x, training):
            return model(tf.sparse.to_dense(x[0]) + x[1].to_tensor(shape=[None, 6]))

    x, y, weight = weighted(9)
    inputs = tf.sparse.from_dense(x / 2), tf.RaggedTensor.from_tensor(x / 2)
    trainer = trainer_on(strategy, lambda: dense(3), task=Densify(3))
    trainer.fit(batched((inputs, y, weight), 4))
    expected = plain_loop(dense(3), adamw(), batched((x, y, weight), 4))
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)


DETERMINISTIC = """
import sys, keras, numpy as np, tensorflow as tf, tfloop
tf.config.experimental.enable_op_determinism()
strategy = tfloop.make_strategy(cpu_replicas=2 if sys.argv[1] == "CPU" else None)
x = np.random.default_rng(0).normal(size=(8, 16, 8))

def fit(**options):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = tfloop.audio.small_cnn((16, 8), 2)
        trainer = tfloop.Trainer(model, keras.optimizers.SGD(), tfloop.MultiClass(2), **options)
    history = trainer.fit(*[(x, np.arange(8) % 2)] * 2, batch_size=4)
    return history, [weight.tolist() for weight in model.get_weights()]

assert fit() == fit()
try:
    fit(jit_compile=True)
except tfloop.InputError as error:
    print(error)
"""


@pytest.mark.slow
def test_op_determinism_gives_the_same_run_twice(strategy):
    kind = "GPU" if "GPU" in ReplicaGroup(strategy).devices[0] else "CPU"
    assert "no deterministic gradient" in support.python("-c", DETERMINISTIC, kind).stdout


@pytest.mark.slow
def test_the_built_in_models_train_under_xla_as_without(strategy):
    def fit(xla):
        keras.utils.set_random_seed(0)
        model = lambda: tfloop.audio.small_cnn((1000,), 3, sample_rate=4000, spec_augment=False)  # noqa: E731
        trainer = trainer_on(strategy, model, keras.optimizers.SGD, jit_compile=xla)
        for layer in trainer.model.layers:
            if isinstance(layer, L.Dropout):
                layer.rate = 0
        x = np.random.default_rng(0).normal(size=(24, 1000))
        return trainer.fit((x, tagged(24)[1]), batch_size=24)[0]

    compiled, plain = fit(True), fit(False)
    for name in ("loss", "grad_norm"):
        assert compiled[name] == pytest.approx(plain[name], rel=1e-3)
