"""Keras metrics whose state stays on the devices."""

from typing import TYPE_CHECKING

from tfloop.util import lazy

__all__ = ["AUC"]

if TYPE_CHECKING:
    from tfloop.metrics.auc import AUC
else:
    __getattr__ = lazy.exports(__name__, {"AUC": "tfloop.metrics.auc"})
