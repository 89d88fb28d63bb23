"""Learning-rate schedules, counted in steps, to be given to a Keras optimizer."""

from keras.optimizers.schedules import CosineDecay, ExponentialDecay, LearningRateSchedule

__all__ = ["cosine", "one_cycle", "step_decay"]


def step_decay(learning_rate: float, every: int, factor: float = 0.1) -> LearningRateSchedule:
    """Multiplies the rate by `factor` after each `every` steps.

    Args:
        learning_rate: The rate at the start.
        every: Steps between cuts.
        factor: What each cut leaves of the rate.
    """
    return ExponentialDecay(learning_rate, every, factor, staircase=True)


def cosine(learning_rate: float, total_steps: int, warmup_steps: int = 0) -> LearningRateSchedule:
    """Rises in a line to `learning_rate`, then falls along half a cosine to zero.

    Args:
        learning_rate: The peak.
        total_steps: The run's length, with the warm-up.
        warmup_steps: The length of the rise.
    """
    return _rise_and_fall(
        learning_rate / (warmup_steps + 1), learning_rate, warmup_steps, total_steps, 0
    )


def one_cycle(learning_rate: float, total_steps: int) -> LearningRateSchedule:
    """Rises from a 25th of `learning_rate` over 30% of the steps, then falls to a 10,000th.

    Args:
        learning_rate: The peak.
        total_steps: The run's length.
    """
    return _rise_and_fall(
        learning_rate / 25, learning_rate, int(0.3 * total_steps), total_steps, 1e-4
    )


def _rise_and_fall(start: float, peak: float, rise: int, total: int, end: float) -> CosineDecay:
    if not rise:
        return CosineDecay(peak, max(total, 1), alpha=end)
    return CosineDecay(
        start, max(total - rise, 1), alpha=end, warmup_target=peak, warmup_steps=rise
    )
