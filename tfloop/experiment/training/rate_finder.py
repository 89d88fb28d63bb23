"""The range test (Smith, 2017): a short run whose rate grows at every step, and leaves nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfloop import storage
from tfloop.errors import RunError
from tfloop.experiment import user_code
from tfloop.experiment.settings import FindLrSettings
from tfloop.experiment.training import assembly, defaults
from tfloop.metrics.counts import LossByStep
from tfloop.metrics.variables import summed_on_read
from tfloop.report import markup, page
from tfloop.storage import files
from tfloop.tracking.callback import Callback

_BLOCK_STEPS, _SMOOTHING = 10, 5


def run(settings: FindLrSettings, train: list[str], valid: list[str]) -> None:
    (low, high), steps = settings.rate_range, settings.range_steps
    growth = (high / low) ** (1 / (steps - 1))
    unwatched = dataclasses.replace(
        settings, log_interval=_BLOCK_STEPS, patience=None, valid_interval=None, ema_decay=None
    )
    with assembly.assembled(unwatched, None, train, valid, user_code.Objects(), False) as parts:
        schedule = keras.optimizers.schedules.ExponentialDecay(low, 1, growth)
        with parts.strategy.scope():
            optimizer = defaults.optimizer_at(parts.settings, schedule)
            counted = int(settings.accum_steps == 1)  # Metrics then come after the update.
            with summed_on_read():
                watch = _Watch(LossByStep(steps, lambda: optimizer.iterations.value - counted))
            parts.task.make_metrics = lambda training: [watch.losses]  # type: ignore[method-assign]
            trainer = parts.trainer(optimizer, callbacks=[watch], verbose=0)
        trainer.fit(
            parts.data(parts.source), steps_per_epoch=steps, batch_size=parts.settings.batch_size
        )
    if not trainer.is_chief:
        return
    rates = low * growth ** np.arange(len(watch.seen))
    best = suggestion(rates, watch.seen)
    with storage.output(settings.report) as path:
        files.write_text(path, _page(rates, watch.seen, best))
    print(f"Tried {len(rates)} rates, from {low:g} to {rates[-1]:.2g}. Plot: {settings.report}")
    if best is None:
        raise RunError(
            "The loss did not fall at any rate, so there is none to suggest. Try more "
            "--range_steps, a larger --batch_size or another --rate_range."
        )
    print(f"--learning_rate={best:.2g}")


def suggestion(rates: np.ndarray, losses: np.ndarray) -> float | None:
    """Where the loss has done most of its falling. Its lowest point is too near divergence."""
    smooth = _smoothed(losses)
    start = np.median(losses[: 2 * _SMOOTHING + 1]) if len(losses) else np.nan
    if not len(losses) or not (fall := start - smooth.min()) > 0:
        return None
    return float(rates[np.argmax(smooth <= start - 0.8 * fall)])


def _smoothed(losses: np.ndarray) -> np.ndarray:
    spans = (losses[max(i - _SMOOTHING, 0) : i + _SMOOTHING + 1] for i in range(len(losses)))
    return np.array([span.mean() for span in spans])


class _Watch(Callback):
    """Reads the losses between blocks, and ends the test once they have run away."""

    def __init__(self, losses: LossByStep) -> None:
        self.losses, self.seen = losses, np.zeros(0)

    def on_record(self, trainer: Any, record: Mapping[str, Any]) -> None:
        self.seen = self.losses.means()
        ran_away = len(self.seen) > 2 * _BLOCK_STEPS and (
            np.median(self.seen[-_BLOCK_STEPS:]) > 2 * abs(np.median(self.seen[:_BLOCK_STEPS]))
        )
        # A skipped step keeps its rate, so the next is skipped too, unless float16 is rescaling.
        if ran_away or record["skipped_steps"] >= 2 * _BLOCK_STEPS - _SMOOTHING:
            trainer.stop()


def _page(rates: np.ndarray, losses: np.ndarray, best: float | None) -> str:
    plots, parts = page.plotting()
    if plots and len(losses):
        image = plots.range_test(rates, losses, _smoothed(losses), best)
        parts.append(
            markup.tag("div", markup.plot("Loss by learning rate", image), style="max-width:640px")
        )
    advice = f"Suggested: --learning_rate={best:.2g}" if best else "The loss did not fall."
    return markup.document(
        "Range test", [markup.tag("h1", "Range test"), markup.tag("p", advice), *parts]
    )
