"""The message for a device that runs out of memory."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tfloop.cluster.lost_workers import cause_of
from tfloop.errors import RunError


@contextlib.contextmanager
def explained(advice: str) -> Iterator[None]:
    """Re-raises an out-of-memory error in the `with` block as a RunError that has `advice`."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        cause = cause_of(error)
        # A pipeline that has too many files open, or a full disk, raises the same class.
        is_about_memory = "OOM" in cause or "memory" in cause.lower() or "allocat" in cause
        if not is_about_memory:
            raise
        raise RunError(f"A device ran out of memory. {advice} TensorFlow says: {cause}") from error


def explained_for_inference() -> contextlib.AbstractContextManager[None]:
    """Returns a context that re-raises running out of memory with advice for inference."""
    return explained("Use smaller batches, which give the same results.")


def advice_for_training(
    batch_size: int | None, accum_steps: int, replicas: int, has_folder: bool
) -> str:
    """Returns advice on how to take the same steps with more and smaller batches.

    Args:
        batch_size: The examples in a global batch, or None if the user's data decides that.
        accum_steps: The batches in a step.
        replicas: The replicas of all workers.
        has_folder: Whether the run is saved, and so cannot resume with other settings.
    """
    new_run = ""
    if has_folder:
        new_run = " A run that has a checkpoint needs a new model_dir for that."
    if batch_size is None:
        return (
            f"Halve the size of the data's batches, and set accum_steps={2 * accum_steps}. A step "
            f"then has the same examples.{new_run}"
        )
    if batch_size <= replicas:
        return (
            f"batch_size={batch_size} is at most one example a replica already. Use shorter "
            "inputs, a smaller model or mixed precision."
        )
    # The fewest equal parts into which a batch divides.
    parts = next(count for count in range(2, batch_size + 1) if batch_size % count == 0)
    return (
        f"Try batch_size={batch_size // parts} with accum_steps={accum_steps * parts}, which keeps "
        f"the {batch_size * accum_steps} examples of a step.{new_run}"
    )
