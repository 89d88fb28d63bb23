"""The rows of metrics.jsonl, as series of numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_LEADING = ("loss", "recent_loss", "auc_pr", "auc_roc", "accuracy", "f1", "perplexity")
_NOT_LEARNING = frozenset(
    {"event", "step", "epoch", "time", "examples", "tokens", "seconds", "skipped_steps"}
    | {"ms_per_step", "steps_per_second", "examples_per_second", "tokens_per_second"}
    | {"input_wait", "learning_rate", "grad_norm", "auc_roc_micro", "auc_pr_micro"}
)


class Series(NamedTuple):
    """Finite values, and the steps at which they were logged."""

    steps: np.ndarray
    values: np.ndarray


class History:
    """A run's records, in which any value may be None or absent."""

    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self.records = records
        self.epochs = [row for row in records if row.get("event") == "epoch"]
        self._events = np.array([str(row.get("event")) for row in records], dtype=str)
        self._keys = set().union(*records)
        self._columns: dict[str, np.ndarray] = {}

    def series(self, key: str, *events: str) -> Series:
        """The values of `key` in the rows of these events, or in all rows."""
        steps, values = self._column("step"), self._column(key)
        keep = np.isfinite(steps) & np.isfinite(values)
        if events:
            keep &= np.isin(self._events, events)
        return Series(steps[keep], values[keep])

    def has(self, key: str) -> bool:
        """Whether any row has a number for `key`."""
        return key in self._keys and bool(self.series(key).values.size)

    def metrics(self) -> list[str]:
        """The names, without `val_`, of the figures that show learning; the user's come last."""
        names = {key.removeprefix("val_") for key in self._keys} - _NOT_LEARNING
        names = {name for name in names if not name.endswith(("_examples", "_tokens", "_micro"))}
        ordered = [name for name in _LEADING if name in names] + sorted(names - set(_LEADING))
        return [name for name in ordered if self.has(name) or self.has(f"val_{name}")]

    def validation(self, step: object = None) -> dict[str, Any] | None:
        """The row of the validation at `step`, failing that of the last one."""
        rows = [
            row
            for row in self.records
            if row.get("event") != "train" and any(key.startswith("val_") for key in row)
        ]
        rows = [row for row in rows if row.get("step") == step] or rows
        return rows[-1] if rows else None

    def _column(self, key: str) -> np.ndarray:
        if key not in self._keys:
            return np.full(len(self.records), math.nan)
        if key not in self._columns:
            values = [row.get(key) for row in self.records]
            try:
                column = np.fromiter((math.nan if v is None else v for v in values), float)
            except (TypeError, ValueError):
                column = np.array([v if isinstance(v, int | float) else math.nan for v in values])
            self._columns[key] = column
        return self._columns[key]
