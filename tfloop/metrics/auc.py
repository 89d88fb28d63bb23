"""AUC-ROC and average precision as one Keras metric."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.errors import InputError, listing, log
from tfloop.metrics import histogram, host_ranking, ranking, shapes
from tfloop.metrics.counts import decision_figures
from tfloop.metrics.device_ranking import DeviceRanking
from tfloop.metrics.store import ScoreStore, row_bytes
from tfloop.metrics.variables import summed_on_read
from tfloop.util.graphs import traced

MEMORY_CAP = 256 << 20
_MOST_CELLS, _CELLS_AT_ONCE = 1 << 23, 1 << 19


class _Census(NamedTuple):
    """What the replicas have counted since the last reset."""

    examples: int
    nans: int
    totals: np.ndarray  # The negatives and the positives of each class, as (2, classes).
    local_rows: list[int]  # The examples on each of this worker's replicas.
    most_positives: int  # On any one replica.


@dataclasses.dataclass(frozen=True)
class _Functions:
    """The graphs that give a result. Kept in here, they stay out of a model that is saved."""

    ranking: DeviceRanking
    count_labels: Callable[[], tuple[tf.Tensor, ...]]
    binned: Callable[[], tf.Tensor]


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
        self._store = None
        if capacity:
            self._store = ScoreStore(self._group, capacity, num_classes)
            self._functions = _Functions(
                ranking=DeviceRanking(
                    self._group, self._store, num_classes, softmax and from_logits
                ),
                count_labels=traced(self._count_labels),
                binned=traced(self._binned_over_replicas),
            )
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
            values = self._binned_over_replicas()
        elif tf.executing_eagerly():
            values = self._eager_result(self._store)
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

    def _ranked_on_host(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        softmax = self.softmax and self.from_logits
        exchange = self._group.exchange
        areas = host_ranking.areas(exchange, labels, scores, softmax=softmax, micro=self.micro)
        return self._figures(areas)

    def _figures(self, areas: np.ndarray) -> np.ndarray:
        """Returns the value of each name, from the areas of each class and of all together."""
        macro = [ranking.macro(by_class) for by_class in areas[:, :-1]]
        return np.array([*macro, *areas[:, -1]][: len(self._names)])

    def _eager_result(self, store: ScoreStore) -> Any:
        """Returns the figures over all replicas of all workers, each of which must call this."""
        group = self._group
        census = self._take_census()
        if census.nans:
            self._say("nan", f"{census.nans:,} scores are NaN, so the AUCs are NaN.")
            return np.full(len(self._names), np.nan)
        if census.examples:
            self._name_missing_classes(census.totals)
        if census.examples > self.capacity:
            self._say(
                "capacity",
                f"{census.examples:,} examples are more than the {self.capacity:,} that are kept "
                "for exact AUCs, so these come from a histogram and are approximate. Raise "
                "auc_capacity.",
            )
            with group.watching_workers():
                return self._functions.binned().numpy()
        if group.on_host:
            return self._ranked_on_host(*store.read_local(census.local_rows))
        ranker = self._functions.ranking
        return self._figures(ranker.areas(census.local_rows, census.most_positives, census.totals))

    def _take_census(self) -> _Census:
        """Reads back a few counts from each replica, and sums them over the workers."""
        local = np.stack([counts.numpy() for counts in self._functions.count_labels()])
        exchange = self._group.exchange
        summed = exchange.total(local.sum(axis=0))
        local_positives = local[:, 2 + self.num_classes :].sum(axis=1)
        return _Census(
            examples=int(summed[0]),
            nans=int(summed[1]),
            totals=summed[2:].reshape(2, self.num_classes),
            local_rows=local[:, 0].astype(int).tolist(),
            most_positives=int(exchange.largest([local_positives.max()])[0]),
        )

    def _count_labels(self) -> tuple[tf.Tensor, ...]:
        """Gives each replica's rows, NaN scores, negatives by class and positives by class."""

        def count(replica: int) -> tf.Tensor:
            counts, used = self._group.own([self._counts, self._used], replica)
            by_class = tf.reduce_sum(histogram.table(counts, self.num_classes), 1)
            both = tf.stack([tf.cast(used, tf.float64), histogram.nan_count(counts)])
            return tf.concat([both, tf.reshape(by_class, [-1])], 0)

        results = self._group.run(count)
        placement.keep_results_in_place()
        return results

    def _binned_over_replicas(self) -> tf.Tensor:
        return self._binned(tf.convert_to_tensor(self._counts.value))

    def _in_graph(self, store: ScoreStore) -> tf.Tensor:
        used = tf.convert_to_tensor(self._used.value)

        def rank(rows: np.ndarray) -> np.ndarray:
            return self._ranked_on_host(*store.unpacked(rows))

        def exact() -> tf.Tensor:
            return tf.numpy_function(rank, [store.read_own(used)], tf.float64)

        # A graph can reach only its own replica's scores.
        if self._group.replicas > 1:
            return self._binned_over_replicas()
        spoiled = histogram.nan_count(tf.convert_to_tensor(self._counts.value)) > 0
        return tf.cond((used > self.capacity) | spoiled, self._binned_over_replicas, exact)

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


def histogram_of(metric: AUC) -> keras.Variable:
    """Returns the variable with a metric's counts, which are whole numbers."""
    return metric._counts


def figure_names(metric: AUC) -> list[str]:
    return metric._names


def name_classes(metric: AUC, names: Sequence[str]) -> None:
    """For its warnings."""
    metric._class_names = names
