"""Metrics whose state is a few sums: the mean loss, F1, accuracy and perplexity.

The sums are float64, so counts stay exact past 2^24. Updates and results run in a graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.metrics import histogram, shapes

_NAN = np.float64("nan")


class Sums(keras.metrics.Metric):
    """A metric whose state is one float64 vector, so that reading it takes one reduction.

    Args:
        size: The length of the vector.
        name: The metric's name.
    """

    def __init__(self, size: int, name: str) -> None:
        super().__init__(name=name)
        self._sums = self.add_variable((size,), "zeros", dtype="float64", name="sums")

    def add(self, *values: tf.Tensor) -> None:
        """Flattens and concatenates the `values`, and adds them elementwise to the state vector."""
        vectors = [tf.reshape(tf.cast(value, tf.float64), [-1]) for value in values]
        self._sums.value.assign_add(tf.concat(vectors, axis=0))

    def read(self) -> tf.Tensor:
        """Returns the vector of sums. Outside a replica, it is the total over all replicas."""
        return tf.convert_to_tensor(self._sums.value)


class MeanLoss(Sums):
    """The mean loss, with the sums behind it and counts of the examples and of invalid labels."""

    def __init__(self) -> None:
        super().__init__(size=4, name="loss")

    def update_state(
        self, losses: tf.Tensor, units: tf.Tensor, examples: tf.Tensor, bad_labels: tf.Tensor
    ) -> None:
        """Counts a batch.

        Args:
            losses: The weighted loss of each example.
            units: What each example adds to the denominator of the mean, such as its token count.
            examples: One for each example that counts, and zero for the others.
            bad_labels: Whether the batch has an invalid label.
        """
        parts = (losses, units, examples, bad_labels)
        totals = [tf.reduce_sum(tf.cast(part, tf.float64)) for part in parts]
        self.add(*totals)

    def result(self) -> dict[str, tf.Tensor]:
        loss_total, units, examples, bad_labels = tf.unstack(self.read())
        return {
            "loss": loss_total / units,
            "examples": examples,
            "bad_labels": bad_labels,
            "loss_total": loss_total,
            "loss_units": units,
        }


class LossByStep(Sums):
    """Keeps the mean loss of each single step, for the first steps of a run.

    The state is each step's summed loss, followed by the denominator of each step's mean.

    Args:
        steps: How many steps are kept.
        number: A function that returns the current step's index, from 0, as a tensor.
    """

    def __init__(self, steps: int, number: Callable[[], tf.Tensor]) -> None:
        super().__init__(size=2 * steps, name="steps_noted")
        self._steps = steps
        self._current_step = number

    def update_state(self, losses: tf.Tensor, units: tf.Tensor) -> None:
        """Adds a batch's losses to the current step, and `units` to its mean's denominator."""
        this_step = tf.one_hot(self._current_step(), self._steps)
        self.add(this_step * tf.reduce_sum(losses), this_step * tf.reduce_sum(units))

    def result(self) -> tf.Tensor:
        """Returns how many steps have a loss so far."""
        units = self.read()[self._steps :]
        return tf.reduce_sum(tf.cast(units > 0, tf.float64))

    def means(self) -> np.ndarray:
        """Returns the mean loss of each step so far. Every worker must call it, outside a graph."""
        loss_totals, units = self.read().numpy().reshape(2, -1)
        has_loss = units > 0
        return loss_totals[has_loss] / units[has_loss]


class ZeroWeights(Sums):
    """Counts how many of the data's sample weights are zero."""

    def __init__(self) -> None:
        super().__init__(size=1, name="zero_weights")

    def update_state(self, weight: tf.Tensor) -> None:
        is_zero = tf.cast(weight, tf.float32) == 0
        self.add(tf.reduce_sum(tf.cast(is_zero, tf.float32)))

    def result(self) -> tf.Tensor:
        return self.read()[0]


class DecisionCounts(NamedTuple):
    """The counts from which F1 and accuracy follow. The first three have a count for each class.

    Attributes:
        hits: The true positives: examples that have the class, and for which it was predicted.
        actual: The examples that have the class.
        predicted: The examples for which the class was predicted.
        examples: All examples, each counted with the share of its labels that is known.
    """

    hits: tf.Tensor
    actual: tf.Tensor
    predicted: tf.Tensor
    examples: tf.Tensor


class Decisions(Sums):
    """The macro F1, and the accuracy too if there is one class or they exclude each other.

    The state is one vector: each class's true positives, then its actual positives, then its
    predicted positives, and last the number of examples.

    Args:
        classes: How many classes there are.
        threshold: The score above which a class is predicted. With None the classes exclude each
            other, and the one with the highest score is predicted.
    """

    def __init__(self, classes: int, threshold: float | None) -> None:
        super().__init__(size=3 * classes + 1, name="decisions")
        self._classes = classes
        self._threshold = threshold
        self._exclusive = threshold is None

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        scores = shapes.score_rows(y_pred, self._classes)
        mask = shapes.label_mask(sample_weight, scores)
        is_actual = shapes.positives(y_true, self._classes, self._exclusive) & mask
        if self._exclusive:
            is_predicted = shapes.argmax_mask(scores) & mask
        else:
            is_predicted = (scores > self._threshold) & mask
        hits = tf.cast(is_actual & is_predicted, tf.float32)
        actual = tf.cast(is_actual, tf.float32)
        predicted = tf.cast(is_predicted, tf.float32)
        # A NaN score is added to `predicted`, so that the results are NaN and it is noticed.
        predicted = tf.where(tf.math.is_nan(scores) & mask, scores, predicted)
        examples = tf.reduce_mean(tf.cast(mask, tf.float64), axis=1)
        totals = [tf.reduce_sum(part, axis=0) for part in (hits, actual, predicted, examples)]
        self.add(*totals)

    def result(self) -> dict[str, tf.Tensor]:
        sums = self.read()
        hits, actual, predicted = tf.unstack(tf.reshape(sums[:-1], [3, -1]))
        counts = DecisionCounts(hits, actual, predicted, examples=sums[-1])
        metrics = decision_metrics(counts, exclusive=self._exclusive)
        had_nan_score = tf.math.is_nan(tf.reduce_sum(predicted))
        return {name: tf.where(had_nan_score, _NAN, value) for name, value in metrics.items()}


class Accuracy(Decisions):
    """The accuracy alone. Where classes do not exclude each other, it is taken over all labels.

    Args:
        classes: How many classes there are.
        threshold: The score above which a class is predicted, or None to predict the highest.
        result_name: The name under which the accuracy is reported.
    """

    def __init__(self, classes: int, threshold: float | None, result_name: str) -> None:
        super().__init__(classes, threshold)
        self._result_name = result_name

    def result(self) -> dict[str, tf.Tensor]:
        sums = self.read()
        by_class = tf.reshape(sums[:-1], [3, -1])
        hits, actual, predicted = tf.unstack(tf.reduce_sum(by_class, axis=1))
        examples = sums[-1]
        mistakes = actual + predicted - 2 * hits
        # With exclusive classes, a wrong example is two mistakes: a miss and a false prediction.
        mistakes_per_example = 2 if self._exclusive else self._classes
        most_mistakes = examples * mistakes_per_example
        return {self._result_name: 1 - mistakes / most_mistakes}


def decision_metrics(counts: DecisionCounts, *, exclusive: bool) -> dict[str, tf.Tensor]:
    """Returns the macro `f1`, and `accuracy` too if there is one class or they exclude each other.

    A class that no example has is left out of the mean.
    """
    hits, actual, predicted, examples = counts
    f1_by_class = tf.where(actual > 0, 2 * hits / (actual + predicted), _NAN)
    metrics = {"f1": histogram.macro(f1_by_class)}
    if exclusive:
        metrics["accuracy"] = tf.reduce_sum(hits) / examples
    elif hits.shape[0] == 1:
        correct = examples - actual - predicted + 2 * hits
        metrics["accuracy"] = tf.reduce_sum(correct) / examples
    return metrics


class Tokens(Sums):
    """The perplexity and the accuracy over the tokens that are not padding, and their number.

    Args:
        pad_id: The label of padding.
        from_logits: Whether the outputs are logits, and not probabilities.
        accuracy_name: The name under which the accuracy is reported.
    """

    def __init__(self, pad_id: int, from_logits: bool, accuracy_name: str = "accuracy") -> None:
        super().__init__(size=3, name="tokens")
        self._pad_id = pad_id
        self._from_logits = from_logits
        self._accuracy_name = accuracy_name

    def update_state(
        self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: tf.Tensor | None = None
    ) -> None:
        targets = tf.cast(y_true, tf.int64)
        is_token = tf.cast(targets != self._pad_id, tf.float32)
        losses = negative_log_likelihoods(targets, log_probabilities(y_pred, self._from_logits))
        loss_total = tf.reduce_sum(tf.math.multiply_no_nan(losses, is_token))
        is_correct = tf.cast(tf.argmax(y_pred, axis=-1) == targets, tf.float32)
        correct = tf.reduce_sum(is_correct * is_token)
        self.add(loss_total, correct, tf.reduce_sum(is_token))

    def result(self) -> dict[str, tf.Tensor]:
        loss_total, correct, tokens = tf.unstack(self.read())
        return {
            "perplexity": tf.exp(loss_total / tokens),
            self._accuracy_name: correct / tokens,
            "tokens": tokens,
        }


def log_probabilities(outputs: tf.Tensor, from_logits: bool) -> tf.Tensor:
    """Turns the logits or probabilities of exclusive classes into log-probabilities."""
    if from_logits:
        return tf.nn.log_softmax(outputs)
    return tf.math.log(tf.clip_by_value(outputs, keras.config.epsilon(), 1.0))


def negative_log_likelihoods(targets: tf.Tensor, log_probabilities: tf.Tensor) -> tf.Tensor:
    """Returns minus the log-probability of each target id.

    It makes no one-hot copy, which would be large for a large vocabulary. An id outside the
    vocabulary, as that of padding may be, is treated as the nearest one inside.
    """
    last_id = tf.shape(log_probabilities, tf.int64)[-1] - 1
    valid_ids = tf.maximum(tf.minimum(targets, last_id), 0)
    return -tf.gather(log_probabilities, valid_ids, batch_dims=targets.shape.rank)
