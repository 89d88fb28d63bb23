"""How the labels are shaped for a user's loss, and how often that loss is traced for it."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tfloop


@dataclasses.dataclass  # That makes it unhashable.
class Errors(tfloop.Task):
    """The labels minus some function of the outputs."""

    predict: object
    traces: int = 0

    def loss(self, y, outputs):
        self.traces += 1
        return y - self.predict(outputs)


@pytest.mark.parametrize(
    ("label_shape", "output_shape", "predict"),
    [
        ((4,), (4, 2), lambda outputs: tf.split(outputs, 2, axis=1)[0]),
        ((4, 1), (4, 3), lambda outputs: tf.reduce_mean(outputs, axis=1)),
        ((4, 1), (4, 1), lambda outputs: outputs[:, 0]),
    ],
)
def test_labels_fit_outputs_that_the_loss_itself_reshapes(label_shape, output_shape, predict):
    task = Errors(predict)
    labels = tf.reshape([1.0, 2.0, 3.0, 4.0], label_shape)
    y, outputs = task.align_labels(labels, tf.ones(output_shape))
    losses, _ = task.weighted_losses(y, outputs, None)
    np.testing.assert_array_equal(losses, [0, 1, 2, 3])
    assert y.shape == predict(outputs).shape


def test_a_sound_loss_is_traced_once_and_not_at_all_without_labels():
    task = Errors(tf.identity)
    task.align_labels(None, tf.ones([4, 2]))
    assert task.traces == 0
    for rows in (4, 3):
        task.align_labels(tf.ones([rows, 2]), tf.ones([rows, 2]))
    assert task.traces == 1


def test_the_task_is_neither_changed_nor_kept_alive():
    task = Errors(tf.identity)
    task.align_labels(tf.ones([4]), tf.ones([4, 1]))
    assert set(vars(task)) == {"predict", "traces"}
    reference = weakref.ref(task)
    del task
    gc.collect()
    assert reference() is None
