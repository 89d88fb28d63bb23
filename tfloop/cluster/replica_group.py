"""This worker's replicas, and their indices among those of all workers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.types.experimental import TensorLike
from tensorflow.types.experimental.distributed import PerReplica

from tfloop.cluster import lost_workers, placement
from tfloop.cluster.exchange import Exchange

if TYPE_CHECKING:
    import keras

_Result = TypeVar("_Result")


class ReplicaGroup:
    """The replicas and workers of a strategy, with ways to run code on them and to sum over them.

    A *worker* is a process, and a *replica* is a device with a copy of the model. The *local*
    replicas are those of this worker, numbered from 0.

    Attributes:
        strategy: The strategy that they belong to.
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
        self._local_numbers: PerReplica | int = 0
        if self.replicas > 1:
            global_numbers = self._per_replica(lambda number: number)
            numbers_here = strategy.experimental_local_results(global_numbers)
            self.local_replicas = len(numbers_here)
            self.first_replica = numbers_here[0]
            self._local_numbers = self._per_replica(lambda number: number - self.first_replica)
        self.workers = self.replicas // self.local_replicas
        self.index = self.first_replica // self.local_replicas
        self.is_chief = self.index == 0
        self.exchange = Exchange(self.workers, self.index, host=lambda: self.host)
        if self.workers > 1:
            _watch_variable_creation(strategy)

    @functools.cached_property
    def devices(self) -> list[str]:
        """The full name of each local replica's device."""
        if self.replicas > 1:
            return list(self.strategy.extended.worker_devices)
        # The default strategy names no device, so look where it puts a variable.
        with tf.init_scope():
            probe = self.local_variable(0.0)
            return [self.copies(probe)[0].device]

    @property
    def host(self) -> str:
        """The full name of this worker's first CPU device."""
        device = tf.DeviceSpec.from_string(self.devices[0])
        return device.replace(device_type="CPU", device_index=0).to_string()

    @property
    def on_gpu(self) -> bool:
        """Whether the replicas are GPUs."""
        return "GPU" in self.devices[0]

    @property
    def on_host(self) -> bool:
        """Whether this worker's first CPU device is one of its replicas, as when it has no GPU."""
        return self.host in self.devices

    def run(self, function: Callable[[int], _Result]) -> tuple[_Result, ...]:
        """Calls a function on each local replica, with its index on this worker as the argument.

        Returns:
            The result of each local replica.
        """
        with contextlib.ExitStack() as scopes:
            if self.replicas == 1:  # The default strategy would use the enclosing scope's device.
                scopes.enter_context(tf.device(self.devices[0]))
            if not self.on_host and tf.inside_function():
                scopes.enter_context(placement.shapes_on_host(self.host))
            results = self.strategy.run(function, args=(self._local_numbers,))
        return self.strategy.experimental_local_results(results)

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a tensor's sum over the replicas of all workers. The sum is differentiable.

        Every replica must call it, from a function that is passed to `run`.
        """
        replica_context = tf.distribute.get_replica_context()
        reducer = self._cross_device_ops
        if not isinstance(reducer, CollectiveAllReduce):
            return replica_context.all_reduce("SUM", tensor)

        # This launches the collective op directly. `replica_context.all_reduce` would add copies,
        # and compute a size on the GPU.
        def launch(strategy: tf.distribute.Strategy, values: PerReplica) -> PerReplica:
            parts = strategy.experimental_local_results(values)
            sums = [launcher.all_reduce(part) for launcher, part in zip(reducer._launchers, parts)]
            return self._per_replica(lambda number: sums[number - self.first_replica])

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            total = replica_context.merge_call(launch, args=(value,))
            return total, self.all_sum  # The gradient of such a sum is the sum of the gradients.

        return summed(tensor)

    @property
    def collective(self) -> str:
        """How gradients are summed, as text such as "NCCL all-reduce", or "" for one replica."""
        reducer = self._cross_device_ops
        if reducer is None:
            return ""
        if not isinstance(reducer, CollectiveAllReduce):
            return type(reducer).__name__
        if reducer._options.implementation.name == "NCCL" and self.on_gpu:
            return "NCCL all-reduce"
        if self.workers > 1:
            return "ring all-reduce over gRPC"
        return "ring all-reduce"

    def copies(self, variable: "keras.Variable | tf.Variable") -> tuple[tf.Variable, ...]:
        """Returns each local replica's copy of a Keras or TensorFlow variable."""
        if not isinstance(variable, tf.Variable):
            variable = variable.value
        return self.strategy.experimental_local_results(variable)

    def copies_on(
        self, variables: Sequence["keras.Variable | tf.Variable"], replica: int
    ) -> list[tf.Variable]:
        """Returns one local replica's copy of each of several variables."""
        return [self.copies(variable)[replica] for variable in variables]

    def local_variable(
        self, value: TensorLike, shape: Sequence[int | None] | None = None
    ) -> tf.Variable:
        """Makes a variable with an independent copy on each replica. They are never combined.

        Args:
            value: The initial value of each copy.
            shape: The variable's shape, with None for a length that may change. By default it is
                that of `value`.
        """
        with self.strategy.scope():
            return tf.Variable(
                value,
                shape=shape,
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def watching_workers(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager for code that runs a collective, so that it cannot hang.

        Inside it, a lost worker causes a RunError, or the end of the process after a timeout. With
        one worker it does nothing.
        """
        if self.workers == 1:
            return contextlib.nullcontext()
        return lost_workers.watching_workers()

    @property
    def _cross_device_ops(self) -> tf.distribute.CrossDeviceOps | None:
        """The object with which the strategy reduces over its replicas, if it has one."""
        return getattr(self.strategy.extended, "_cross_device_ops", None)

    def _per_replica(self, value_for: Callable[[int], object]) -> PerReplica:
        """Makes a distributed value by calling `value_for` for each local replica.

        The function gets the replica's number among the replicas of all workers.
        """
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_for(context.replica_id_in_sync_group)
        )


def _watch_variable_creation(strategy: tf.distribute.Strategy) -> None:
    """Patches the strategy, once, so that creating a variable times out if a worker is lost.

    The chief broadcasts each new variable's value, so creating one waits for all workers.
    """
    extended = strategy.extended
    if "_create_variable" not in vars(extended):
        watched = lost_workers.watching_workers()  # A context manager serves as a decorator too.
        extended._create_variable = watched(extended._create_variable)
