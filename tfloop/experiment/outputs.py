"""The rule for every command's output: it replaces nothing that a run or the command needs.

A command calls `check_file` or `check_place` before it does any work.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from tfloop import storage
from tfloop.audio_files import formats
from tfloop.data import paths
from tfloop.errors import InputError, log
from tfloop.experiment.settings import TrainSettings

# The suffixes that promise a format. A file's name should not promise another than it has.
_FORMAT_SUFFIXES = re.compile(
    r"\.(csv|tsv|jsonl?|parquet|feather|xlsx?|ods|html?|pdf|png|svg|np[yz]|pkl|pickle|joblib"
    r"|zip|tar|t?gz|bz2|xz|zst|wav|flac|mp3|ogg|tfrecords?|py|keras|tflite|litert|h5|hdf5|pb|ckpt"
    r"|onnx|ort|pt[he]?|torchscript|safetensors|gguf|mlmodel|mlpackage|engine|trt|tfjs)"
)


class Format(NamedTuple):
    """A format that tfloop writes: its name in a message, and the suffixes that stand for it."""

    name: str
    suffixes: tuple[str, ...]


CSV = Format("a CSV file", (".csv",))
HTML = Format("an HTML page", (".html", ".htm"))
NPZ = Format("an .npz file", (".npz",))


class Inputs(NamedTuple):
    """What a command or a run reads.

    Attributes:
        data: The files, folders or globs of TFRecords and recordings.
        others: Files and whole folders, such as a model's code or a backbone.
    """

    data: Sequence[str] = ()
    others: Sequence[str] = ()


class _FolderKind(NamedTuple):
    """A kind of folder whose files belong to tfloop.

    Attributes:
        title: What a message calls it.
        markers: A folder is of this kind if it holds all files of any one of these groups.
        own_files: Matches the paths, relative to the folder, that are taken or reserved.
    """

    title: str
    markers: tuple[tuple[str, ...], ...]
    own_files: re.Pattern[str]


_RUN_REPORT = "report.html"
_FOLDER_KINDS = (
    _FolderKind(
        "run",
        markers=(
            ("model.json", "metrics.jsonl"),
            ("model.json", "flags.cfg"),
            ("model.json", "best/weights.npz"),
        ),
        own_files=re.compile(
            r"flags\.cfg|metrics\.jsonl|(model|data|command|tracking|time)\.json"
            r"|(frozen|augmented|teacher)\.npz"
            r"|report\.html|held_out\.(json|csv)|\.lock|\.lease.*"
            r"|best(/weights\.npz|/thresholds\.json)?|checkpoints(/(step|epoch)-.*\.npz)?"
            r"|tensorboard(/.*tfevents.*)?"
        ),
    ),
    _FolderKind(
        "cross-validation",
        markers=(("folds.cfg",),),
        own_files=re.compile(
            r"folds\.(cfg|json)|(out_of_fold|wrong_labels)\.csv|report\.html|thresholds\.json"
            r"|fold-\d+"
        ),
    ),
    _FolderKind(
        "prepared set",
        markers=(("data.cfg",),),
        own_files=re.compile(
            r"data\.cfg|classes\.txt|tfloop\.index|(train|valid|test)-.*\.tfrecord"
        ),
    ),
)


def inputs_of(*runs: TrainSettings | None, files: Sequence[str] = ()) -> Inputs:
    """Returns the `files` that a command reads, together with all that some runs' flags name."""
    data = list(files)
    others = []
    for flags in filter(None, runs):
        data += [*flags.train_files, *flags.valid_files, *flags.unlabeled_files]
        data += [*flags.noise_files, *flags.room_files]
        # --class_names is parsed as a list, so a file's path has been split at any commas in it.
        others += [",".join(flags.class_names), flags.backbone or ""]
        for code in (flags.model or "", flags.task or "", *flags.callbacks, *flags.transforms):
            others.append(code.rpartition(":")[0])
    return Inputs(data, [path for path in others if path])


def check_file(
    flag: str, target: str, file_format: Format, inputs: Inputs, *, report_of: str = ""
) -> None:
    """Raises InputError unless a command may write a file to the path or URL `target`.

    It warns if the name has the suffix of another format.

    Args:
        flag: The name of the flag that gave `target`.
        target: Where the file is to go.
        file_format: What the file will hold.
        inputs: What it must not replace, besides the files of any run.
        report_of: The folder of the run whose report the file is. It may replace that report.
    """
    if storage.names_folder(target):
        raise InputError(f"--{flag}={target} is a folder. Name a file.")
    is_own_report = report_of and _located(target) == _located(f"{report_of}/{_RUN_REPORT}")
    if not is_own_report:
        check_place(flag, target, inputs)
    if promises_other_format(target, file_format):
        log.warning(
            f"--{flag}={target} has the suffix of another format, but tfloop writes "
            f"{file_format.name} there. A name that ends in {file_format.suffixes[0]} would fit."
        )


def promises_other_format(target: str, file_format: Format) -> bool:
    """Tells whether a name ends in the suffix of a well-known format that is not `file_format`."""
    suffix = PurePosixPath(target).suffix.lower()
    return suffix not in file_format.suffixes and bool(_FORMAT_SUFFIXES.fullmatch(suffix))


def check_place(flag: str, target: str, inputs: Inputs) -> None:
    """Raises InputError if `target` is among `inputs`, or belongs to any run or prepared set.

    `target` is the path or URL of a file or a folder, which the flag named `flag` leads to.
    """
    # Either a link itself or the file behind it may be what a run reads.
    for place in dict.fromkeys([storage.absolute(target).rstrip("/"), _located(target)]):
        owner = _owner_of(place)
        if owner:
            raise InputError(f"--{flag}: {target} belongs to {owner}. Choose another name.")
    if _is_input(_located(target), inputs):
        raise InputError(
            f"--{flag}: {target} is an input of the command or of its run, and would be "
            "replaced. Choose another name."
        )


def _located(path: str) -> str:
    """Returns the one spelling of a path or URL: absolute, without links and a final slash."""
    if storage.is_url(path):
        return re.sub(r"(?<![:/])/+", "/", path).rstrip("/")
    return os.path.realpath(path)


def _owner_of(place: str) -> str | None:
    """Returns a phrase such as "the run in /a/b" if the path or URL is one of a folder's own."""
    for folder, relative_path in _splits(place):
        for kind in _FOLDER_KINDS:
            if kind.own_files.fullmatch(relative_path) and _is_of_kind(folder, kind):
                return f"the {kind.title} in {folder}"
    return None


def _splits(place: str) -> Iterator[tuple[str, str]]:
    """Yields each folder above an absolute path or a URL, with the path from that folder on."""
    for slash in re.finditer(r"(?<![:/])/(?!/)", place):
        yield place[: slash.start()], place[slash.end() :]


def _is_of_kind(folder: str, kind: _FolderKind) -> bool:
    return any(all(_is_known_file(f"{folder}/{name}") for name in names) for names in kind.markers)


def _is_known_file(place: str) -> bool:
    """Tells whether a file exists. In a bucket that may only be written to, none is known."""
    try:
        return storage.is_file(place)
    except storage.Refused:
        return False


def _is_input(place: str, inputs: Inputs) -> bool:
    """Tells whether a file or folder exists at `place`, and is among `inputs` or inside one."""
    # A SavedModel is the one kind of folder that an output replaces.
    if not _is_known_file(place) and not _is_known_file(f"{place}/saved_model.pb"):
        return False
    if any(f"{place}/".startswith(f"{_located(other)}/") for other in inputs.others):
        return True
    # No bucket is asked but that of the output.
    patterns = [pattern for pattern in inputs.data if _bucket_of(pattern) == _bucket_of(place)]
    return any(_located(file) == place for file in _data_files(patterns))


def _bucket_of(path: str) -> list[str]:
    """Returns the parts of a URL before its key, or nothing for a local path."""
    if storage.is_url(path):
        return path.split("/")[:3]
    return []


def _data_files(patterns: Sequence[str]) -> list[str]:
    """Returns the files that some patterns name, without those patterns that match nothing."""
    with contextlib.suppress(InputError):  # Together, as a name may have been split at a comma.
        return paths.expand(patterns, choose=_data_among)
    files = []
    for pattern in patterns:
        with contextlib.suppress(InputError):  # A run's training data may be gone.
            files += paths.expand([pattern], choose=_data_among)
    return files


def _data_among(names: Sequence[str]) -> list[str]:
    """Picks the recordings among a folder's files, or if there are none, its TFRecords."""
    recordings = [name for name in names if formats.is_recording(name)]
    return recordings or paths.records_among(names)
