"""Decides where an export goes and in which format, so that it replaces nothing of the user's."""

from pathlib import Path
from typing import NamedTuple

from tfloop import storage
from tfloop.errors import InputError
from tfloop.experiment.settings import ExportSettings

# The formats that are one file. A SavedModel is a folder.
SUFFIXES = {"litert": ".tflite", "keras": ".keras"}
_SAVED_MODEL_FILES = {"saved_model.pb", "fingerprint.pb", "variables", "assets", "metadata.json"}


class Destination(NamedTuple):
    """Where an export goes: a Path or a URL, and "saved_model", "litert" or "keras"."""

    place: Path | str
    format: str


def choose(settings: ExportSettings) -> Destination:
    """Returns the destination that `--output` and `--format` describe."""
    path = Path(storage.checked(settings.output))
    formats_by_suffix = {suffix: name for name, suffix in SUFFIXES.items()}
    format_of_suffix = formats_by_suffix.get(path.suffix.lower())
    chosen = settings.format or format_of_suffix or "saved_model"
    if format_of_suffix not in (None, chosen):
        raise InputError(
            f"--output={settings.output} has the suffix of {format_of_suffix}, but --format is "
            f"{chosen}."
        )
    if storage.is_url(settings.output):
        return Destination(_place_in_bucket(settings.output, chosen), chosen)
    return Destination(_place_on_disk(path, chosen), chosen)


def metadata_path(export: Path | str) -> str:
    """Returns where the classes, the rate and the thresholds of a written export are."""
    if storage.is_file(export):
        return f"{export}.json"
    return f"{export}/metadata.json"


def _place_on_disk(path: Path, export_format: str) -> Path:
    if export_format == "saved_model":
        names = {entry.name for entry in path.glob("*")}
        is_earlier_export = "saved_model.pb" in names and names <= _SAVED_MODEL_FILES
        if path.is_file() or (names and not is_earlier_export):
            raise _taken(path)
        if path.name in ("", ".."):  # As in --output=., which cannot be replaced by that name.
            return path.resolve()
        return path
    if path.is_dir():
        return path / f"model{SUFFIXES[export_format]}"
    if export_format == "keras" and path.suffix != ".keras":
        raise _not_keras(path)
    return path


def _place_in_bucket(url: str, export_format: str) -> str:
    folder = url.rstrip("/")
    names = {Path(entry.url).name for entry in storage.entries(f"{folder}/", deep=False)}
    if export_format == "saved_model":
        # An upload that was cut short has the fingerprint, and not yet the graph.
        has_graph_or_fingerprint = bool(names & {"saved_model.pb", "fingerprint.pb"})
        is_earlier_export = has_graph_or_fingerprint and names <= _SAVED_MODEL_FILES
        if storage.is_file(folder) or (names and not is_earlier_export):
            raise _taken(url)
        return folder
    if names or storage.names_folder(url):
        return f"{folder}/model{SUFFIXES[export_format]}"
    if export_format == "keras" and not url.endswith(".keras"):
        raise _not_keras(url)
    return url


def _taken(output: Path | str) -> InputError:
    return InputError(f"--output={output} holds something other than an earlier export.")


def _not_keras(output: Path | str) -> InputError:
    return InputError(f"--output must end in .keras for --format=keras, unlike {output}.")
