"""This worker's place among all workers, and the host-side exchanges between them."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce

from tfloop.cluster import placement
from tfloop.cluster.watchdog import watchdog
from tfloop.errors import InputError, RunError
from tfloop.pools import Pool

# Far above the keys that tf.distribute hands out.
_KEY = 1 << 29
_LARGEST_MESSAGE = 1 << 24
_LOST = "A worker was lost or is stuck. The same command continues from the last checkpoint."
_NETWORK_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
)


class ReplicaGroup:
    """The replicas and workers of a strategy. With one worker, no exchange costs anything.

    Every worker must make the same exchanges in the same order.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        self.local_replicas = 1
        self.first_replica = 0
        self._numbers: Any = 0
        if self.replicas > 1:
            spread = strategy.experimental_distribute_values_from_function
            ids = strategy.experimental_local_results(spread(lambda c: c.replica_id_in_sync_group))
            self.local_replicas, self.first_replica = len(ids), ids[0]
            self._numbers = spread(lambda c: c.replica_id_in_sync_group - self.first_replica)
        self.workers = self.replicas // self.local_replicas
        self.index = self.first_replica // self.local_replicas
        self.is_chief = self.index == 0
        extended = strategy.extended
        if self.workers > 1 and "_create_variable" not in vars(extended):
            # The chief broadcasts each new variable's value, so making one waits for all workers.
            extended._create_variable = self.waiting()(extended._create_variable)

    @functools.cached_property
    def devices(self) -> list[str]:
        """The full name of each local replica's device."""
        if self.replicas > 1:
            return list(self.strategy.extended.worker_devices)
        with tf.init_scope():
            return [self.copies(self.local_variable(0.0))[0].device]

    @property
    def host(self) -> str:
        """This worker's first CPU device."""
        device = tf.DeviceSpec.from_string(self.devices[0])
        return device.replace(device_type="CPU", device_index=0).to_string()

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.devices[0]

    def run(self, function: Any) -> tuple[Any, ...]:
        """Calls `function(r)` on each local replica r; returns their results."""
        with contextlib.ExitStack() as scopes:
            if self.replicas == 1:  # The default strategy would take the device of the loop.
                scopes.enter_context(tf.device(self.devices[0]))
            if self.host not in self.devices and tf.inside_function():
                scopes.enter_context(placement.shapes_on_host(self.host))
            results = self.strategy.run(function, args=(self._numbers,))
        return self.strategy.experimental_local_results(results)

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Inside `run`: the sum over all replicas, with a gradient."""
        replica, across = tf.distribute.get_replica_context(), self._cross_device_ops
        if not isinstance(across, CollectiveAllReduce):
            return replica.all_reduce("SUM", tensor)

        # The bare collective: `all_reduce` would add copies, and a size worked out on the GPU.
        def launch(strategy: tf.distribute.Strategy, values: Any) -> Any:
            parts = strategy.experimental_local_results(values)
            sums = [launcher.all_reduce(part) for launcher, part in zip(across._launchers, parts)]
            return strategy.experimental_distribute_values_from_function(
                lambda c: sums[c.replica_id_in_sync_group - self.first_replica]
            )

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> Any:
            return replica.merge_call(launch, args=(value,)), self.all_sum

        return summed(tensor)

    @property
    def collective(self) -> str:
        """How gradients are summed over the replicas, in words; nothing for one replica."""
        across = self._cross_device_ops
        if not isinstance(across, CollectiveAllReduce):
            return "" if across is None else type(across).__name__
        if across._options.implementation.name == "NCCL" and self.on_gpu:
            return "NCCL all-reduce"
        return "ring all-reduce" + " over gRPC" * (self.workers > 1)

    @property
    def _cross_device_ops(self) -> Any:
        return getattr(self.strategy.extended, "_cross_device_ops", None)

    def copies(self, variable: Any) -> tuple[tf.Variable, ...]:
        """Each local replica's own copy of a Keras or TensorFlow variable."""
        value = variable if isinstance(variable, tf.Variable) else variable.value
        return self.strategy.experimental_local_results(value)

    def own(self, variables: Sequence[Any], replica: int) -> list[tf.Variable]:
        """One local replica's copies of several variables."""
        return [self.copies(variable)[replica] for variable in variables]

    def local_variable(self, value: Any, shape: Any = None) -> tf.Variable:
        """A variable of which each replica has its own, never reduced."""
        with self.strategy.scope():
            return tf.Variable(
                value,
                shape=shape,
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    @contextlib.contextmanager
    def waiting(self, complaint: str = _LOST) -> Iterator[None]:
        """Wraps anything that holds a collective, so that a lost worker cannot hang it."""
        if self.workers == 1:
            yield
            return
        try:
            with watchdog.waiting(complaint):
                yield
        except _NETWORK_ERRORS as error:
            raise RunError(complaint) from error

    def meet(self, complaint: str = _LOST) -> None:
        """Returns once every worker has come here."""
        self.exchange([0.0], complaint)

    def exchange(self, numbers: Sequence[float], complaint: str = _LOST) -> np.ndarray:
        """Every worker's few numbers, a row each, in one collective."""
        if self.workers == 1:
            return np.array([numbers], np.float64)
        with self.waiting(complaint):
            return self._all_gather(np.array(numbers, np.float64).view(np.int64)).view(np.float64)

    def gather(self, arrays: Mapping[str, np.ndarray]) -> list[Mapping[str, np.ndarray]]:
        """Every worker's arrays, in the workers' order. Shapes may differ between workers."""
        if self.workers == 1:
            return [arrays]
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)  # type: ignore[arg-type]
        return [dict(np.load(io.BytesIO(data))) for data in self.gather_bytes(buffer.getvalue())]

    def gather_json(self, value: Any) -> list[Any]:
        """Every worker's `value`, by way of JSON."""
        return [json.loads(data) for data in self.gather_bytes(json.dumps(value).encode())]

    def from_chief(self, work: Callable[[], Any]) -> Any:
        """The chief alone does `work`, however long. All get its JSON result or its InputError."""
        if self.workers == 1:
            return work()
        begun = (pool := Pool(1)).submit(work if self.is_chief else lambda: None)
        pool.shutdown(wait=False)
        # A short wait at a time, or the other workers would take the chief for lost.
        while not self.exchange([bool(futures.wait([begun], 1).done)]).all():
            pass
        bad_input = isinstance(fault := begun.exception(), InputError) and str(fault)
        refusal, result = self.gather_json([bad_input, None if bad_input else begun.result()])[0]
        if refusal:
            raise InputError(refusal)
        return result

    def gather_bytes(self, data: bytes) -> list[bytes]:
        if self.workers == 1:
            return [data]
        lengths = self.exchange([len(data)])[:, 0].astype(int)
        # A collective has one shape for good, so messages come in a few fixed sizes.
        size = min(_LARGEST_MESSAGE, 1 << max(10, int(lengths.max()).bit_length()))
        pieces = []
        for start in range(0, max(1, lengths.max()), size):
            message = np.frombuffer(data[start : start + size].ljust(size, b"\0"), np.int64)
            with self.waiting():
                pieces.append(self._all_gather(message))
        rows = np.concatenate(pieces, axis=1)
        return [row.tobytes()[:length] for row, length in zip(rows, lengths)]

    def _all_gather(self, message: np.ndarray) -> np.ndarray:
        with tf.device(self.host):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=np.concatenate([[self.index], message])[None],
                group_size=self.workers,
                group_key=_KEY,
                instance_key=_KEY + len(message),
                ordering_token=[],
            ).numpy()
        return np.ascontiguousarray(rows[np.argsort(rows[:, 0]), 1:])
