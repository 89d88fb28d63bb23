"""The entry points of `prepare`, for the command and for Python. `corpus/` does the work."""

import dataclasses
from pathlib import Path

from typing_extensions import Unpack

from tfloop import storage
from tfloop.corpus import pipeline
from tfloop.corpus.settings import ManifestSettings, PrepareSettings
from tfloop.errors import InputError
from tfloop.experiment import outputs
from tfloop.settings import options, parser
from tfloop.settings.keywords import PrepareKeywords
from tfloop.util import console


def prepare_data(**flags: Unpack[PrepareKeywords]) -> Path | str:
    """Turns recordings and their labels into TFRecords, as the prepare command does.

    Args:
        **flags: Its flags, such as `audio_dir` or `manifest`, and `output_dir`; or a `flagfile`.
            With `verbose=0` it prints nothing but warnings.

    Returns:
        The path or URL of data.cfg, the flagfile that trains on the records.
    """
    settings = parser.from_keywords(PrepareSettings, flags)
    run(settings)
    return pipeline.config_path(settings.output_dir)


def run(settings: PrepareSettings) -> None:
    """Checks the settings, and prepares the data that they describe."""
    options.check(settings)
    _check_inputs(settings)
    outputs.check_place("output_dir", settings.output_dir, outputs.Inputs())
    _check_flags_that_need_others(settings)
    with console.verbosity(settings.verbose):
        pipeline.prepare(settings)


def _check_inputs(settings: PrepareSettings) -> None:
    """Raises InputError if neither `audio_dir` nor `manifest` is given, or if one is a URL."""
    if not settings.audio_dir and not settings.manifest:
        raise InputError(
            "Give --audio_dir, a folder with one subfolder per class, or --manifest, a CSV file "
            "with the columns path and label. See --help."
        )
    _refuse_url("audio_dir", settings.audio_dir or "")
    if isinstance(settings.manifest, str):
        _refuse_url("manifest", settings.manifest)
    else:
        for pattern in settings.manifest:
            _refuse_url("manifest", pattern)


def _refuse_url(flag: str, path: str) -> None:
    if storage.is_url(path):
        raise InputError(
            f"--{flag} must be on a mounted file system. Copy the recordings there; only "
            "--output_dir may be a URL."
        )


def _check_flags_that_need_others(settings: PrepareSettings) -> None:
    if not settings.manifest:
        for field in dataclasses.fields(ManifestSettings):
            if field.name not in ("audio_dir", "encoding") and getattr(settings, field.name):
                raise InputError(f"--{field.name} describes a manifest, so it needs --manifest.")
    if settings.detection and settings.regression:
        raise InputError("--detection is for classes, not for --regression.")
    if settings.detection and settings.wants_negatives:
        raise InputError(
            "--detection keeps all that lies between the events, so it takes neither --negatives "
            "nor --negative_label."
        )
    if settings.soft_labels:
        for flag in ("detection", "regression", "negatives", "negative_label"):
            if getattr(settings, flag):
                raise InputError(f"--soft_labels and --{flag} do not go together.")
    if settings.negative_seconds and not settings.negatives:
        raise InputError("--negative_seconds needs --negatives.")
