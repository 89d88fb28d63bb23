"""Identifies the GPUs that a process takes, and sets how TensorFlow uses them."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tfloop.errors import InputError

SLURM_ADVICE = (
    "start one task a node with --ntasks-per-node=1 and --gpus-per-node, or give several tasks "
    "--gpu-bind=none."
)
_FIRST_WITH_TF32 = (8, 0)  # The compute capability of Ampere.
_UUID_BYTES = 16


def grow_memory_as_needed() -> None:
    """Makes TensorFlow take GPU memory only as it needs it, unless the user has chosen otherwise.

    By itself TensorFlow takes all the memory of each GPU.
    """
    if "TF_FORCE_GPU_ALLOW_GROWTH" in os.environ:
        return
    for gpu in tf.config.get_visible_devices("GPU"):
        # TensorFlow raises once it is initialized, or if the user has configured the GPU.
        with contextlib.suppress(RuntimeError, ValueError):
            tf.config.experimental.set_memory_growth(gpu, True)


def identities(ordinals: Sequence[int], library: str = "libcuda.so.1") -> list[str]:
    """Returns the UUID of each GPU, by which workers can tell whether they have the same one.

    Args:
        ordinals: The GPUs' numbers in this process. They cannot be compared between processes, as
            each process's first GPU is 0.
        library: The file of the CUDA driver. It is loaded only if there is a GPU.
    """
    if not ordinals:
        return []
    driver = ctypes.CDLL(library)
    return [_read_uuid(driver, ordinal) for ordinal in ordinals]


def _read_uuid(driver: ctypes.CDLL, ordinal: int) -> str:
    """Asks the CUDA driver for a GPU's UUID, and returns it in hexadecimal."""
    # The function's second version tells the instances of a partitioned GPU apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    device = ctypes.c_int()
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    succeeded = (
        driver.cuInit(0) == 0
        and driver.cuDeviceGet(ctypes.byref(device), ordinal) == 0
        and get_uuid(uuid, device) == 0
    )
    if not succeeded:
        raise InputError(f"The CUDA driver cannot identify GPU {ordinal}.")
    return uuid.raw.hex()


def check_assignment(uuids_by_worker: Sequence[Sequence[str]], *, may_share: bool) -> None:
    """Raises an InputError if workers have unequal numbers of GPUs, or two have the same GPU.

    Args:
        uuids_by_worker: The UUIDs of each worker's GPUs.
        may_share: Whether two workers may have the same GPU.
    """
    counts = [len(uuids) for uuids in uuids_by_worker]
    if len(set(counts)) > 1:
        listed_counts = ", ".join(map(str, counts))
        raise InputError(f"The workers have {listed_counts} GPUs. Give each the same number.")
    if may_share:
        return
    first_holders: dict[str, int] = {}
    for worker, uuids in enumerate(uuids_by_worker):
        for uuid in uuids:
            holder = first_holders.setdefault(uuid, worker)
            if holder != worker:
                raise InputError(
                    f"Workers {holder} and {worker} have the same GPU. Under Slurm, {SLURM_ADVICE} "
                    "Elsewhere, give each worker its own by CUDA_VISIBLE_DEVICES."
                )


def uses_tf32() -> bool:
    """Tells whether the GPUs round the inputs of matrix products and convolutions to TF32."""
    if not tf.config.experimental.tensor_float_32_execution_enabled():
        return False
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        if details.get("compute_capability", (0, 0)) >= _FIRST_WITH_TF32:
            return True
    return False


@contextlib.contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Turns TF32 off inside the `with` block, unless it is `allowed`. It never turns TF32 on."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(was_enabled and allowed)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
