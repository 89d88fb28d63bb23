"""The ways in which the scores of a clip's windows become the clip's scores."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Pooling:
    """One value of `--pooling`, and what it means for validation, prediction and export alike.

    Attributes:
        name: The flag's value, which is also stored with a run.
        center_only: Whether a clip has just one window, at its centre.
        takes_maximum: Whether a clip's score is the highest of its windows', and not their mean.
    """

    name: str
    center_only: bool = False
    takes_maximum: bool = False


MEAN = Pooling("mean")
MAX = Pooling("max", takes_maximum=True)
CENTER = Pooling("center", center_only=True)

BY_NAME = {pooling.name: pooling for pooling in (MEAN, MAX, CENTER)}
