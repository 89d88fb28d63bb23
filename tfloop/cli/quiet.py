"""Hides TensorFlow's start-up noise."""

import os


def hide_start_up_noise() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
