"""The flags of `describe`, and of the commands that use a stored run."""

import dataclasses

from tfloop.data.settings import ReadSettings, SchemaSettings
from tfloop.experiment.settings import help_texts
from tfloop.settings import limits
from tfloop.settings.options import option

_RUNS = (
    "The run's folder, as a path or a URL. A folder of folds, a list or a glob is the ensemble of "
    "those runs."
)
_WEIGHTS = "Which weights to use: those that were best in validation, or the newest checkpoint's."
_COLLAR = (
    "How far a found event's onset may be from the true one. Its offset may be off by this much "
    "too, or by a fifth of the event's length."
)
COLLAR_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class DescribeSettings(SchemaSettings):
    """The flags of `describe`."""

    files: tuple[str, ...] = option((), help_texts.FILES, required=True, path=True)


@dataclasses.dataclass(frozen=True)
class _Scoring(ReadSettings):
    """The flags of every command that runs stored models over data."""

    weights: str = option("best", _WEIGHTS, choices=("best", "last"))
    batch_size: int = option(
        128,
        "Windows at a time, over all replicas. A backbone may take fewer.",
        least=1,
        most=limits.LARGEST_BATCH,
    )
    cpu_replicas: int | None = option(
        None, help_texts.CPU_REPLICAS, least=1, most=limits.MOST_CPU_REPLICAS
    )


@dataclasses.dataclass(frozen=True)
class ScoreSettings(_Scoring):
    """The flags that `evaluate` and `predict` share."""

    model_dir: str = option("", _RUNS, required=True, path=True)


@dataclasses.dataclass(frozen=True)
class EventSettings(ScoreSettings):
    """The flags that overrule how a run turns its scores into events."""

    threshold: float | None = option(
        None, "The score that every class must reach, in place of the tuned ones.", least=0, most=1
    )
    hop_seconds: float | None = option(
        None,
        "The time from one window to the next, up to a window. By default it is half of one.",
        least=0.0001,
        most=limits.LONGEST_SECONDS,
    )
    min_event_seconds: float | None = option(
        None, "Drop the events that are shorter than this. A detector's is tuned.", least=0
    )
    max_gap_seconds: float | None = option(
        None,
        "Join a class's events that are at most this far apart. A detector's is tuned.",
        least=0,
    )


@dataclasses.dataclass(frozen=True)
class CompareSettings(_Scoring):
    """The flags of `compare`."""

    model_dirs: tuple[str, ...] = option(
        (),
        "A,B: each a run, a folder of folds, or a glob of runs that differ in seed.",
        required=True,
        path=True,
    )
    files: tuple[str, ...] = option((), help_texts.FILES, required=True, path=True)
    json: bool = option(False, "Print one JSON object of differences, and nothing else, to stdout.")
    resamples: int = option(
        1000, "Bootstrap resamples for the intervals.", least=20, most=limits.MOST_RESAMPLES
    )
    report: str = option(
        "comparison.html", "The HTML file to write the comparison to.", path=True, output=True
    )
    collar_seconds: float = option(COLLAR_SECONDS, _COLLAR, least=0, most=limits.LONGEST_SECONDS)


@dataclasses.dataclass(frozen=True)
class EvaluateSettings(EventSettings):
    """The flags of `evaluate`."""

    files: tuple[str, ...] = option((), help_texts.FILES, required=True, path=True)
    label_key: str | None = option(None, "The feature with the labels, if it is not the run's.")
    mask_key: str | None = option(
        None, "The feature with the mask of known labels, if it is not the run's; or 'none'."
    )
    json: bool = option(False, "Print one JSON object of metrics, and nothing else, to stdout.")
    resamples: int = option(
        200,
        "Bootstrap resamples for the intervals; 0 for none.",
        least=0,
        most=limits.MOST_RESAMPLES,
    )
    tune_thresholds: bool = option(
        False, "Tune the thresholds on these files and store them, in place of validation's."
    )
    max_false_alarms_per_hour: float | None = option(
        None, f"With --tune_thresholds: {help_texts.FALSE_ALARMS}", least=0
    )
    collar_seconds: float = option(COLLAR_SECONDS, _COLLAR, least=0, most=limits.LONGEST_SECONDS)
    per_class: str | None = option(
        None, "Write the table of all classes to this CSV file.", path=True, output=True
    )
    report: str | None = option(
        None,
        "The HTML file to write the report to. By default model_dir/report.html.",
        path=True,
        output=True,
    )


@dataclasses.dataclass(frozen=True)
class PredictSettings(EventSettings):
    """The flags of `predict`."""

    files: tuple[str, ...] = option(
        (), "TFRecords or audio: files, folders or globs.", required=True, path=True
    )
    output: str | None = option(
        None, "The CSV file to write; by default stdout.", path=True, output=True
    )
    top_k: int | None = option(None, "Write only the K most probable classes, a row each.", least=1)
    thresholded: bool = option(
        False, "Write only the classes that pass their thresholds, a row each."
    )
    with_labels: bool = option(False, "Add the true labels of TFRecords, in the column 'truth'.")
    embeddings: bool = option(
        False, "Write what the model's classifier takes: an .npz file with ids and embeddings."
    )
    per_window: bool = option(
        False, "Score each window, or each frame of a detector, with its start and end in seconds."
    )
    events: str | None = option(
        None,
        "Write the events that are found: as one CSV table, or as a Raven selection table or an "
        "Audacity label track for each recording, for which --output is a folder.",
        choices=("raven", "audacity", "csv"),
    )


@dataclasses.dataclass(frozen=True)
class ExportSettings:
    """The flags of `export`."""

    model_dir: str = option("", _RUNS, required=True, path=True)
    output: str = option(
        "",
        "A folder for saved_model, else a .tflite or .keras file.",
        required=True,
        path=True,
        output=True,
    )
    weights: str = option("best", _WEIGHTS, choices=("best", "last"))
    format: str | None = option(
        None,
        "What to write. By default what the suffix of output says, else saved_model.",
        choices=("saved_model", "litert", "keras"),
    )
    per_window: bool = option(
        False, "Return each window's scores, not the whole clip's. A detector returns each frame's."
    )
    quantize: str | None = option(
        None,
        "Make a LiteRT file smaller, with 8-bit integers in the layers after the front end.",
        choices=("int8",),
    )
    calibration_files: tuple[str, ...] = option(
        (),
        "With --quantize: typical clips, as TFRecords or audio. By default the training data.",
        path=True,
    )
