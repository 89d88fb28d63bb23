"""Distils a teacher into a small student, on synthetic data of which few examples have a label.

python examples/distillation.py

`forward` returns both models' outputs, so the loss gets all that it needs as its arguments.
"""

import keras
import numpy as np
import tensorflow as tf

import tfloop

CLASSES, UNKNOWN, TEMPERATURE = 4, -1, 2.0


class Distillation(tfloop.Task):
    def __init__(self, teacher):
        self.teacher = teacher

    def forward(self, model, x, training):
        return {"student": model(x, training=training), "teacher": self.teacher(x, training=False)}

    def loss(self, y, outputs):
        targets = tf.nn.softmax(outputs["teacher"] / TEMPERATURE)
        soft = tf.nn.softmax_cross_entropy_with_logits(targets, outputs["student"] / TEMPERATURE)
        # The one-hot row of UNKNOWN is all zeros, so such an example has no hard loss.
        hard = -tf.reduce_sum(tf.one_hot(y, CLASSES) * tf.nn.log_softmax(outputs["student"]), 1)
        return TEMPERATURE**2 * soft + hard

    def make_metrics(self, training):
        return [] if training else tfloop.MultiClass(CLASSES).make_metrics(training)

    def metric_inputs(self, y, outputs):
        return y, outputs["student"]


def main():
    strategy = tfloop.make_strategy()
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(5000, 8))
    y = 2 * (x[:, 0] * x[:, 1] > 0) + (x[:, 2] > 0)
    (x, test_x), (y, test_y) = np.split(x, [4000]), np.split(y, [4000])

    def trained(name, width, task, labels):
        with strategy.scope():
            model = keras.Sequential(
                [keras.layers.Dense(width, "relu"), keras.layers.Dense(CLASSES)]
            )
            trainer = tfloop.Trainer(model, keras.optimizers.Adam(0.02), task, verbose=0)
        trainer.fit((x, labels), epochs=5, batch_size=64)
        print(
            f"{name}: accuracy {trainer.evaluate((test_x, test_y), batch_size=500)['accuracy']:.3f}"
        )
        return model

    teacher = trained("Teacher", 128, tfloop.MultiClass(CLASSES), y)
    few = np.where(np.arange(len(y)) % 50 == 0, y, UNKNOWN)
    trained("Student alone", 12, tfloop.MultiClass(CLASSES, ignore_label=UNKNOWN), few)
    trained("Student, taught", 12, Distillation(teacher), few)


if __name__ == "__main__":
    main()
