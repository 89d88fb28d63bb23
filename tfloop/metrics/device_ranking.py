"""Exact AUCs, worked out on the replicas that hold the scores.

Both areas follow from counts: for each positive example, how many negatives and how many positives
score at least as high. So the scores never leave their replicas. The replicas share only the scores
of their positives, which serve as thresholds. Each then counts its own scores against those
thresholds, and the counts are summed.

Memory is bounded twice over. A replica takes its scores a chunk at a time, and very many positives
are taken in several rounds.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.metrics.store import ScoreStore
from tfloop.util.graphs import traced

_SCORES_IN_A_CHUNK = 1 << 21
_POSITIVES_IN_A_ROUND = 1 << 20
# A CPU works on several numbers at once, and rounds `exp` otherwise for those left over. With a
# multiple of this many rows none is left over, so equal rows get equal log-probabilities.
_ROW_MULTIPLE = 64


class _Thresholds(NamedTuple):
    """The positives of one round, from all replicas. Some slots may be empty.

    Attributes:
        scores: Their scores in rising order, for the ranking of all classes together.
        keys: Their keys in rising order, for the ranking of each class. See `_keys`.
        classes: For each of `keys`, its class. An empty slot has the number after the last class.
        score_bins: For each of `keys`, the bin that its score falls in among `scores`.
    """

    scores: tf.Tensor
    keys: tf.Tensor
    classes: tf.Tensor
    score_bins: tf.Tensor


class DeviceRanking:
    """Ranks the scores in a store. Every worker must call `areas` together.

    Args:
        group: The replicas that hold the store.
        store: The scores and labels. A NaN score marks an unknown label.
        classes: How many classes there are.
        softmax: Whether the scores are logits that rank by their log-probabilities.
    """

    def __init__(self, group: ReplicaGroup, store: ScoreStore, classes: int, softmax: bool) -> None:
        self._group = group
        self._store = store
        self._classes = classes
        self._softmax = softmax
        self._traced_begin = traced(self._rank_begin)
        self._traced_collect = traced(self._rank_collect)
        self._traced_share = traced(self._rank_share)
        self._traced_count = traced(self._rank_count)
        self._traced_finish = traced(self._rank_finish)

    def areas(self, rows: list[int], most_positives: int, totals: np.ndarray) -> np.ndarray:
        """Returns AUC-ROC and average precision, in an array of shape (2, classes + 1).

        The last column is over all (example, class) pairs. Both are NaN for a class that lacks
        positives or negatives.

        Args:
            rows: How many rows of the store each local replica has filled.
            most_positives: The most positive labels that any replica of any worker holds.
            totals: The negatives and positives of each class on all replicas, as (2, classes).
        """
        slots = self._slots_for(most_positives)
        chunks = self._chunks(rows)
        sums = np.zeros((2, self._classes + 1))
        for first in range(0, most_positives, slots):
            sums += self._one_round(chunks, first, slots, totals)
        negatives, positives = np.column_stack([totals, totals.sum(axis=1)])
        defined = (negatives > 0) & (positives > 0)
        wrong_pairs, precisions = sums[:, defined]
        areas = np.full(sums.shape, np.nan)
        areas[0, defined] = 1 - wrong_pairs / (positives * negatives)[defined]
        areas[1, defined] = precisions / positives[defined]
        return areas

    def _slots_for(self, positives: int) -> int:
        """Returns how many positives a replica shares in a round.

        It is a power of two, because each new size is traced again.
        """
        wanted = 1 << max(positives - 1, 0).bit_length()
        return min(wanted, max(_POSITIVES_IN_A_ROUND // self._group.replicas, 1))

    def _chunks(self, rows: list[int]) -> list[list[tf.Tensor]]:
        """Returns, for each chunk and local replica, its start, its stop and the rows in use."""
        most = max(*rows, 1)
        count = math.ceil(most * self._classes / _SCORES_IN_A_CHUNK)
        height = _ROW_MULTIPLE * math.ceil(most / count / _ROW_MULTIPLE)
        return [
            [tf.constant([start, start + height, used], tf.int64) for used in rows]
            for start in range(0, most, height)
        ]

    def _one_round(
        self, chunks: list[list[tf.Tensor]], first: int, slots: int, totals: np.ndarray
    ) -> np.ndarray:
        """Returns the sums of `_rank_finish` for each replica's positives from its `first` on."""
        collected, next_slots = self._traced_begin(np.int64(first), slots)
        for chunk in chunks:
            collected, next_slots = self._traced_collect(chunk, collected, next_slots)
        with self._group.watching_workers():
            thresholds, counts = self._traced_share(collected)
            for chunk in chunks:
                counts = self._traced_count(chunk, thresholds, counts)
            return self._traced_finish(thresholds, counts, totals).numpy()

    def _on_replicas(self, step: Any) -> tuple[Any, ...]:
        """Traces `step(replica)`, which gives a pair, and returns its two parts by replica."""
        results = self._group.run(step)
        placement.keep_results_in_place()
        return tuple(zip(*results))

    def _read(self, replica: int, chunk: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns a chunk's float64 scores, its positive labels, and which labels are known."""
        start, stop, used = tf.unstack(chunk)
        rows = tf.range(start, stop)
        positive, scores = self._store.read_rows(replica, tf.minimum(rows, used))
        known = (rows < used)[:, None] & ~tf.math.is_nan(scores)
        scores = tf.cast(scores, tf.float64)
        if self._softmax:
            scores -= tf.reduce_max(scores, 1, keepdims=True)
            scores -= tf.math.log(tf.reduce_sum(tf.exp(scores), 1, keepdims=True))
        return tf.where(known, scores, np.float64(0)), positive & known, known

    def _rank_begin(self, first: tf.Tensor, slots: int) -> tuple[Any, ...]:
        """Gives each replica empty slots, and the slot to fill next.

        That slot is negative, so that the `first` positives, which earlier rounds took, get none.
        """

        def step(replica: int) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.zeros([slots, 2], tf.float64), -first

        return self._on_replicas(step)

    def _rank_collect(self, chunk: Any, collected: Any, next_slots: Any) -> tuple[Any, ...]:
        """Puts a chunk's positives into the next slots, each as its score and its class plus one.

        Those that come before the first slot or after the last belong to other rounds.
        """

        def step(replica: int) -> tuple[tf.Tensor, tf.Tensor]:
            scores, positive, _ = self._read(replica, chunk[replica])
            places = tf.where(positive)
            classes = tf.cast(places[:, 1], tf.float64)
            entries = tf.stack([tf.gather_nd(scores, places), classes + 1], 1)
            ones = tf.ones_like(places[:, 1])
            slot = next_slots[replica] + tf.cumsum(ones, exclusive=True)
            slots = collected[replica].shape[0]
            # A segment sum drops the entries whose segment is negative.
            slot = tf.where(slot < slots, tf.maximum(slot, -1), np.int64(-1))
            placed = tf.math.unsorted_segment_sum(entries, slot, slots)
            return collected[replica] + placed, next_slots[replica] + tf.reduce_sum(ones)

        return self._on_replicas(step)

    def _rank_share(self, collected: Any) -> tuple[Any, ...]:
        """Gives each replica the positives of all replicas as thresholds, and empty counts."""
        group = self._group

        def step(replica: int) -> tuple[_Thresholds, tf.Tensor]:
            entries = collected[replica]
            slots = entries.shape[0]
            if group.replicas > 1:
                before = group.first_replica + replica
                after = group.replicas - before - 1
                entries = group.all_sum(tf.pad(entries, [[before * slots, after * slots], [0, 0]]))
            scores, classes = tf.unstack(entries, axis=1)
            classes = tf.where(classes > 0, classes - 1, np.float64(self._classes))
            sorted_scores = tf.sort(scores)
            bins = _bin_count(sorted_scores)
            keys = tf.sort(_keys(classes, _bins(sorted_scores, scores), bins))
            whole_keys = tf.cast(keys, tf.int64)
            thresholds = _Thresholds(sorted_scores, keys, whole_keys // bins, whole_keys % bins)
            return thresholds, tf.zeros([2, 2, bins], tf.float64)

        return self._on_replicas(step)

    def _rank_count(self, chunk: Any, thresholds: Any, counts: Any) -> tuple[tf.Tensor, ...]:
        """Adds a chunk to the counts, whose axes are (by score or by key, label, bin)."""

        def step(replica: int) -> tf.Tensor:
            own: _Thresholds = thresholds[replica]
            scores, positive, known = self._read(replica, chunk[replica])
            bins = _bin_count(own.scores)
            by_score = _bins(own.scores, scores)
            classes = tf.range(self._classes, dtype=tf.float64)
            by_key = _bins(own.keys, _keys(classes, by_score, bins))
            offsets = tf.cast(positive, tf.int64) * bins
            weights = tf.cast(known, tf.float64)
            added = [
                tf.math.unsorted_segment_sum(weights, offsets + place, 2 * bins)
                for place in (by_score, by_key)
            ]
            return counts[replica] + tf.reshape(tf.stack(added), [2, 2, bins])

        results = self._group.run(step)
        placement.keep_results_in_place()
        return results

    def _rank_finish(self, thresholds: Any, counts: Any, totals: tf.Tensor) -> tf.Tensor:
        """Returns two sums over the round's positives, for each class and then for all together.

        The first is of the negatives that outscore a positive, where a tie counts half. The second
        is of the precision at a positive's score.
        """

        def step(replica: int) -> tf.Tensor:
            own: _Thresholds = thresholds[replica]
            by_score, by_key = tf.unstack(counts[replica])
            tallies = tf.stack(
                [_tally(by_score, own.score_bins), _tally(by_key, _bins(own.keys, own.keys))]
            )
            if self._group.replicas > 1:
                tallies = self._group.all_sum(tallies)
            pooled, by_class = tf.unstack(tallies)
            # All keys of the later classes are higher too, and must not count.
            later = tf.cumsum(tf.pad(totals, [[0, 0], [0, 1]]), 1, exclusive=True, reverse=True)
            by_class -= tf.pad(tf.gather(later, own.classes, axis=1), [[0, 1], [0, 0]])
            class_sums = self._sum_by_class(_terms(by_class), own.classes)
            pooled_sums = self._sum_by_class(_terms(pooled), own.classes)
            pooled_sums = tf.reduce_sum(pooled_sums, 0, keepdims=True)
            return tf.transpose(tf.concat([class_sums, pooled_sums], 0))

        return self._group.run(step)[0]

    def _sum_by_class(self, terms: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Sums rows by their class, and leaves out those of empty slots."""
        return tf.math.unsorted_segment_sum(terms, classes, self._classes + 1)[:-1]


def _bins(thresholds: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns each value's bin among rising thresholds.

    A higher value never has a lower bin. The values that equal a threshold have an odd bin to
    themselves, and those between two thresholds share an even one.
    """
    flat = tf.reshape(values, [-1])
    reached = tf.searchsorted(thresholds, flat, side="right", out_type=tf.int64)
    highest_reached = tf.gather(tf.pad(thresholds, [[1, 0]], constant_values=np.nan), reached)
    bins = 2 * reached - tf.cast(highest_reached == flat, tf.int64)
    return tf.reshape(bins, tf.shape(values))


def _bin_count(thresholds: tf.Tensor) -> int:
    return 2 * thresholds.shape[0] + 1


def _keys(classes: tf.Tensor, score_bins: tf.Tensor, bins: int) -> tf.Tensor:
    """Returns whole numbers that sort by class first and by score second."""
    return classes * bins + tf.cast(score_bins, tf.float64)


def _tally(counts: tf.Tensor, bins: tf.Tensor) -> tf.Tensor:
    """Returns three rows: the negatives and the positives from each bin up, and its negatives."""
    from_bin_up = tf.cumsum(counts, 1, reverse=True)
    return tf.gather(tf.concat([from_bin_up, counts[:1]], 0), bins, axis=1)


def _terms(tally: tf.Tensor) -> tf.Tensor:
    """Returns what each positive adds to the two sums of `_rank_finish`."""
    negatives, positives, tied_negatives = tf.unstack(tally)
    precision = tf.math.divide_no_nan(positives, positives + negatives)
    return tf.stack([negatives - tied_negatives / 2, precision], 1)
