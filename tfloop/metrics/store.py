"""Scores and labels kept on each replica's device, for exact AUCs."""

import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team

BYTES_PER_SCORE = 5


class ScoreStore:
    """Room for `capacity` rows on each replica. The caller keeps count of the rows in use.

    These are not Keras variables, so that a saved model does not carry the empty room.
    """

    def __init__(self, team: Team, capacity: int, classes: int) -> None:
        self._team = team
        self._capacity = capacity
        self._buffers = []
        for dtype in (tf.bool, tf.float32):
            buffer = team.local_variable(tf.zeros([0, classes], dtype), shape=[None, classes])
            for copy in team.copies(buffer):
                # Left uninitialized, host memory is only taken as it fills. The extra row
                # receives what is masked or does not fit.
                with tf.device(copy.device):
                    copy.assign(tf.raw_ops.Empty(shape=[capacity + 1, classes], dtype=dtype))
            self._buffers.append(buffer)

    def append(
        self, used: tf.Tensor, labels: tf.Tensor, scores: tf.Tensor, mask: tf.Tensor
    ) -> None:
        """Writes the unmasked rows after the `used` ones. Runs on a replica."""
        rows = used + tf.cumsum(tf.cast(mask, tf.int64), exclusive=True)
        spare = tf.constant(self._capacity, tf.int64)
        # GPUs scatter bools by int32 indices only.
        rows = tf.cast(tf.where(mask, tf.minimum(rows, spare), spare), tf.int32)
        for buffer, values in zip(self._buffers, (labels, scores)):
            tf.raw_ops.ResourceScatterUpdate(resource=buffer.handle, indices=rows, updates=values)

    def read_own(self, used: tf.Tensor) -> list[tf.Tensor]:
        """The calling replica's labels and scores."""
        rows = tf.range(tf.minimum(used, self._capacity))
        return [
            tf.raw_ops.ResourceGather(resource=buffer.handle, indices=rows, dtype=buffer.dtype)
            for buffer in self._buffers
        ]

    def read_all(self, used: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The labels and scores of all replicas of all workers, given the local row counts."""
        local = {
            name: np.concatenate(
                [tf.gather(c, tf.range(n)).numpy() for c, n in zip(self._team.copies(buffer), used)]
            )
            for name, buffer in zip(("labels", "scores"), self._buffers)
        }
        parts = self._team.gather(local)
        if len(parts) > 1:
            local = {name: np.concatenate([part[name] for part in parts]) for name in local}
        return local["labels"], local["scores"]
