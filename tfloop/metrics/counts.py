"""Metrics that are sums: mean loss, F1 and accuracy, perplexity. Counts are exact past 2^24."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.metrics import histogram, shapes

_NAN = np.float64("nan")


class Sums(keras.metrics.Metric):
    """A metric whose state is one float64 vector, so that reading it is one reduction."""

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name=name)
        self._sums = self.add_variable((size,), "zeros", dtype="float64", name="sums")

    def add(self, *values: Any) -> None:
        flat = [tf.reshape(tf.cast(value, tf.float64), [-1]) for value in values]
        self._sums.value.assign_add(tf.concat(flat, 0))

    def read(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._sums.value)


class MeanLoss(Sums):
    """The mean loss, with what it was taken over."""

    def __init__(self) -> None:
        super().__init__(4, "loss")

    def update_state(self, losses: Any, units: Any, examples: Any, bad_labels: Any) -> None:
        parts = (losses, units, examples, bad_labels)
        self.add(*(tf.reduce_sum(tf.cast(part, tf.float64)) for part in parts))

    def result(self) -> dict[str, tf.Tensor]:
        total, units, examples, bad_labels = tf.unstack(self.read())
        return {
            "loss": total / units,
            "examples": examples,
            "bad_labels": bad_labels,
            "loss_total": total,
            "loss_units": units,
        }


class LossByStep(Sums):
    """Each step's own mean loss, for the first `steps`. It is updated as `MeanLoss` is.

    `number` gives the step under way, from 0.
    """

    def __init__(self, steps: int, number: Callable[[], tf.Tensor]) -> None:
        super().__init__(2 * steps, "steps_noted")
        self._steps, self._number = steps, number

    def update_state(self, losses: Any, units: Any) -> None:
        place = tf.one_hot(self._number(), self._steps)
        self.add(*(place * tf.reduce_sum(part) for part in (losses, units)))

    def result(self) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(self.read()[self._steps :] > 0, tf.float64))

    def means(self) -> np.ndarray:
        """Of the steps so far. Every worker must call it."""
        totals, units = self.read().numpy().reshape(2, -1)
        return totals[units > 0] / units[units > 0]


class ZeroWeights(Sums):
    """How many weights in the data are zero."""

    def __init__(self) -> None:
        super().__init__(1, "zero_weights")

    def update_state(self, weight: Any) -> None:
        self.add(tf.reduce_sum(tf.cast(tf.cast(weight, tf.float32) == 0, tf.float32)))

    def result(self) -> tf.Tensor:
        return self.read()[0]


class Decisions(Sums):
    """Macro F1 and accuracy, deciding at `threshold`, or by arg-max without one."""

    def __init__(self, classes: int, threshold: float | None) -> None:
        super().__init__(3 * classes + 1, "decisions")
        self._classes, self._threshold = classes, threshold

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        scores = shapes.score_rows(y_pred, self._classes)
        mask = shapes.label_mask(sample_weight, scores)
        exclusive = self._threshold is None
        actual = shapes.positives(y_true, self._classes, exclusive) & mask
        chosen = (shapes.winners(scores) if exclusive else scores > self._threshold) & mask
        hits, actual, chosen = (tf.cast(f, tf.float32) for f in (actual & chosen, actual, chosen))
        # A NaN score decides nothing, and spoils the sums so that it is noticed.
        chosen = tf.where(tf.math.is_nan(scores) & mask, scores, chosen)
        parts = (hits, actual, chosen, tf.reduce_mean(tf.cast(mask, tf.float64), 1))
        self.add(*(tf.reduce_sum(part, 0) for part in parts))

    def result(self) -> dict[str, tf.Tensor]:
        sums = self.read()
        hits, actual, chosen = tf.unstack(tf.reshape(sums[:-1], [3, -1]))
        figures = decision_figures(hits, actual, chosen, sums[-1], self._threshold is None)
        spoiled = tf.math.is_nan(tf.reduce_sum(chosen))
        return {name: tf.where(spoiled, _NAN, value) for name, value in figures.items()}


class Accuracy(Decisions):
    """Accuracy alone. Where classes do not exclude each other, it is over all labels."""

    def __init__(self, classes: int, threshold: float | None, figure: str) -> None:
        super().__init__(classes, threshold)
        self._figure = figure

    def result(self) -> dict[str, tf.Tensor]:
        sums = self.read()
        hits, actual, chosen = tf.unstack(tf.reduce_sum(tf.reshape(sums[:-1], [3, -1]), 1))
        # Of exclusive classes, a mistake is one missed and one wrongly chosen.
        decisions = sums[-1] * (2 if self._threshold is None else self._classes)
        return {self._figure: 1 - (actual + chosen - 2 * hits) / decisions}


def decision_figures(
    hits: tf.Tensor, actual: tf.Tensor, chosen: tf.Tensor, examples: tf.Tensor, exclusive: bool
) -> dict[str, tf.Tensor]:
    """From counts per class. Accuracy is for one class, or for classes that exclude each other."""
    figures = {"f1": histogram.macro(tf.where(actual > 0, 2 * hits / (actual + chosen), _NAN))}
    if exclusive or hits.shape[0] == 1:
        right = hits if exclusive else examples - actual - chosen + 2 * hits
        figures["accuracy"] = tf.reduce_sum(right) / examples
    return figures


class Tokens(Sums):
    """Perplexity and accuracy over the tokens that are not padding."""

    def __init__(self, pad_id: int, from_logits: bool, accuracy: str = "accuracy") -> None:
        super().__init__(3, "tokens")
        self._pad_id, self._from_logits, self._accuracy = pad_id, from_logits, accuracy

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        targets = tf.cast(y_true, tf.int64)
        real = tf.cast(targets != self._pad_id, tf.float32)
        log_p = log_probabilities(y_pred, self._from_logits)
        self.add(
            tf.reduce_sum(tf.math.multiply_no_nan(surprise(targets, log_p), real)),
            tf.reduce_sum(tf.cast(tf.argmax(y_pred, -1) == targets, tf.float32) * real),
            tf.reduce_sum(real),
        )

    def result(self) -> dict[str, tf.Tensor]:
        total, right, tokens = tf.unstack(self.read())
        perplexity = tf.exp(total / tokens)
        return {"perplexity": perplexity, self._accuracy: right / tokens, "tokens": tokens}


def log_probabilities(outputs: tf.Tensor, from_logits: bool) -> tf.Tensor:
    if from_logits:
        return tf.nn.log_softmax(outputs)
    return tf.math.log(tf.clip_by_value(outputs, keras.config.epsilon(), 1.0))


def surprise(targets: tf.Tensor, log_p: tf.Tensor) -> tf.Tensor:
    """Minus the log-probability of each target, with no one-hot copy of a large vocabulary."""
    last = tf.shape(log_p, tf.int64)[-1] - 1
    inside = tf.maximum(tf.minimum(targets, last), 0)
    return -tf.gather(log_p, inside, batch_dims=targets.shape.rank)
