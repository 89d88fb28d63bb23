"""Checks that Keras is the one that tfloop is written for, before it is imported."""

import json
import os
import sys
from pathlib import Path

from tfloop.errors import InputError


def require_keras_3_on_tensorflow() -> None:
    """Raises InputError if the user's settings select Keras 2, or another back end."""
    if os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true"):
        raise InputError(
            "tfloop needs Keras 3, but TF_USE_LEGACY_KERAS selects Keras 2. Unset that variable."
        )
    backend = _selected_backend()
    if backend != "tensorflow":
        raise InputError(
            f"tfloop needs Keras's TensorFlow back end, but Keras is set to {backend!r}. "
            "Set KERAS_BACKEND=tensorflow."
        )


def _selected_backend() -> str:
    """Returns the back end that Keras uses, or will use once it is imported."""
    is_imported = hasattr(sys.modules.get("keras"), "config")
    if is_imported:
        return sys.modules["keras"].config.backend()
    if os.environ.get("KERAS_BACKEND"):
        return os.environ["KERAS_BACKEND"]
    keras_home = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser()
    try:
        keras_settings = json.loads((keras_home / "keras.json").read_text())
        return keras_settings["backend"]
    except (OSError, ValueError, KeyError):
        return "tensorflow"  # Keras's default.
