"""Which validation figure is watched, and which way is better."""

import dataclasses
import math
import re
from collections.abc import Mapping

from tfloop.errors import InputError, nearest

_LOWER = re.compile(
    r"loss|error|perplexity|entropy|hinge|distance|divergence|poisson|logcosh|false_"
    r"|(^|_)(mse|mae|rmse|mape|msle|wer|cer|eer|ter|nll|ppl)(_|$)"
)
_HIGHER = re.compile(
    r"auc|acc|precision|recall|sensitivity|specificity|similarity|correlation|iou|bleu|rouge|chrf"
    r"|lrap|true_|(^|_)(f1|f2|fbeta|r2|map|mcc|kappa|dice)(_|$)"
)

_BUILT_IN = re.compile(r"_(auc_(roc|pr)(_micro)?|f1|accuracy|r2)$")


@dataclasses.dataclass(frozen=True)
class Monitor:
    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str | None) -> "Monitor":
        """From `val_f1`, `f1`, or, where the name does not tell the direction, `val_mine:max`."""
        name, _, mode = (text or "loss").partition(":")
        name = name if name.startswith("val_") else f"val_{name}"
        # The name of a head may hold any word, so a built-in figure at the end decides.
        figure = last[0] if (last := _BUILT_IN.search(name)) else name.lower()
        lower, higher = _LOWER.search(figure), _HIGHER.search(figure)
        if mode not in ("min", "max") and (mode or not (lower or higher)):
            raise InputError(
                f"Is a higher or a lower {name} better? Write monitor as {name}:max or {name}:min."
            )
        return cls(name, mode == "max" if mode else not lower)

    def value(self, figures: Mapping[str, float]) -> float:
        if self.name not in figures:
            raise InputError(
                f"monitor is {self.name}, but validation gives {', '.join(figures)}."
                + nearest(self.name, figures)
            )
        return figures[self.name]

    def improves(self, value: float, best: float | None, by: float = 0) -> bool:
        if not math.isfinite(value):
            return False
        return best is None or (value > best + by if self.higher_is_better else value < best - by)
