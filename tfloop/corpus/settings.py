"""The settings of each stage of `prepare`."""

import dataclasses
import math

from tfloop.settings import limits
from tfloop.settings.options import option


@dataclasses.dataclass(frozen=True)
class ManifestSettings:
    """Where the recordings and their labels are."""

    audio_dir: str | None = option(
        None,
        "A folder with one subfolder of recordings per class, or with train, valid and test "
        "folders that are laid out so. With --manifest, the folder at which its paths start.",
        path=True,
    )
    manifest: tuple[str, ...] = option(
        (),
        "Tables of recordings and labels: files, folders or globs. Each is a CSV, JSON, Parquet or "
        "Excel file with the columns path and label, and optionally split, group, start and end; "
        "or is from Raven, Audacity, BirdNET, Praat, Label Studio or AudioSet. It may be gzipped. "
        "Its paths start at its own folder, unless --audio_dir is given.",
        path=True,
    )
    encoding: str | None = option(
        None,
        "The encoding of the manifests and the other text that is read, such as cp1251, shift_jis "
        "or gbk. By default UTF-8, UTF-16 and UTF-32 are recognized, and other text is taken for "
        "Windows-1252.",
    )
    path_column: str | None = option(
        None,
        "The column of files, if it is not 'path'. Without a header, columns count from 1.",
    )
    label_column: tuple[str, ...] = option(
        (),
        "The column of labels, if it is not 'label'. Several columns may each hold labels, or "
        "each stand for a class and hold 0 or 1. FIRST..LAST is a range of columns.",
    )
    label_separator: str | None = option(
        None,
        "What stands between the labels in one cell: a character, 'space' or 'none'. By default "
        "; or |, or else a comma where that is beyond doubt.",
    )
    regression: bool | None = option(
        None,
        "Whether the label columns hold numbers to predict, such as a tempo. By default they do if "
        "all are numbers, over 20 differ and some are not whole.",
    )
    soft_labels: bool = option(
        False,
        "Each label column holds a class's probability, as in the table that predict writes. The "
        "clips are then model-labelled, and none is set aside for validation.",
    )
    fold_column: str | None = option(
        None,
        "The column of the data's own folds for cross-validation, if it is not 'fold'; or 'none'.",
    )
    split_column: str | None = option(
        None, "The column that assigns rows to splits, if it is not 'split'; or 'none'."
    )
    valid_values: tuple[str, ...] = option(
        (), "The values of the split column that mean validation, such as a fold's number."
    )
    test_values: tuple[str, ...] = option(
        (),
        "The values of the split column that mean test. With this flag or --valid_values, "
        "values that name no split mean training.",
    )
    group_column: str | None = option(
        None,
        "The column whose groups stay whole when validation data is set aside; or 'none'. By "
        "default 'group', or else 'speaker' or 'artist' unless the manifest's splits share them.",
    )
    start_column: str | None = option(
        None,
        "The column of segment starts, in seconds or as mm:ss, if it is not 'start'. With 'none' "
        "recordings are kept whole.",
    )
    end_column: str | None = option(None, "The column of segment ends, if it is not 'end'.")


@dataclasses.dataclass(frozen=True)
class NegativeSettings:
    """Whether to make clips with no class from the audio between the annotated segments."""

    negatives: bool = option(
        False, "Also cut the stretches that no segment covers into clips without a label."
    )
    negative_seconds: float | None = option(
        None,
        "The length of those clips. By default the median length of the segments.",
        least=0.01,
        most=limits.LONGEST_SECONDS,
    )
    negative_label: str | None = option(
        None, "A class for every clip that has no label, such as 'background'."
    )

    @property
    def wants_negatives(self) -> bool:
        """Whether the user expects clips in which no class is present."""
        return bool(self.negatives or self.negative_label)


@dataclasses.dataclass(frozen=True)
class PrepareSettings(NegativeSettings, ManifestSettings):
    """What to read, how to cut and split it, and where to write it."""

    output_dir: str = option(
        "", "The folder for the shards, classes.txt and data.cfg.", required=True, path=True
    )
    detection: bool = option(
        False,
        "Keep the recordings whole, with the rows that have times as their events, to train a "
        "detector. A row without times says that its class is heard somewhere, and the label ? "
        "marks a stretch that nobody annotated.",
    )
    sample_rate: int | None = option(
        None,
        "The rate of the records, in Hz. By default the recordings' most common rate, up to 22050.",
        least=100,
        most=limits.HIGHEST_RATE,
    )
    valid_fraction: float = option(
        0.1,
        "The share of each class's training clips that is set aside for validation, if the input "
        "has no validation split. 0 sets none aside.",
        least=0,
        below=1,
    )
    seed: int = option(
        0, "Decides the validation clips and the order of the records.", most=math.inf
    )
    skip_damaged: bool = option(
        False, "Leave out recordings that are missing or cannot be read, with a warning."
    )
    overwrite: bool = option(
        False, "Replace what an earlier prepare wrote to --output_dir. Other files are kept."
    )
    workers: int | None = option(
        None,
        "How many recordings are read at once. By default one per core, up to 16.",
        least=1,
        most=1_024,
    )
    verbose: bool = option(True, "If false, only warnings and errors are printed.")

    @property
    def wants_validation(self) -> bool:
        """Whether there should be validation clips. Model-labelled ones would not serve."""
        return self.valid_fraction > 0 and not self.soft_labels
