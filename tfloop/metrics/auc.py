"""AUC-ROC and average precision as one Keras metric."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError, listing, log
from tfloop.metrics import histogram, ranking, shapes
from tfloop.metrics.counts import decision_figures
from tfloop.metrics.store import ScoreStore, row_bytes
from tfloop.metrics.variables import summed_on_read

MEMORY_CAP = 256 << 20
_MOST_CELLS, _CELLS_AT_ONCE = 1 << 23, 1 << 19


@keras.saving.register_keras_serializable(package="tfloop")
class AUC(keras.metrics.Metric):
    """Macro AUC-ROC and average precision, equal to scikit-learn's.

    The scores stay on the device, up to `capacity` examples; past that the result comes from a
    histogram, with a warning. A class without positives or negatives is left out of the mean. A
    NaN score makes the result NaN. An example or a label with a `sample_weight` of zero is left
    out; other weights make no difference.

    Args:
        num_classes: The width of the scores. Labels are rows of that width, or class indices.
        from_logits: Whether the scores are logits, and not probabilities.
        softmax: Whether the classes exclude each other. Logits then rank by log-probability.
        capacity: How many examples are scored exactly. The default fills 256 MiB. With 0 there is
            only the histogram, which costs least when the result is read often.
        micro: Whether to add `auc_roc_micro` and `auc_pr_micro`.
        name, dtype: As for any Keras metric.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        from_logits: bool = True,
        softmax: bool = False,
        capacity: int | None = None,
        micro: bool = False,
        name: str = "auc",
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        if num_classes < 1 or (capacity or 0) < 0:
            raise InputError("AUC needs num_classes of at least 1, and no negative capacity.")
        num_classes = int(num_classes)  # It may be NumPy's, as from `labels.max() + 1`.
        if capacity is None:
            capacity = MEMORY_CAP // row_bytes(num_classes)
        self.num_classes, self.capacity = num_classes, capacity
        self.from_logits, self.softmax, self.micro = from_logits, softmax, micro
        # A histogram that is read often must be small; few classes can afford more bins each.
        wanted = 1 << ((1 << 13) // num_classes).bit_length()
        affordable = 1 << (_MOST_CELLS // num_classes).bit_length() - 1
        self._bins = max(min(max(wanted, 2048 if capacity else 256), 8192, affordable), 256)
        size = histogram.size(num_classes, self._bins)
        with summed_on_read():
            self._counts = self.add_variable((size,), "zeros", dtype="float64", name="counts")
            self._used = self.add_variable((), "zeros", dtype="int64", name="used")
        self._group = ReplicaGroup(tf.distribute.get_strategy())
        self._store = ScoreStore(self._group, capacity, num_classes) if capacity else None
        self._names = ["auc_roc", "auc_pr", "auc_roc_micro", "auc_pr_micro"][: 4 if micro else 2]
        self._class_names: Sequence[str] = ()
        self._said: set[str] = set()

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        scores = shapes.score_rows(y_pred, self.num_classes)
        positive = shapes.positives(y_true, self.num_classes, self.softmax)
        mask = shapes.label_mask(sample_weight, scores)
        tf.raw_ops.ResourceScatterAdd(
            resource=self._counts.value.handle,
            indices=histogram.cells(positive, self._log_odds(scores), mask, self._bins),
            updates=tf.constant(1, tf.float64),
        )
        if self._store:
            if mask.shape[1] > 1:  # The histogram tells these from scores that really are NaN.
                scores = tf.where(mask, scores, np.nan)
            mask = tf.reduce_any(mask, 1)
            self._store.append(tf.convert_to_tensor(self._used.value), positive, scores, mask)
            self._used.value.assign_add(tf.reduce_sum(tf.cast(mask, tf.int64)))

    def result(self) -> dict[str, tf.Tensor]:
        """`auc_roc` and `auc_pr`. Inside XLA they come from the histogram, which compiles."""
        if not self._store or tf.__internal__.get_enclosing_xla_context():
            values = self._binned(tf.convert_to_tensor(self._counts.value))
        elif tf.executing_eagerly():
            values = self._on_host()
        else:
            values = self._in_graph(self._store)
        return {name: tf.cast(values[i], tf.float64) for i, name in enumerate(self._names)}

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "from_logits", "softmax", "capacity", "micro")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    def _log_odds(self, scores: tf.Tensor) -> tf.Tensor:
        if self.from_logits and not self.softmax:
            return scores
        log_p = tf.nn.log_softmax(scores) if self.from_logits else tf.math.log(scores)
        return log_p - tf.math.log(tf.abs(tf.math.expm1(log_p)))

    def _binned(self, counts: tf.Tensor) -> tf.Tensor:
        table = histogram.table(counts, self.num_classes)
        # Some classes at a time, as the working copies are several times the counts.
        width = _CELLS_AT_ONCE // self._bins
        parts = [
            histogram.areas(table[..., at : at + width]) for at in range(0, self.num_classes, width)
        ]
        values = [histogram.macro(tf.concat(areas, 0)) for areas in zip(*parts)]
        if self.micro:
            values += [a[0] for a in histogram.areas(tf.reduce_sum(table, 2, keepdims=True))]
        return tf.where(histogram.nan_count(counts) > 0, np.float64("nan"), tf.stack(values))

    def _exact(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        if self.softmax and self.from_logits:
            # In float32, nearly equal logits would round to equal log-probabilities.
            scores = scores.astype(np.float64)
            for block in ranking.row_blocks(scores):
                scores[block] -= scores[block].max(axis=1, keepdims=True)
                scores[block] -= np.log(np.exp(scores[block]).sum(axis=1, keepdims=True))
        known = ~np.isnan(scores) if np.isnan(scores).any() else None
        values = [ranking.macro(area) for area in ranking.areas(labels, scores, known)]
        return np.array(
            [*values, *(ranking.micro_areas(labels, scores, known) if self.micro else ())]
        )

    def _on_host(self) -> Any:
        assert self._store
        with self._group.waiting():
            counts = tf.convert_to_tensor(self._counts.value)
            total = int(tf.convert_to_tensor(self._used.value))
        if nans := int(histogram.nan_count(counts)):
            self._say("nan", f"{nans:,} scores are NaN, so the AUCs are NaN.")
            return np.full(len(self._names), np.nan)
        if total:
            self._name_missing_classes(
                tf.reduce_sum(histogram.table(counts, self.num_classes), 1).numpy()
            )
        if total > self.capacity:
            self._say(
                "capacity",
                f"{total:,} examples are more than the {self.capacity:,} that are kept for exact "
                "AUCs, so these come from a histogram and are approximate. Raise auc_capacity.",
            )
            return self._binned(counts)
        used = [int(copy) for copy in self._group.copies(self._used)]
        return self._exact(*self._store.read_all(used))

    def _in_graph(self, store: ScoreStore) -> tf.Tensor:
        used = tf.convert_to_tensor(self._used.value)

        def binned() -> tf.Tensor:
            return self._binned(tf.convert_to_tensor(self._counts.value))

        def exact() -> tf.Tensor:
            return tf.numpy_function(
                lambda rows: self._exact(*store.unpacked(rows)), [store.read_own(used)], tf.float64
            )

        # A graph can reach only its own replica's scores.
        if self._group.replicas > 1:
            return binned()
        spoiled = histogram.nan_count(tf.convert_to_tensor(self._counts.value)) > 0
        return tf.cond((used > self.capacity) | spoiled, binned, exact)

    def _name_missing_classes(self, totals: np.ndarray) -> None:
        for label, kind in ((1, "positive"), (0, "negative")):
            missing = np.flatnonzero(totals[label] == 0).tolist()
            names = [self._class_names[i] if self._class_names else str(i) for i in missing]
            if names:
                self._say(
                    f"{kind} {missing}",
                    f"Left out of the macro means, having no {kind} example: "
                    f"class{'es' * (len(names) > 1)} {listing(names, 20, '; ')}.",
                )

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said and self._group.is_chief:
            self._said.add(topic)
            log.warning(message)


class RunningFigures(AUC):
    """For labels that do not exclude each other: binned AUCs, and the F1 that their counts hold."""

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
            **decision_figures(totals[1, 1], actual, chosen, examples, exclusive=False),
        }


def figure_names(metric: AUC) -> list[str]:
    return metric._names


def name_classes(metric: AUC, names: Sequence[str]) -> None:
    """For its warnings."""
    metric._class_names = names
