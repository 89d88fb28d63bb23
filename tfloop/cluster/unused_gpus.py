"""Finds out why a process that has GPUs runs on the CPU.

TensorFlow tells that only in its own log, which the commands hide.
"""

import ctypes
import ctypes.util
import functools
import glob
import os
import sys

import tensorflow as tf

from tfloop.errors import log

_DEVICE_FILES = "/dev/nvidia[0-9]*"
_DRIVER = "libcuda.so.1"
_LIBRARIES = ("cudart", "cublas", "cufft", "cusolver", "cusparse", "cudnn")
_SLURM_GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_SLURM_GPU_COUNTS = (
    "SLURM_GPUS_ON_NODE",
    "SLURM_GPUS_PER_TASK",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS",
)
_HIDING_VALUES = ("", "-1", "NoDevFiles", "none")  # As CUDA_VISIBLE_DEVICES, they hide all GPUs.
_INSTALL = "pip install 'tensorflow[and-cuda]'"


@functools.cache
def warn_once() -> None:
    """Warns if this process has GPUs that it cannot use. Only the first call does anything."""
    message = warning("This process")
    if message:
        log.warning(message)


def warning(subject: str) -> str | None:
    """Returns a warning if GPUs are present or allotted and TensorFlow has none, else None.

    Args:
        subject: How the warning names the process, such as "This process".
    """
    if tf.config.list_physical_devices("GPU"):
        return None
    evidence = _evidence_of_gpus()
    if not evidence:
        return None
    return (
        f"{subject} runs on the CPU, although {evidence}. {_likely_cause()} To use the CPU without "
        "this warning, give --cpu_replicas=1."
    )


def _evidence_of_gpus() -> str | None:
    """Returns a clause that says why this process should have GPUs, or None if nothing does."""
    for name in (*_SLURM_GPU_LISTS, *_SLURM_GPU_COUNTS):
        value = os.environ.get(name, "")
        is_count_of_none = name in _SLURM_GPU_COUNTS and value == "0"
        if value and not is_count_of_none:
            return f"Slurm has allotted it GPUs ({name}={value})"
    device_files = glob.glob(_DEVICE_FILES)
    if device_files:
        return f"this machine has {len(device_files)} NVIDIA GPU(s)"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
    if visible not in _HIDING_VALUES:
        return f"it was given GPUs (CUDA_VISIBLE_DEVICES={visible})"
    return None


def _likely_cause() -> str:
    """Returns sentences that say why TensorFlow may have found no GPU, and what to do."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in _HIDING_VALUES:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides them."
    if not tf.test.is_built_with_cuda():
        return f"This TensorFlow was built without CUDA: {_INSTALL}."
    causes = []
    driver_fault = _diagnose_driver()
    if driver_fault:
        causes.append(driver_fault)
    missing = [name for name in _LIBRARIES if not _is_installed(name)]
    if missing:
        causes.append(f"CUDA's libraries are missing ({', '.join(missing)}): {_INSTALL}.")
    if not causes:
        causes.append(f"CUDA's libraries may not be of the version that it needs: {_INSTALL}.")
    return " ".join([*causes, "TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own log."])


def _diagnose_driver() -> str | None:
    """Initializes NVIDIA's driver. Returns a sentence on why that failed, or None if it worked."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return (
            f"NVIDIA's driver ({_DRIVER}) cannot be loaded; a container must be started with "
            "access to the GPUs."
        )
    status = driver.cuInit(0)
    if status:
        return f"NVIDIA's driver does not start (CUDA error {status}); nvidia-smi may tell why."
    return None


def _is_installed(library: str) -> bool:
    """Tells whether some version of a library is in NVIDIA's Python packages or on the system."""
    library_path = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folder_patterns = [f"{glob.escape(folder)}/nvidia/*/lib" for folder in sys.path]
    folder_patterns += [glob.escape(folder) for folder in library_path]
    if any(glob.glob(f"{pattern}/lib{library}.so*") for pattern in folder_patterns):
        return True
    return ctypes.util.find_library(library) is not None
