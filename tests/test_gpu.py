"""Placement, float16 and replica equality on real GPUs: `make test-gpu`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics as oracle
from support import assert_same_weights, batched, dense, tagged

import tfloop

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def gpus():
    found = tf.config.list_logical_devices("GPU")
    if not found:
        pytest.skip("TensorFlow sees no GPU")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return found


def fitted(strategy, data, **options):
    with strategy.scope():
        optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
        trainer = tfloop.Trainer(
            dense(3, l2=0.01), optimizer, tfloop.MultiLabel(3), clip_norm=0.5, verbose=0, **options
        )
    return trainer, trainer.fit(batched(data, 16), batched(data, 16), epochs=2)


def test_weights_and_metric_state_are_on_every_gpu(gpus):
    x, y = tagged(65)
    trainer, history = fitted(tfloop.make_strategy(), (x, y))
    engine = trainer._engine
    for variable in (
        *trainer.model.weights,
        *engine.train_meters.variables,
        *engine.valid_meters.variables,
    ):
        assert [copy.device[-5:] for copy in engine.team.copies(variable)] == [
            gpu.name[-5:] for gpu in gpus
        ]
    scores = trainer.predict(x, batch_size=16)
    assert history[-1]["val_auc_roc"] == pytest.approx(oracle.roc_auc_score(y, scores), abs=1e-6)


@pytest.mark.parametrize("xla", [None, False])
def test_all_gpus_equal_one_cpu(xla):
    runs = [
        fitted(s, tagged(65), jit_compile=xla)[0]
        for s in (tfloop.make_strategy(), tf.distribute.OneDeviceStrategy("/CPU:0"))
    ]
    assert_same_weights(*(run.model.get_weights() for run in runs), 1e-5)


def test_float16_skips_an_infinity_on_the_last_gpu(precision):
    precision("mixed_float16")
    x, y = tagged(64)
    x[15, 0] = np.inf
    trainer, history = fitted(tfloop.make_strategy(), (x, y))
    assert history[-1]["skipped_steps"] == 2 and history[-1]["loss"] < history[0]["loss"]
    assert all(np.isfinite(weight).all() for weight in trainer.model.get_weights())
