"""The GPUs that a process takes, and how TensorFlow is to use them."""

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


def grow_memory_as_needed() -> None:
    """Unless the user has chosen otherwise. By itself TensorFlow takes all of each GPU."""
    if "TF_FORCE_GPU_ALLOW_GROWTH" not in os.environ:
        for gpu in tf.config.get_visible_devices("GPU"):
            with contextlib.suppress(RuntimeError, ValueError):  # It is started, or configured.
                tf.config.experimental.set_memory_growth(gpu, True)


def identities(ordinals: Sequence[int], library: str = "libcuda.so.1") -> list[str]:
    """The driver's UUID for each GPU. Their numbers say nothing: each task's first is 0."""
    driver, found = ctypes.CDLL(library) if ordinals else None, []
    for ordinal in ordinals:
        assert driver
        device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        # The second version tells the instances of a partitioned GPU apart.
        read = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
        failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        if failed or read(uuid, device):
            raise InputError(f"The CUDA driver cannot identify GPU {ordinal}.")
        found.append(uuid.raw.hex())
    return found


def require_own(held: Sequence[Sequence[str]], *, may_share: bool) -> None:
    """Refuses workers with unequal numbers of GPUs, or with the same GPU.

    Args:
        held: The identities of each worker's GPUs.
        may_share: Whether two workers may have the same GPU.
    """
    if len(set(map(len, held))) > 1:
        counts = ", ".join(str(len(own)) for own in held)
        raise InputError(f"The workers have {counts} GPUs. Give each the same number.")
    holders: dict[str, int] = {}
    for worker, own in enumerate(held):
        for uuid in own:
            first = holders.setdefault(uuid, worker)
            if first != worker and not may_share:
                raise InputError(
                    f"Workers {first} and {worker} have the same GPU. Under Slurm, {SLURM_ADVICE} "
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
    """Turns TF32 off for a while, unless it is `allowed`. It never turns TF32 on."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(before and allowed)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
