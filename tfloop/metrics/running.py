"""All running figures of a task with independent labels, from one histogram."""

import tensorflow as tf

from tfloop.metrics import counts, histogram
from tfloop.metrics.auc import AUC


class RunningFigures(AUC):
    """The binned AUCs, and the exact F1 that their counts already hold."""

    def __init__(self, num_classes: int, from_logits: bool) -> None:
        super().__init__(num_classes, from_logits=from_logits, capacity=0)

    def result(self) -> dict[str, tf.Tensor]:
        cells = tf.convert_to_tensor(self._counts.value)
        halves = tf.reshape(histogram.table(cells, self.num_classes), [2, 2, -1, self.num_classes])
        totals = tf.reduce_sum(halves, 2)  # By label, decision and class.
        actual, chosen = tf.reduce_sum(totals[1], 0), tf.reduce_sum(totals[:, 1], 0)
        examples = tf.reduce_sum(totals[..., 0])
        return {
            **dict(zip(self._names, tf.unstack(self._binned(cells)))),
            **counts.decision_figures(totals[1, 1], actual, chosen, examples, exclusive=False),
        }
