"""A step's gradients and counts, and their packing into a few vectors for the all-reduce."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

# How many numbers follow the gradients in the packed form: `units` and `faults`.
_COUNTS = 2
_FLOAT32_BYTES = 4
_BUCKET_BYTES = 32 << 20
_MOST_BUCKETS = 8


class GradientSums(NamedTuple):
    """Gradients and two counts, which are summed over replicas and over accumulated batches.

    Attributes:
        gradients: The gradients of the scaled loss, summed over the examples, in float32.
        units: What the loss is a mean over: the number of examples or tokens.
        faults: Zero, unless the loss or a layer's state is not finite.
    """

    gradients: list[tf.Tensor]
    units: tf.Tensor
    faults: tf.Tensor


def packed_size(weights: Sequence[keras.Variable]) -> int:
    """Returns the total length of `pack`'s vectors if each of `weights` has a gradient."""
    return _size(weights) + _COUNTS


def bucket_count(weights: Sequence[keras.Variable]) -> int:
    """Returns in how many collectives the gradients of `weights` are summed over the replicas.

    With several, the last layers' gradients travel while the others are still being computed.
    Small models gain nothing by that, and get one.
    """
    full_buckets = _FLOAT32_BYTES * _size(weights) // _BUCKET_BYTES
    return min(max(full_buckets, 1), _MOST_BUCKETS)


def pack(sums: GradientSums, buckets: int = 1) -> list[tf.Tensor]:
    """In a graph: flattens the gradients and the counts into at most `buckets` vectors.

    They keep their order, and the vectors are of similar length.
    """
    parts = [tf.reshape(part, [-1]) for part in tf.nest.flatten(sums)]
    sizes = np.array([part.shape[0] for part in parts])
    # Each part goes whole into the bucket in which its middle lies.
    middles = sizes.cumsum() - sizes / 2
    bucket_of_part = middles * buckets // sizes.sum()
    # The counts are not worth a bucket, so they join the last gradient, if there is one.
    last_gradient = max(len(sums.gradients) - 1, 0)
    bucket_of_part[-_COUNTS:] = bucket_of_part[last_gradient]
    vectors = []
    for bucket in np.unique(bucket_of_part):
        members = [parts[index] for index in np.flatnonzero(bucket_of_part == bucket)]
        vectors.append(tf.concat(members, axis=0))
    return vectors


def unpack(vectors: Sequence[tf.Tensor], shapes: Sequence[Sequence[int]]) -> GradientSums:
    """In a graph: reverses `pack`, given the gradients' shapes. Padding at the end is dropped."""
    sizes = [math.prod(shape) for shape in shapes] + [1] * _COUNTS
    parts: list[tf.Tensor] = []
    for vector in vectors:
        sizes_left = sizes[len(parts) :]
        part_count = np.searchsorted(np.cumsum(sizes_left), vector.shape[0], side="right")
        sizes_in_vector = sizes_left[:part_count]
        parts += tf.split(vector[: sum(sizes_in_vector)], sizes_in_vector)
    *flat_gradients, units, faults = parts
    gradients = [tf.reshape(flat, shape) for flat, shape in zip(flat_gradients, shapes)]
    return GradientSums(gradients, units[0], faults[0])


def _size(weights: Sequence[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
