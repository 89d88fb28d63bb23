"""Checks that Keras is the one that tfloop is written for, before it is imported."""

import json
import os
import sys
from pathlib import Path

from tfloop.errors import InputError


def require_keras_3_on_tensorflow() -> None:
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        raise InputError(
            "tfloop needs Keras 3, but TF_USE_LEGACY_KERAS selects Keras 2. Unset that variable."
        )
    if (backend := _backend()) != "tensorflow":
        raise InputError(
            f"tfloop needs Keras's TensorFlow back end, but Keras is set to {backend!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )


def _backend() -> str:
    if hasattr(sys.modules.get("keras"), "config"):
        return sys.modules["keras"].config.backend()
    if os.environ.get("KERAS_BACKEND"):
        return os.environ["KERAS_BACKEND"]
    home = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
    try:
        return json.loads((home / "keras.json").read_text())["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"
