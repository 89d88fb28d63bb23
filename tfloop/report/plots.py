"""The page's plots, as SVG. Importing this module imports matplotlib.

No text of the user's is drawn: titles are left to the page, where the browser has fonts for every
script and a dollar sign is only that.
"""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from tfloop.analysis.curves import RECALLS, Curves
from tfloop.report.series import Series

_BLUE, _ORANGE, _GREY, _GRID = "#2563eb", "#ea580c", "#64748b", "#e8ecf2"
_MOST_POINTS = 800
_MOST_MARKERS = 30
# matplotlib's tick arithmetic overflows near the largest floats, which a divergence can reach.
_LARGEST = 1e100


def over_steps(
    logged: Series,
    epochs: Series | None = None,
    valid: Series | None = None,
    best_step: float | None = None,
) -> bytes:
    """A figure over the run: at log intervals, at the ends of epochs and on validation data."""
    figure, axes = _frame(2.3, "step")
    # Figures at log intervals restart with each epoch, so they recede behind the epochs' own.
    faint = epochs is not None and epochs.values.size > 1
    _line(axes, logged, _BLUE, None if faint else "training", alpha=0.25 if faint else 1)
    if epochs is not None:
        _line(axes, epochs, _BLUE, "training" if faint or not logged.values.size else None)
    if valid is not None and valid.values.size:
        _line(axes, valid, _ORANGE, "validation")
        if best_step is not None:
            axes.axvline(best_step, color=_GREY, linewidth=0.8, linestyle=":", label="best")
        _legend(axes)
    axes.set_xlim(left=0)
    if epochs is None and logged.values.min() >= 0 and logged.values.max() > 0:
        # From zero, so that a rate's jitter does not pass for a trend.
        axes.set_ylim(0, 1.08 * min(logged.values.max(), _LARGEST))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return _svg(figure)


def roc(curves: Curves) -> bytes:
    """ROC curves, from false positive rates at each recall."""
    figure, axes = _frame(3.1, "false positive rate", "true positive rate")
    axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.6, linestyle=":")
    recalls = np.concatenate([[0], RECALLS, [1]])

    def closed(rates: np.ndarray) -> np.ndarray:
        return np.concatenate([[0], rates, [1]])

    axes.plot(closed(curves.by_class.mean(axis=0)), recalls, color=_BLUE, label="macro")
    if len(curves.by_class) > 1:
        axes.plot(closed(curves.micro), recalls, color=_ORANGE, linewidth=1.1, label="micro")
        low, high = np.percentile(curves.by_class, [10, 90], axis=0)
        axes.fill_betweenx(
            RECALLS, low, high, color=_BLUE, alpha=0.12, linewidth=0, label="80% of classes"
        )
        _legend(axes)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return _svg(figure)


def precision_recall(curves: Curves) -> bytes:
    """Precision-recall curves, from precisions at each recall."""
    figure, axes = _frame(3.1, "recall", "precision")
    axes.plot(RECALLS, curves.by_class.mean(axis=0), color=_BLUE, label="macro")
    if len(curves.by_class) > 1:
        axes.plot(RECALLS, curves.micro, color=_ORANGE, linewidth=1.1, label="micro")
        low, high = np.percentile(curves.by_class, [10, 90], axis=0)
        axes.fill_between(
            RECALLS, low, high, color=_BLUE, alpha=0.12, linewidth=0, label="80% of classes"
        )
        _legend(axes)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return _svg(figure)


def histogram(values: np.ndarray, x_label: str, y_label: str) -> bytes:
    """How values between 0 and 1 are spread."""
    figure, axes = _frame(3.1, x_label, y_label)
    counts, edges = np.histogram(values, bins=20, range=(0, 1))
    axes.bar(edges[:-1] + 0.025, counts, width=0.044, color=_BLUE, alpha=0.8)
    axes.set_xlim(-0.02, 1.02)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    return _svg(figure)


def scatter(truth: np.ndarray, said: np.ndarray) -> bytes:
    """A regression's predictions against the labels."""
    figure, axes = _frame(3.1, "true", "predicted")
    ends, stride = [truth.min(), truth.max()], -(-len(truth) // (2 * _MOST_POINTS))
    axes.plot(ends, ends, color=_GREY, linewidth=0.6, linestyle=":")
    said = np.clip(said, -_LARGEST, _LARGEST)
    axes.plot(
        truth[::stride],
        said[::stride],
        "o",
        color=_BLUE,
        alpha=0.4,
        markersize=3,
        markeredgewidth=0,
    )
    return _svg(figure)


def together(sides: Sequence[Sequence[tuple]], x_label: str, y_label: str = "") -> bytes:
    """The curves of the runs of side A and of side B."""
    figure, axes = _frame(3.1 if y_label else 2.3, x_label, y_label)
    for side, colour, label in zip(sides, (_BLUE, _ORANGE), "AB"):
        for number, curve in enumerate(side):
            _line(
                axes,
                Series(*curve),
                colour,
                None if number else label,
                1 if len(side) == 1 else 0.7,
            )
    _legend(axes)
    return _svg(figure)


def range_test(
    rates: np.ndarray, losses: np.ndarray, smooth: np.ndarray, best: float | None
) -> bytes:
    """Each step's loss by its learning rate."""
    figure, axes = _frame(2.6, "learning rate", "loss")
    _line(axes, Series(rates, losses), _BLUE, "each step", alpha=0.25)
    _line(axes, Series(rates, smooth), _BLUE, "smoothed")
    if best:
        axes.axvline(best, color=_ORANGE, linewidth=1, label="suggested")
    axes.set_xscale("log")
    axes.minorticks_off()
    # Where it runs away, it leaves the plot.
    low, room = losses.min(), 0.6 * (smooth[0] - losses.min()) or 1
    axes.set_ylim(low - 0.1 * room, smooth[0] + room)
    _legend(axes)
    return _svg(figure)


def _frame(height: float, x_label: str, y_label: str = "") -> tuple[Figure, Axes]:
    # Fixed margins: a layout engine would double the time that a plot takes.
    figure = Figure(figsize=(3.8, height), facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.14, 0.42 / height, 0.83, 1 - 0.66 / height), facecolor="white")
    axes.spines[:].set_visible(False)
    axes.grid(color=_GRID, linewidth=0.7)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelsize=8, labelcolor=_GREY)
    for axis, label in ((axes.xaxis, x_label), (axes.yaxis, y_label)):
        axis.set_label_text(label, fontsize=8, color=_GREY)
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_tick))
    return figure, axes


def _tick(value: float, _position: int) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1e3:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.0e}" if 0 < abs(value) < 1e-4 else f"{value:.5g}"


def _line(axes: Axes, series: Series, colour: str, label: str | None, alpha: float = 1) -> None:
    if not series.values.size:
        return
    steps, values = _thinned(series)
    marker = "o" if alpha == 1 and values.size <= _MOST_MARKERS else ""
    values = np.clip(values, -_LARGEST, _LARGEST)
    style = {"color": colour, "alpha": alpha, "linewidth": 1.4, "marker": marker, "markersize": 2.8}
    axes.plot(steps, values, label=label)[0].set(**style)


def _thinned(series: Series) -> Series:
    """The lowest and highest point of each stretch, so that a spike survives."""
    if series.values.size <= _MOST_POINTS:
        return series
    keep = {0, series.values.size - 1}
    for part in np.array_split(np.arange(series.values.size), _MOST_POINTS // 2):
        keep |= {part[series.values[part].argmin()], part[series.values[part].argmax()]}
    return Series(series.steps[sorted(keep)], series.values[sorted(keep)])


def _legend(axes: Axes) -> None:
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


def _svg(figure: Figure) -> bytes:
    image = io.BytesIO()
    # Not `savefig`, which would follow the user's settings for cropping and transparency.
    FigureCanvasSVG(figure).print_svg(image, metadata={"Date": None})
    return image.getvalue()
