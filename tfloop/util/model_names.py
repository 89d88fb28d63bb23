"""Tells a model's name on Hugging Face from a path."""

import os
import re

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")


def is_on_hub(name: str) -> bool:
    """Returns whether `name` is to be looked up on Hugging Face, and not on the disk.

    That is so for "owner/model", unless it ends in ".keras" or "owner" exists as a local path.
    These exceptions keep most mistyped paths from being sent to Hugging Face.
    """
    match = _HUB_NAME.fullmatch(name)
    if match is None or name.endswith(".keras"):
        return False
    return not os.path.exists(match["owner"])
