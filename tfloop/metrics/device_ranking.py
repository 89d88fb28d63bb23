"""Computes exact AUCs on the replicas that hold the scores.

Both areas follow from counts: for each positive example, how many negatives and how many positives
score at least as high. So the scores never leave their replicas. The replicas share only the scores
of their positives, which serve as thresholds. Each then counts its own scores against those
thresholds, and the counts are summed.

Memory is bounded in two ways. A replica takes its scores a *chunk* of rows at a time, and very
many positives are taken in several *rounds*. In a round, each replica collects its positives in a
buffer with a fixed number of rows, which are called *slots*.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tfloop.cluster import placement
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.metrics.store import ScoreStore
from tfloop.util.graphs import traced

_SCORES_IN_A_CHUNK = 1 << 21
_POSITIVES_IN_A_ROUND = 1 << 20
# A CPU's vectorized `exp` rounds differently from the scalar one that handles the remainder. With a
# multiple of this many rows there is no remainder, so equal rows get equal log-probabilities.
_ROW_MULTIPLE = 64

# One tensor for each of this worker's replicas.
_ByReplica: TypeAlias = Sequence[tf.Tensor]


class _Chunk(NamedTuple):
    """Some rows of a replica's store. Each field has the shape (rows, classes).

    Attributes:
        scores: The scores in float64, with zeros where a label is not known.
        positive: True where a label is known and positive.
        known: True where a label is known. It is false in the rows that are not in use.
    """

    scores: tf.Tensor
    positive: tf.Tensor
    known: tf.Tensor


class _Thresholds(NamedTuple):
    """The positives of one round from all replicas, against which all scores are counted.

    Each field has an element for each slot of every replica's buffer. Some slots may be empty.

    Attributes:
        scores: Their scores in ascending order, for the ranking of all classes together.
        keys: Their sort keys in ascending order, for the ranking within each class. A key is a
            whole number that sorts by class first and by score second.
        classes: For each of `keys`, its class index. An empty slot has the number of classes.
        score_bins: For each of `keys`, the bin that its score falls in among `scores`.
    """

    scores: tf.Tensor
    keys: tf.Tensor
    classes: tf.Tensor
    score_bins: tf.Tensor


class DeviceRanking:
    """Computes exact AUCs from a `ScoreStore`, on the devices. Every worker must call `areas`.

    The methods whose names begin with `_rank_` are the stages of a round. Each is traced as a graph
    of its own, and `_run_round` calls them in order.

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
        positives or negatives. Every worker must call it.

        Args:
            rows: How many rows of the store each local replica has filled.
            most_positives: The most positive labels that any replica of any worker holds.
            totals: The numbers of negative (row 0) and positive (row 1) labels of each class, over
                all replicas.
        """
        slots = self._choose_slot_count(most_positives)
        chunks = self._chunk_bounds(rows)
        sums = np.zeros((2, self._classes + 1))
        for first in range(0, most_positives, slots):
            sums += self._run_round(chunks, first, slots, totals)
        negatives, positives = np.column_stack([totals, totals.sum(axis=1)])
        defined = (negatives > 0) & (positives > 0)
        misordered_pairs, precision_sums = sums[:, defined]
        areas = np.full(sums.shape, np.nan)
        areas[0, defined] = 1 - misordered_pairs / (positives * negatives)[defined]
        areas[1, defined] = precision_sums / positives[defined]
        return areas

    def _choose_slot_count(self, positives: int) -> int:
        """Returns the size of each replica's buffer for the positives that it shares in a round.

        It is `positives` rounded up to a power of two, because each new size is traced again, but
        no more than the replica's share of `_POSITIVES_IN_A_ROUND`.
        """
        next_power_of_two = 1 << max(positives - 1, 0).bit_length()
        limit = max(_POSITIVES_IN_A_ROUND // self._group.replicas, 1)
        return min(next_power_of_two, limit)

    def _chunk_bounds(self, rows: list[int]) -> list[_ByReplica]:
        """Cuts the store into chunks of equal height, given each local replica's rows in use.

        Returns:
            For each chunk and local replica, a vector of three numbers: the chunk's first row, the
            row after its last, and the replica's rows in use.
        """
        most_rows = max(*rows, 1)
        chunk_count = math.ceil(most_rows * self._classes / _SCORES_IN_A_CHUNK)
        height = _ROW_MULTIPLE * math.ceil(most_rows / chunk_count / _ROW_MULTIPLE)
        chunks: list[_ByReplica] = []
        for start in range(0, most_rows, height):
            chunks.append([tf.constant([start, start + height, used], tf.int64) for used in rows])
        return chunks

    def _run_round(
        self, chunks: list[_ByReplica], first: int, slots: int, totals: np.ndarray
    ) -> np.ndarray:
        """Ranks `slots` positives of each replica, skipping the `first` that were ranked before.

        It returns this round's sums, of the shape (2, classes + 1). Row 0 counts the pairs in which
        a negative outscores a positive, and row 1 sums the precision at each positive. The last
        column is for all classes together.
        """
        collected, next_slots = self._traced_begin(np.int64(first), slots)
        for bounds in chunks:
            collected, next_slots = self._traced_collect(bounds, collected, next_slots)
        with self._group.watching_workers():
            thresholds, counts = self._traced_share(collected)
            for bounds in chunks:
                counts = self._traced_count(bounds, thresholds, counts)
            return self._traced_finish(thresholds, counts, totals).numpy()

    def _rank_begin(self, first: tf.Tensor, slots: int) -> tuple[_ByReplica, _ByReplica]:
        """Returns each replica's empty buffer for `slots` positives, and its next index to fill.

        That index starts at `-first`. Negative indices are dropped, which skips the `first`
        positives that earlier rounds have ranked.
        """

        def begin(replica: int) -> tuple[tf.Tensor, tf.Tensor]:
            return tf.zeros([slots, 2], tf.float64), -first

        return self._run_for_pairs(begin)

    def _rank_collect(
        self, bounds: _ByReplica, collected: _ByReplica, next_slots: _ByReplica
    ) -> tuple[_ByReplica, _ByReplica]:
        """Appends a chunk's positives to each replica's buffer `collected`, from `next_slots` on.

        It returns the new `collected` and `next_slots`. A slot is a row of the buffer. It holds a
        score and its class index plus one, so that zeros mean an empty slot. Positives whose slot
        would lie outside the buffer are dropped, as they belong to other rounds.
        """

        def collect(replica: int) -> tuple[tf.Tensor, tf.Tensor]:
            chunk = self._read_chunk(replica, bounds[replica])
            positions = tf.where(chunk.positive)  # The row and the class of each positive.
            classes = tf.cast(positions[:, 1], tf.float64)
            entries = tf.stack([tf.gather_nd(chunk.scores, positions), classes + 1], axis=1)
            ones = tf.ones_like(positions[:, 1])
            slot_numbers = next_slots[replica] + tf.cumsum(ones, exclusive=True)
            slots = collected[replica].shape[0]
            # A segment sum drops the entries whose segment is negative.
            segments = tf.where(slot_numbers < slots, tf.maximum(slot_numbers, -1), np.int64(-1))
            placed = tf.math.unsorted_segment_sum(entries, segments, slots)
            return collected[replica] + placed, next_slots[replica] + tf.reduce_sum(ones)

        return self._run_for_pairs(collect)

    def _rank_share(self, collected: _ByReplica) -> tuple[Sequence[_Thresholds], _ByReplica]:
        """Gathers the positives that all replicas have `collected`, and sorts them on each.

        Returns:
            For each local replica the sorted positives, which serve as thresholds, and for each the
            zeros to which `_rank_count` adds.
        """

        def share(replica: int) -> tuple[_Thresholds, tf.Tensor]:
            entries = self._gather_slots(replica, collected[replica])
            scores, classes_plus_one = tf.unstack(entries, axis=1)
            is_filled = classes_plus_one > 0
            classes = tf.where(is_filled, classes_plus_one - 1, np.float64(self._classes))
            sorted_scores = tf.sort(scores)
            bin_count = _bin_count(sorted_scores)
            keys = tf.sort(_make_keys(classes, _find_bins(sorted_scores, scores), bin_count))
            whole_keys = tf.cast(keys, tf.int64)
            thresholds = _Thresholds(
                scores=sorted_scores,
                keys=keys,
                classes=whole_keys // bin_count,
                score_bins=whole_keys % bin_count,
            )
            return thresholds, tf.zeros([2, 2, bin_count], tf.float64)

        return self._run_for_pairs(share)

    def _rank_count(
        self, bounds: _ByReplica, thresholds: Sequence[_Thresholds], counts: _ByReplica
    ) -> _ByReplica:
        """Counts a chunk's labels by their bins among the thresholds, and adds that to `counts`.

        The counts have the axes (ranking, label, bin). Ranking 0 is by score, for all classes
        together. Ranking 1 is by class and then by score. Label 0 is negative, and 1 positive.
        """

        def count(replica: int) -> tf.Tensor:
            local_thresholds = thresholds[replica]
            chunk = self._read_chunk(replica, bounds[replica])
            bin_count = _bin_count(local_thresholds.scores)
            score_bins = _find_bins(local_thresholds.scores, chunk.scores)
            classes = tf.range(self._classes, dtype=tf.float64)
            key_bins = _find_bins(local_thresholds.keys, _make_keys(classes, score_bins, bin_count))
            label_offsets = tf.cast(chunk.positive, tf.int64) * bin_count
            weights = tf.cast(chunk.known, tf.float64)
            new_counts = [
                tf.math.unsorted_segment_sum(weights, label_offsets + bins, 2 * bin_count)
                for bins in (score_bins, key_bins)
            ]
            return counts[replica] + tf.reshape(tf.stack(new_counts), [2, 2, bin_count])

        results = self._group.run(count)
        placement.keep_results_in_place()
        return results

    def _rank_finish(
        self, thresholds: Sequence[_Thresholds], counts: _ByReplica, totals: tf.Tensor
    ) -> tf.Tensor:
        """Returns two sums over the round's positives, for each class and then for all together.

        The shape is (2, classes + 1). Row 0 sums the number of negatives that outscore each
        positive, where a tie counts half. Row 1 sums the precision at each positive's score.
        """

        def finish(replica: int) -> tf.Tensor:
            local_thresholds = thresholds[replica]
            classes = local_thresholds.classes
            counts_by_score, counts_by_key = tf.unstack(counts[replica])
            pooled_tally = _tally(counts_by_score, local_thresholds.score_bins)
            key_bins = _find_bins(local_thresholds.keys, local_thresholds.keys)
            tallies = tf.stack([pooled_tally, _tally(counts_by_key, key_bins)])
            if self._group.replicas > 1:
                tallies = self._group.all_sum(tallies)
            pooled_tally, key_tally = tf.unstack(tallies)
            # All keys of the later classes are higher too, and must not count.
            class_tally = key_tally - _tally_of_later_classes(totals, classes)
            class_sums = self._sum_by_class(_area_terms(class_tally), classes)
            pooled_sums = self._sum_by_class(_area_terms(pooled_tally), classes)
            pooled_sums = tf.reduce_sum(pooled_sums, axis=0, keepdims=True)
            return tf.transpose(tf.concat([class_sums, pooled_sums], axis=0))

        return self._group.run(finish)[0]  # Every replica has the same result.

    def _run_for_pairs(
        self, function: Callable[[int], tuple[Any, tf.Tensor]]
    ) -> tuple[Sequence[Any], _ByReplica]:
        """Runs a function that returns a pair on each replica, as the last thing in a graph.

        Returns:
            The first item of each replica's pair, and the second item of each.
        """
        pairs = self._group.run(function)
        placement.keep_results_in_place()
        firsts, seconds = zip(*pairs)
        return firsts, seconds

    def _read_chunk(self, replica: int, bounds: tf.Tensor) -> _Chunk:
        """Reads a range of rows from a local replica's store.

        `bounds` holds the first row, the row after the last, and how many rows the store has in
        use. Logits of exclusive classes are turned into log-probabilities.
        """
        start, stop, used = tf.unstack(bounds)
        rows = tf.range(start, stop)
        positive, scores = self._store.read_rows(replica, tf.minimum(rows, used))
        known = (rows < used)[:, None] & ~tf.math.is_nan(scores)
        scores = tf.cast(scores, tf.float64)
        if self._softmax:
            scores -= tf.reduce_max(scores, axis=1, keepdims=True)
            scores -= tf.math.log(tf.reduce_sum(tf.exp(scores), axis=1, keepdims=True))
        return _Chunk(
            scores=tf.where(known, scores, np.float64(0)), positive=positive & known, known=known
        )

    def _gather_slots(self, replica: int, entries: tf.Tensor) -> tf.Tensor:
        """All-gathers `entries`: returns those of all replicas, concatenated in replica order."""
        group = self._group
        if group.replicas == 1:
            return entries
        slots = entries.shape[0]
        replicas_before = group.first_replica + replica
        replicas_after = group.replicas - replicas_before - 1
        # Each replica pads with zeros where the others' slots go, so the sum holds them all.
        padded = tf.pad(entries, [[replicas_before * slots, replicas_after * slots], [0, 0]])
        return group.all_sum(padded)

    def _sum_by_class(self, terms: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Sums the rows of `terms` by their index in `classes`, into one row for each class.

        Rows whose index is the number of classes stand for empty slots, and are dropped.
        """
        return tf.math.unsorted_segment_sum(terms, classes, self._classes + 1)[:-1]


def _find_bins(thresholds: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns each value's bin among thresholds that are sorted in ascending order.

    A value that equals a threshold gets an odd bin, and one between thresholds an even bin. With
    the thresholds [3, 7], the values [1, 3, 5, 7, 9] get the bins [0, 1, 2, 3, 4].
    """
    flat = tf.reshape(values, [-1])
    reached = tf.searchsorted(thresholds, flat, side="right", out_type=tf.int64)
    # The NaN in front stands for no threshold at all, and equals no value.
    padded_thresholds = tf.pad(thresholds, [[1, 0]], constant_values=np.nan)
    equals_threshold = tf.gather(padded_thresholds, reached) == flat
    bins = 2 * reached - tf.cast(equals_threshold, tf.int64)
    return tf.reshape(bins, tf.shape(values))


def _bin_count(thresholds: tf.Tensor) -> int:
    """Returns the number of bins: one at each threshold, one in each gap, and one at each end."""
    return 2 * thresholds.shape[0] + 1


def _make_keys(classes: tf.Tensor, score_bins: tf.Tensor, bin_count: int) -> tf.Tensor:
    """Returns sort keys: whole numbers in float64 that order by class, and then by score bin."""
    return classes * bin_count + tf.cast(score_bins, tf.float64)


def _tally(counts: tf.Tensor, bins: tf.Tensor) -> tf.Tensor:
    """Looks up how many labels rank at least as high as each positive.

    Args:
        counts: How many negative (row 0) and positive (row 1) labels each bin has.
        bins: The bin of each positive.

    Returns:
        A *tally*, with a column for each positive and three rows: the negatives in its bin or a
        higher one, the positives there, and the negatives in just its bin, which tie with it.
    """
    from_bin_up = tf.cumsum(counts, axis=1, reverse=True)
    negatives_in_bin = counts[:1]
    return tf.gather(tf.concat([from_bin_up, negatives_in_bin], axis=0), bins, axis=1)


def _tally_of_later_classes(totals: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """Counts, for each positive, the labels of all classes with a higher index than its own.

    Args:
        totals: How many negative (row 0) and positive (row 1) labels each class has.
        classes: The class index of each positive.

    Returns:
        A column for each positive and three rows, as from `_tally`: the negative labels, the
        positive labels, and the ties, which are always zero.
    """
    padded_totals = tf.pad(totals, [[0, 0], [0, 1]])  # For the class number of empty slots.
    later_totals = tf.cumsum(padded_totals, axis=1, exclusive=True, reverse=True)
    return tf.pad(tf.gather(later_totals, classes, axis=1), [[0, 1], [0, 0]])


def _area_terms(tally: tf.Tensor) -> tf.Tensor:
    """Returns each positive's terms in the sums for AUC-ROC and for average precision.

    Args:
        tally: A column for each positive and three rows: the numbers of negatives and of positives
            that score at least as high, and of negatives that tie with it.

    Returns:
        A row for each positive: the number of negatives that outscore it, with ties counted half,
        and the precision with its score as the threshold.
    """
    negatives, positives, tied_negatives = tf.unstack(tally)
    precision = tf.math.divide_no_nan(positives, positives + negatives)
    return tf.stack([negatives - tied_negatives / 2, precision], axis=1)
