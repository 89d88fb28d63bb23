"""The GPUs that a process takes, and the check that no two workers take the same."""

import contextlib
import ctypes
import os
from collections.abc import Sequence

import tensorflow as tf

from tfloop.errors import InputError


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
    """`held` has each worker's GPUs."""
    if len(set(map(len, held))) > 1:
        counts = ", ".join(str(len(own)) for own in held)
        raise InputError(f"The workers have {counts} GPUs. Give each the same number.")
    holders: dict[str, int] = {}
    for worker, own in enumerate(held):
        for uuid in own:
            if (first := holders.setdefault(uuid, worker)) != worker and not may_share:
                raise InputError(
                    f"Workers {first} and {worker} have the same GPU. Give each its own: with "
                    "--gpus-per-task and no --gpu-bind under Slurm, else by CUDA_VISIBLE_DEVICES."
                )
