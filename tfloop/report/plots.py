"""The page's plots, as SVG. Importing this module imports matplotlib.

No text of the user's is drawn: titles are left to the page, where the browser has fonts for every
script and a dollar sign is only that.
"""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tfloop.analysis.curves import RECALLS, Curves
from tfloop.report.series import Series

# The x and the y values of a line's points.
Line = tuple[np.ndarray, np.ndarray]

_BLUE = "#2563eb"
_ORANGE = "#ea580c"
_GREY = "#64748b"
_GRID_COLOUR = "#e8ecf2"
_FAINT = 0.25  # The opacity of a noisy line behind a smoother one.

# The plots' sizes, in inches.
_WIDTH = 3.8
_LOW = 2.3
_MEDIUM = 2.6
_TALL = 3.1
_BOTTOM_MARGIN = 0.42
_VERTICAL_MARGINS = 0.66

_UNIT_RANGE = (-0.02, 1.02)  # From 0 to 1, with room for a line along either edge.
_TICK_STEPS = [1, 2, 5, 10]
_BAND_PERCENTILES = (10, 90)
_BAND_LABEL = "80% of classes"
_HISTOGRAM_BINS = 20
_MOST_POINTS = 800
_MOST_DOTS = 1600
_MOST_MARKERS = 30
# matplotlib's tick arithmetic overflows near the largest floats, which a divergence can reach.
_LARGEST = 1e100


def over_steps(
    logged: Series,
    epochs: Series | None = None,
    valid: Series | None = None,
    best_step: float | None = None,
) -> bytes:
    """Plots one quantity over the steps of a run.

    Args:
        logged: Its values at the log intervals.
        epochs: Its values at the ends of epochs. It is None for a diagnostic, such as the speed.
        valid: Its values on validation data.
        best_step: The step of the best weights, which is marked if there are validation values.
    """
    figure, axes = _new_plot(_LOW, "step")
    _draw_training(axes, logged, epochs)
    if valid is not None and valid.values.size:
        _draw_line(axes, valid, _ORANGE, "validation")
        if best_step is not None:
            axes.axvline(best_step, color=_GREY, linewidth=0.8, linestyle=":", label="best")
        _draw_legend(axes)
    axes.set_xlim(left=0)
    if epochs is None and logged.values.min() >= 0 and logged.values.max() > 0:
        # From zero, so that a rate's jitter does not pass for a trend.
        highest = min(logged.values.max(), _LARGEST)
        axes.set_ylim(0, 1.08 * highest)
    axes.xaxis.set_major_locator(_integer_ticks())
    return _as_svg(figure)


def _draw_training(axes: Axes, logged: Series, epochs: Series | None) -> None:
    """Draws the values at log intervals and at the ends of epochs, with one entry in the legend."""
    if epochs is None:
        _draw_line(axes, logged, _BLUE, "training")
    elif epochs.values.size > 1 or not logged.values.size:
        # Metrics at log intervals restart with each epoch, so they recede behind the epochs' own.
        _draw_line(axes, logged, _BLUE, alpha=_FAINT)
        _draw_line(axes, epochs, _BLUE, "training")
    else:
        _draw_line(axes, logged, _BLUE, "training")
        _draw_line(axes, epochs, _BLUE)


def roc(curves: Curves) -> bytes:
    """Plots the macro ROC curve and, for several classes, the micro curve and their spread."""
    figure, axes = _new_plot(_TALL, "false positive rate", "true positive rate")
    _draw_diagonal(axes, 0, 1)
    recalls = _from_zero_to_one(RECALLS)
    axes.plot(_from_zero_to_one(curves.macro), recalls, color=_BLUE, label="macro")
    if len(curves.by_class) > 1:
        micro = _from_zero_to_one(curves.micro)
        axes.plot(micro, recalls, color=_ORANGE, linewidth=1.1, label="micro")
        low, high = np.percentile(curves.by_class, _BAND_PERCENTILES, axis=0)
        axes.fill_betweenx(
            RECALLS, low, high, color=_BLUE, alpha=0.12, linewidth=0, label=_BAND_LABEL
        )
        _draw_legend(axes)
    axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
    return _as_svg(figure)


def _from_zero_to_one(rates: np.ndarray) -> np.ndarray:
    """Adds 0 and 1 at the ends, so that a ROC curve runs from corner to corner."""
    return np.concatenate([[0], rates, [1]])


def precision_recall(curves: Curves) -> bytes:
    """Plots the macro precision by recall and, for several classes, the micro and their spread."""
    figure, axes = _new_plot(_TALL, "recall", "precision")
    axes.plot(RECALLS, curves.macro, color=_BLUE, label="macro")
    if len(curves.by_class) > 1:
        axes.plot(RECALLS, curves.micro, color=_ORANGE, linewidth=1.1, label="micro")
        low, high = np.percentile(curves.by_class, _BAND_PERCENTILES, axis=0)
        axes.fill_between(
            RECALLS, low, high, color=_BLUE, alpha=0.12, linewidth=0, label=_BAND_LABEL
        )
        _draw_legend(axes)
    axes.set(xlim=_UNIT_RANGE, ylim=_UNIT_RANGE)
    return _as_svg(figure)


def histogram(values: np.ndarray, x_label: str, y_label: str) -> bytes:
    """Plots how values between 0 and 1 are spread. NaN is left out."""
    figure, axes = _new_plot(_TALL, x_label, y_label)
    defined = values[~np.isnan(values)]
    counts, edges = np.histogram(defined, bins=_HISTOGRAM_BINS, range=(0, 1))
    centres = edges[:-1] + 0.5 / _HISTOGRAM_BINS
    axes.bar(centres, counts, width=0.044, color=_BLUE, alpha=0.8)
    axes.set_xlim(_UNIT_RANGE)
    axes.yaxis.set_major_locator(_integer_ticks())
    return _as_svg(figure)


def scatter(truth: np.ndarray, predicted: np.ndarray) -> bytes:
    """Plots a regression's predictions against the labels. Of very many, it takes every nth."""
    figure, axes = _new_plot(_TALL, "true", "predicted")
    _draw_diagonal(axes, truth.min(), truth.max())
    stride = math.ceil(len(truth) / _MOST_DOTS)
    x = truth[::stride]
    y = np.clip(predicted[::stride], -_LARGEST, _LARGEST)
    axes.plot(x, y, "o", color=_BLUE, alpha=0.4, markersize=3, markeredgewidth=0)
    return _as_svg(figure)


def two_sides(sides: Sequence[Sequence[Line]], x_label: str, y_label: str = "") -> bytes:
    """Plots a line for each run of a comparison: side A's in blue, and side B's in orange."""
    height = _TALL if y_label else _LOW
    figure, axes = _new_plot(height, x_label, y_label)
    for lines, colour, name in zip(sides, (_BLUE, _ORANGE), ("A", "B")):
        alpha = 1 if len(lines) == 1 else 0.7
        label: str | None = name
        for line in lines:
            _draw_line(axes, line, colour, label, alpha)
            label = None  # A side has one entry in the legend.
    _draw_legend(axes)
    return _as_svg(figure)


def range_test(
    rates: np.ndarray, losses: np.ndarray, smooth: np.ndarray, best: float | None
) -> bytes:
    """Plots a learning rate range test: raw and smoothed losses by rate, and the `best` rate."""
    figure, axes = _new_plot(_MEDIUM, "learning rate", "loss")
    _draw_line(axes, (rates, losses), _BLUE, "each step", alpha=_FAINT)
    _draw_line(axes, (rates, smooth), _BLUE, "smoothed")
    if best:
        axes.axvline(best, color=_ORANGE, linewidth=1, label="suggested")
    axes.set_xscale("log")
    axes.minorticks_off()
    # The axis is scaled to the loss's fall, so that a loss which runs away leaves the plot.
    first = smooth[0]
    lowest = losses.min()
    headroom = 0.6 * (first - lowest) or 1
    axes.set_ylim(lowest - 0.1 * headroom, first + headroom)
    _draw_legend(axes)
    return _as_svg(figure)


def _new_plot(height: float, x_label: str, y_label: str = "") -> tuple[Figure, Axes]:
    """Makes an empty plot in the page's style, `height` inches high."""
    figure = Figure(figsize=(_WIDTH, height), facecolor="white")
    # Fixed margins: a layout engine would double the time that a plot takes.
    figure.set_layout_engine("none")
    # The left edge, the bottom edge, the width and the height, as shares of the figure.
    box = (0.14, _BOTTOM_MARGIN / height, 0.83, 1 - _VERTICAL_MARGINS / height)
    axes = figure.add_axes(box, facecolor="white")
    axes.spines[:].set_visible(False)
    axes.grid(color=_GRID_COLOUR, linewidth=0.7)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelsize=8, labelcolor=_GREY)
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        axis.set_label_text(label, fontsize=8, color=_GREY)
        axis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
        axis.set_major_formatter(FuncFormatter(_tick_text))
    return figure, axes


def _integer_ticks() -> MaxNLocator:
    return MaxNLocator(5, integer=True, steps=_TICK_STEPS)


def _tick_text(value: float, _position: int) -> str:
    """Formats a tick's value briefly, with k for thousands and M for millions."""
    size = abs(value)
    if 1e6 <= size < 1e9:
        return f"{value / 1e6:.5g}M"
    if 1e3 <= size < 1e6:
        return f"{value / 1e3:.5g}k"
    if 0 < size < 1e-4:
        return f"{value:.0e}"
    return f"{value:.5g}"


def _draw_diagonal(axes: Axes, low: float, high: float) -> None:
    axes.plot([low, high], [low, high], color=_GREY, linewidth=0.6, linestyle=":")


def _draw_line(
    axes: Axes, line: Line, colour: str, label: str | None = None, alpha: float = 1
) -> None:
    """Draws a line, if it has points. An opaque line of few points gets a marker at each."""
    x, y = _thinned(line)
    if not y.size:
        return
    marker = "o" if alpha == 1 and y.size <= _MOST_MARKERS else ""
    (drawn,) = axes.plot(x, np.clip(y, -_LARGEST, _LARGEST), label=label)
    drawn.set(color=colour, alpha=alpha, linewidth=1.4, marker=marker, markersize=2.8)


def _thinned(line: Line) -> Line:
    """Thins a long line to the lowest and highest point of each stretch, so that spikes survive."""
    x, y = line
    if y.size <= _MOST_POINTS:
        return line
    kept = {0, y.size - 1}
    for stretch in np.array_split(np.arange(y.size), _MOST_POINTS // 2):
        kept.add(stretch[y[stretch].argmin()])
        kept.add(stretch[y[stretch].argmax()])
    indices = sorted(kept)
    return x[indices], y[indices]


def _draw_legend(axes: Axes) -> None:
    """Puts the legend in one row above the plot's right corner."""
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3,
        frameon=False,
        fontsize=8,
        labelcolor=_GREY,
        borderaxespad=0,
        handlelength=1.3,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def _as_svg(figure: Figure) -> bytes:
    image = io.BytesIO()
    # Not `savefig`, which would follow the user's settings for cropping and transparency.
    FigureCanvasSVG(figure).print_svg(image, metadata={"Date": None})
    return image.getvalue()
