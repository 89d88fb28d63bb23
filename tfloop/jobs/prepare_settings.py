"""The flags of `prepare`."""

import dataclasses

from tfloop.corpus.settings import Cutting, Source
from tfloop.options import option


@dataclasses.dataclass(frozen=True)
class PrepareSettings(Cutting, Source):
    """What to read, how to cut and split it, and where to write it."""

    output_dir: str = option(
        "", "The folder for the shards, classes.txt and data.cfg.", required=True, path=True
    )
    sample_rate: int | None = option(
        None,
        "The rate of the records, in Hz. By default the recordings' most common rate, up to 22050.",
        least=100,
        below=1_000_000,
    )
    valid_fraction: float = option(
        0.1,
        "The share of each class's training clips that is set aside for validation, if the input "
        "has no validation split. 0 sets none aside.",
        least=0,
        below=1,
    )
    seed: int = option(0, "Decides the validation clips and the order of the records.")
    skip_damaged: bool = option(
        False, "Leave out recordings that are missing or cannot be read, with a warning."
    )
    overwrite: bool = option(
        False, "Replace what an earlier prepare wrote to --output_dir. Other files are kept."
    )
    workers: int | None = option(
        None, "How many recordings are read at once. By default one per core, up to 16.", least=1
    )
