"""A comparison of two sides, as text for the terminal and as a page."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import ModuleType

from tfloop.analysis import curves
from tfloop.analysis.comparison import Comparison, Difference
from tfloop.analysis.scores import Scores
from tfloop.report import markup, page
from tfloop.report.markup import Html, tag
from tfloop.report.series import History
from tfloop.util.formats import number, printable
from tfloop.util.tables import aligned

_CLASSES, _MOST_CURVES = 10, 6
_HEAD = ["A", "B", "B - A", "95% interval", "verdict"]
_LOWER_IS_BETTER = ("mae", "rmse")


@dataclasses.dataclass(frozen=True)
class Side:
    name: str
    scored: Sequence[Scores]
    histories: Sequence[History]
    settings: Mapping[str, object]


def text(a: Side, b: Side, found: Comparison) -> str:
    lines = [*map(printable, _introduction(a, b)), ""]
    lines += aligned([["", *_HEAD], *_rows(found.metrics)])
    if len(found.classes) > 1:
        rows = _rows(found.classes, found.class_figure)
        lines += ["", _about_classes(found), *aligned([["", *_HEAD], *rows])]
    if settings := _settings(a, b):
        lines += ["", "Settings that differ:", *aligned([["", "A", "B"], *settings])]
    return "\n".join(lines)


def render(a: Side, b: Side, found: Comparison) -> str:
    plots, parts = page.plotting()
    cards = [markup.card("Figures", markup.table(["", *_HEAD], _rows(found.metrics)))]
    if settings := _settings(a, b):
        cards.append(markup.card("Settings that differ", markup.table(["", "A", "B"], settings, 3)))
    parts += [markup.grid("tables", cards), *(_curves(a, b, plots) if plots else ())]
    if len(found.classes) > 1:
        rows = markup.table(["", *_HEAD], _rows(found.classes, found.class_figure))
        parts.append(
            markup.section("Classes", markup.card("Changed most", rows, _about_classes(found)))
        )
    opening = [tag("h1", "Comparison"), *(tag("p", line) for line in _introduction(a, b))]
    return markup.document("Comparison", opening + parts)


def _introduction(a: Side, b: Side) -> list[str]:
    counts = [len(side.scored) for side in (a, b)]
    luck = "the luck of the clips and of training."
    if max(counts) == 1:
        luck = "the luck of the clips alone. For that of training, give several seeds a side."
    elif min(counts) == 1:
        luck += " The lone run is taken to vary as the others do."
    sides = (f"{x}: {s.name}, {n} run{'s' * (n > 1)}" for x, s, n in zip("AB", (a, b), counts))
    return [*sides, f"On the same {len(a.scored[0].ids):,} clips. The intervals cover {luck}"]


def _about_classes(found: Comparison) -> str:
    return (
        f"The classes whose {found.class_figure} changed most, of {len(found.classes):,}. One in "
        "twenty looks changed by chance."
    )


def _rows(differences: Mapping[str, Difference], figure: str = "") -> list[list[str]]:
    rows = []
    for name, each in list(differences.items())[:_CLASSES]:
        better = "B" if (each.low > 0) != ((figure or name) in _LOWER_IS_BETTER) else "A"
        verdict = f"{better} is better" if each.low > 0 or each.high < 0 else "unclear"
        numbers = number(each.a, 4), number(each.b, 4), f"{each.difference:+.4f}"
        rows.append([printable(name), *numbers, f"{each.low:+.4f} to {each.high:+.4f}", verdict])
    return rows


def _settings(a: Side, b: Side) -> list[list[str]]:
    pairs = (
        (name, a.settings.get(name, "-"), b.settings.get(name, "-"))
        for name in {**a.settings, **b.settings}
    )
    return [list(map(printable, row)) for row in pairs if row[1] != row[2]]


def _curves(a: Side, b: Side, plots: ModuleType) -> list[Html]:
    learning = []
    for name in a.histories[0].metrics()[:_MOST_CURVES]:
        key = (
            f"val_{name}"
            if any(h.has(f"val_{name}") for h in (*a.histories, *b.histories))
            else name
        )
        sides = [[history.series(key, "epoch", "valid") for history in s.histories] for s in (a, b)]
        if any(series.values.size for side in sides for series in side):
            learning.append(markup.plot(key, plots.together(sides, "step")))
    traced = [
        [t for s in side.scored if not s.regression and (t := curves.trace(s))] for side in (a, b)
    ]
    ranking = []
    if all(traced):
        roc = [[(each[0].by_class.mean(0), curves.RECALLS) for each in side] for side in traced]
        recall = [[(curves.RECALLS, each[1].by_class.mean(0)) for each in side] for side in traced]
        ranking = [
            markup.plot(
                "ROC curve, macro", plots.together(roc, "false positive rate", "true positive rate")
            ),
            markup.plot(
                "Precision-recall curve, macro", plots.together(recall, "recall", "precision")
            ),
        ]
    return [
        markup.section("Training", markup.grid("plots", learning)),
        markup.section("Ranking", markup.grid("plots", ranking)),
    ]
