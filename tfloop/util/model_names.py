"""Tells a model's name on Hugging Face from a path."""

import os
import re


def is_on_hub(name: str) -> bool:
    """A mistyped path is not, as far as that can be seen, so that it contacts no host."""
    owner = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return bool(owner and not name.endswith(".keras") and not os.path.exists(owner[1]))
