"""This worker's replicas, and their place among those of all workers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce

from tfloop.cluster import lost_workers, placement
from tfloop.cluster.exchange import Exchange


class ReplicaGroup:
    """The replicas and workers of a strategy.

    Attributes:
        replicas: How many replicas all workers have together.
        local_replicas: How many of them this worker has.
        first_replica: The number, among all replicas, of this worker's first.
        workers: How many workers there are.
        index: This worker's number.
        is_chief: Whether this is worker 0, which prints and writes.
        exchange: Sends messages between the workers' hosts.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas: int = strategy.num_replicas_in_sync
        self.local_replicas = 1
        self.first_replica = 0
        self._local_numbers: Any = 0
        if self.replicas > 1:
            numbers = strategy.experimental_local_results(self._per_replica(lambda number: number))
            self.local_replicas = len(numbers)
            self.first_replica = numbers[0]
            self._local_numbers = self._per_replica(lambda number: number - self.first_replica)
        self.workers = self.replicas // self.local_replicas
        self.index = self.first_replica // self.local_replicas
        self.is_chief = self.index == 0
        self.exchange = Exchange(self.workers, self.index, lambda: self.host)
        extended = strategy.extended
        if self.workers > 1 and "_create_variable" not in vars(extended):
            # The chief broadcasts each new variable's value, so making one waits for all workers.
            extended._create_variable = lost_workers.watching_workers()(extended._create_variable)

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
        """Whether the replicas are GPUs."""
        return "GPU" in self.devices[0]

    @property
    def on_host(self) -> bool:
        """Whether the host is itself one of the replicas, so that no value has far to go."""
        return self.host in self.devices

    def run(self, function: Callable[[int], Any]) -> tuple[Any, ...]:
        """Calls `function(r)` on each local replica r; returns their results."""
        with contextlib.ExitStack() as scopes:
            if self.replicas == 1:  # The default strategy would take the device of the loop.
                scopes.enter_context(tf.device(self.devices[0]))
            if not self.on_host and tf.inside_function():
                scopes.enter_context(placement.shapes_on_host(self.host))
            results = self.strategy.run(function, args=(self._local_numbers,))
        return self.strategy.experimental_local_results(results)

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Inside `run`: the sum over all replicas, with a gradient."""
        replica = tf.distribute.get_replica_context()
        across = self._cross_device_ops
        if not isinstance(across, CollectiveAllReduce):
            return replica.all_reduce("SUM", tensor)

        # The bare collective: `all_reduce` would add copies, and a size worked out on the GPU.
        def launch(strategy: tf.distribute.Strategy, values: Any) -> Any:
            parts = strategy.experimental_local_results(values)
            sums = [launcher.all_reduce(part) for launcher, part in zip(across._launchers, parts)]
            return self._per_replica(lambda number: sums[number - self.first_replica])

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

    def watching_workers(self) -> contextlib.AbstractContextManager[None]:
        """Wraps anything that holds a collective, so that a lost worker cannot hang it."""
        if self.workers == 1:
            return contextlib.nullcontext()
        return lost_workers.watching_workers()

    def _per_replica(self, value_for: Callable[[int], Any]) -> Any:
        """Makes a distributed value from each local replica's number among all replicas."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_for(context.replica_id_in_sync_group)
        )
