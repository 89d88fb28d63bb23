"""The choice of a `tf.distribute` strategy."""

import contextlib
import functools
import os

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context

from tfloop.cluster import gpus, unused_gpus
from tfloop.cluster.environment import Cluster, described_cluster
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.cluster.watchdog import DEFAULT_TIMEOUT, watchdog
from tfloop.errors import InputError, RunError, log

_TOO_LATE = "Call make_strategy() first, before any tensor, data set or model is made."
_joined: list[tf.distribute.Strategy] = []


def make_strategy(
    *, cpu_replicas: int | None = None, worker_timeout: float = DEFAULT_TIMEOUT, nccl: bool = True
) -> tf.distribute.Strategy:
    """The strategy for this process. Call it before any other use of TensorFlow.

    That is the cluster which `TF_CONFIG` or Slurm describes, else a `MirroredStrategy` over every
    local GPU. A single device gets the default strategy, which is faster.

    Args:
        cpu_replicas: Use this many logical CPU devices instead of GPUs.
        worker_timeout: Seconds that a worker waits for the others before it exits with status 1.
        nccl: False sums the gradients of GPUs without NCCL, which is slower.
    """
    if cpu_replicas is not None and cpu_replicas < 1:
        raise InputError(f"cpu_replicas must be at least 1, not {cpu_replicas}.")
    watchdog.timeout = worker_timeout
    cluster = described_cluster()
    if not cluster:
        return local_strategy(cpu_replicas, nccl)
    if cpu_replicas and cpu_replicas > 1:
        raise InputError("A CPU worker has one replica. Drop cpu_replicas in a cluster.")
    try:
        if not _joined:  # A process can join only once.
            _joined.append(_join(cluster, on_cpu=bool(cpu_replicas), nccl=nccl))
        return _joined[0]
    except RunError:
        raise
    except RuntimeError as error:
        raise InputError(f"Cannot join the cluster: {error} {_TOO_LATE}") from error


def local_strategy(cpu_replicas: int | None, nccl: bool = True) -> tf.distribute.Strategy:
    """The strategy for this machine alone."""
    if not os.environ.get("TF_CONFIG", "").strip():  # TensorFlow takes an empty one for bad JSON.
        os.environ.pop("TF_CONFIG", None)
    gpus.grow_memory_as_needed()
    devices = _cpu_devices(cpu_replicas) if cpu_replicas else _gpu_devices()
    if not devices:
        unused_gpus.warn_once()
    if len(devices) > 1:
        return _mirrored(tuple(devices), collectives=nccl and not cpu_replicas)
    if cpu_replicas and _gpu_devices():
        return tf.distribute.OneDeviceStrategy(devices[0])
    return tf.distribute.get_strategy()


@functools.cache
def _mirrored(devices: tuple[str, ...], collectives: bool) -> tf.distribute.Strategy:
    """Made once: a second strategy would use the first one's keys for other collectives."""
    reduction = None if collectives else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy(list(devices), cross_device_ops=reduction)


def _gpu_devices() -> list[str]:
    return [f"/device:GPU:{i}" for i in range(len(tf.config.get_visible_devices("GPU")))]


def _cpu_devices(count: int) -> list[str]:
    with contextlib.suppress(RuntimeError):  # Already started, perhaps with enough devices.
        tf.config.set_visible_devices([], "GPU")
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )
    devices = tf.config.list_logical_devices("CPU")
    if len(devices) < count:
        raise InputError(
            f"cpu_replicas={count}, but TensorFlow has started with {len(devices)} CPU "
            f"device(s). {_TOO_LATE}"
        )
    return [device.name for device in devices[:count]]


def _join(cluster: Cluster, on_cpu: bool, nccl: bool) -> tf.distribute.Strategy:
    jobs, job, index, addresses = cluster.jobs, cluster.job, cluster.index, cluster.addresses
    own = [] if on_cpu else tf.config.get_visible_devices("GPU")
    own = [own[i] for i in cluster.step.own_gpus(len(own))] if cluster.step else own
    tf.config.set_visible_devices(own, "GPU")
    gpus.grow_memory_as_needed()
    # gRPC would send the workers' traffic to a proxy named in the environment, and hang.
    direct = [os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")]  # noqa: SIM112
    direct += [address.rpartition(":")[0].strip("[]") for address in addresses]
    os.environ["no_grpc_proxy"] = ",".join(filter(None, direct))  # noqa: SIM112
    # The coordination service takes over SIGTERM and aborts the process when a peer goes; the
    # health check complains when one finishes first. The watchdog does their work.
    context.context().configure_coordination_service("")
    CollectiveAllReduceExtended._enable_check_health = False
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(jobs),
        task_type=job,
        task_id=index,
        num_accelerators={"GPU": len(_gpu_devices())},
        rpc_layer="grpc",
    )
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(
            resolver, communication(nccl and bool(own))
        )
    except tf.errors.OpError as error:
        raise RunError(
            f"Cannot listen on {jobs[job][index]}: {error.message}. If the port is taken, choose "
            "another in TF_CONFIG, or by TFLOOP_PORT under Slurm."
        ) from error
    exchange = ReplicaGroup(strategy).exchange
    exchange.meet(f"Not every worker arrived of {', '.join(addresses)}.")
    if not on_cpu:
        # Only the chief's warnings are shown, and it may be another node that lacks a library.
        warning = exchange.first_complaint(unused_gpus.warning(f"The worker at {jobs[job][index]}"))
        if warning:
            log.warning(warning)
    identities = gpus.identities([int(gpu.name.rpartition(":")[2]) for gpu in own])
    held = exchange.json_to_chief(identities)
    exchange.run_on_chief(lambda: gpus.require_own(held, may_share=not nccl and not cluster.step))
    if nccl and own and cluster.step and cluster.step.hides_neighbours_gpus:
        log.warning(
            "Slurm has bound GPUs to tasks that share a node, as --gpus-per-task does. NCCL may "
            f"then fail with 'invalid device ordinal'. If it does, {gpus.SLURM_ADVICE}"
        )
    return strategy


def communication(nccl: bool) -> tf.distribute.experimental.CommunicationOptions:
    """Spelled out, since TensorFlow's own choice between workers is never NCCL."""
    kinds = tf.distribute.experimental.CommunicationImplementation
    return tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if nccl else kinds.RING
    )
