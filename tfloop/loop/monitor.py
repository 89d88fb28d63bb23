"""Which validation metric is watched, and which way is better."""

import dataclasses
import math
import re
from collections.abc import Collection

from tfloop.errors import InputError, did_you_mean

VALIDATION_PREFIX = "val_"

# Parts of a metric's name that tell which way is better. If both kinds occur, lower is.
_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|hinge|distance|divergence|poisson|logcosh|false_"
    r"|(^|_)(mse|mae|rmse|mape|msle|wer|cer|eer|ter|nll|ppl)(_|$)"
)
_HIGHER_IS_BETTER = re.compile(
    r"auc|acc|precision|recall|sensitivity|specificity|similarity|correlation|iou|bleu|rouge|chrf"
    r"|lrap|true_|(^|_)(f1|f2|fbeta|r2|map|mcc|kappa|dice)(_|$)"
)
_BUILT_IN_AT_END = re.compile(r"_(auc_(roc|pr)(_micro)?|f1|accuracy|r2)$")


def validation_name(name: str) -> str:
    """Returns a metric's name with the prefix "val_", which is added only if it is missing."""
    return VALIDATION_PREFIX + name.removeprefix(VALIDATION_PREFIX)


@dataclasses.dataclass(frozen=True)
class Monitor:
    """The validation metric that picks the best weights, and its direction."""

    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str | None) -> "Monitor":
        """Reads the option `monitor`, as in "val_f1" or "f1". None stands for the loss.

        Where the name does not tell the direction, it must be given, as in "val_mine:max".
        """
        name, _, direction = (text or "loss").partition(":")
        name = validation_name(name)
        direction = direction or _direction_by_name(name)
        if direction not in ("min", "max"):
            raise InputError(
                f"Is a higher or a lower {name} better? Write monitor as {name}:max or {name}:min."
            )
        return cls(name, higher_is_better=direction == "max")

    def require_among(self, names: Collection[str]) -> None:
        """Raises InputError if the monitored metric is not in `names`, the validation metrics."""
        if self.name not in names:
            raise InputError(
                f"monitor is {self.name}, but validation gives {', '.join(names)}."
                + did_you_mean(self.name, names)
            )

    def improves(self, value: float, best: float | None, by: float = 0) -> bool:
        """Tells whether `value` is finite and beats `best`, if there is one, by more than `by`."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        if self.higher_is_better:
            return value > best + by
        return value < best - by


def _direction_by_name(name: str) -> str:
    """Returns "min" or "max" if a metric's name tells which is better, and otherwise ""."""
    # A head may have any name, as in "val_error_type_f1", so a built-in metric at the end decides.
    built_in = _BUILT_IN_AT_END.search(name)
    telling_part = built_in[0] if built_in else name.lower()
    if _LOWER_IS_BETTER.search(telling_part):
        return "min"
    if _HIGHER_IS_BETTER.search(telling_part):
        return "max"
    return ""
