"""Groups files into sets by their folders, and applies each set's own metadata to it."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfloop import storage
from tfloop.data.index import prepared
from tfloop.data.index.index import Index
from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels.label_set import LabelSet
from tfloop.data.metadata import prepared_set, tfds
from tfloop.data.metadata.stated import NO_MASK, StatedAudio, StatedLabels, is_renaming
from tfloop.data.records import keys
from tfloop.data.records.schema import Schema
from tfloop.errors import InputError, log


class _Origin(NamedTuple):
    """Where a file's metadata may lie. The folder is "" if none is to be looked for."""

    folder: str
    is_prepared: bool


class _FileSet(NamedTuple):
    """Consecutive files, and what their metadata says of their labels."""

    files: slice
    origin: _Origin
    stated: StatedLabels | None


def with_stated_audio(schema: Schema, paths: Sequence[str]) -> Schema:
    """Returns the schema with the channels and the rate that the files' metadata states, if any.

    Raises InputError if the sets among the files differ in those.
    """
    if schema.kind != "waveform" or schema.audio_format == "encoded":
        return schema
    folder_of: dict[StatedAudio | None, str] = {}
    for origin in dict.fromkeys(map(_origin, paths)):
        audio = tfds.stated_audio(origin.folder, schema.audio_key) if origin.folder else None
        folder_of.setdefault(audio, origin.folder or "other files")
    stated = [audio for audio in folder_of if audio]
    if not stated:
        return schema
    channels = {audio.channels if audio else schema.channels for audio in folder_of}
    rates = {audio.sample_rate for audio in stated if audio.sample_rate}
    if len(channels) > 1 or len(rates) > 1:
        raise InputError(
            f"Going by features.json, the audio in {' and '.join(folder_of.values())} differs in "
            "its channels or its sample rate. Such sets cannot be read together."
        )
    schema = dataclasses.replace(schema, channels=channels.pop())
    if not rates:
        return schema
    return schema.stored_at(rates.pop())


def label_sets(
    index: Index,
    schema: Schema,
    inherited: StatedLabels,
    given: StatedLabels,
    *,
    uses_metadata: bool,
    quiet: bool,
) -> list[LabelSet]:
    """Returns the labels of an index's records, set after set.

    Args:
        index: The records.
        schema: How the index has read them.
        inherited: The run's mask and `ignore_label`, which serve where nothing else is stated.
        given: What the user states about just these files.
        uses_metadata: Whether to read the files beside the records.
        quiet: Whether to leave out the warnings.
    """
    file_sets = [_FileSet(slice(0, len(index.paths)), _Origin("", is_prepared=False), None)]
    if uses_metadata:
        file_sets = list(_file_sets(index.paths, schema.label_key or ""))
    sets = []
    for file_set in file_sets:
        part = index.of_files(file_set.files)
        if not len(part):  # All its records were damaged.
            continue
        stated = file_set.stated or StatedLabels()
        place = file_set.origin.folder if file_set.stated else part.paths[0]
        ignore_label = inherited.ignore_label if given.ignore_label is None else given.ignore_label
        marks = [mark for mark in (ignore_label, stated.ignore_label) if mark is not None]
        label_set = LabelSet(
            place,
            StoredLabels.of(part.columns),
            part.where,
            mask=_mask(part, file_set, inherited, given, quiet=quiet),
            ignore_labels=tuple(dict.fromkeys(marks)),
            names=_names(stated, given),
            format=given.format or stated.format,
            tag_columns=stated.tag_columns,
            probabilities=_probabilities(part, file_set, quiet=quiet),
            quiet=quiet,
        )
        sets.append(label_set)
    return sets


def in_model_labelled_sets(index: Index) -> np.ndarray:
    """Returns a mask of the records that `prepare --soft_labels` wrote. It reads no labels."""
    origins = [_origin(path) for path in index.paths]
    model_labelled_origins = set()
    for origin in set(origins):
        stated = prepared_set.stated_labels(origin.folder) if origin.is_prepared else None
        if stated and stated.model_labelled:
            model_labelled_origins.add(origin)
    is_such_a_file = np.array([origin in model_labelled_origins for origin in origins])
    return is_such_a_file[index.columns["file"]]


def _origin(path: str) -> _Origin:
    """Returns where a file's metadata may lie. For a link to a shard, that is beside its target."""
    if not storage.is_url(path) and os.path.islink(path):
        has_metadata = any(
            os.path.exists(os.path.join(os.path.dirname(path), name))
            for name in (prepared_set.CONFIG_FILE, tfds.FEATURES_FILE)
        )
        path = path if has_metadata else os.path.realpath(path)
    folder = os.path.dirname(path) or "."
    if prepared.is_shard(path):
        return _Origin(folder, is_prepared=True)
    return _Origin(folder if tfds.may_describe(path) else "", is_prepared=False)


def _file_sets(paths: Sequence[str], label_key: str) -> Iterator[_FileSet]:
    """Cuts a list of files into sets. Neighbours without metadata are one set, in any folders."""
    origins = [_origin(path) for path in paths]
    stated_at = {origin: _stated_labels(origin, label_key) for origin in dict.fromkeys(origins)}

    def identity(origin: _Origin) -> _Origin | None:
        return origin if stated_at[origin] or origin.is_prepared else None

    start = 0
    for _, neighbours in itertools.groupby(origins, key=identity):
        stop = start + len(list(neighbours))
        yield _FileSet(slice(start, stop), origins[start], stated_at[origins[start]])
        start = stop


def _stated_labels(origin: _Origin, label_key: str) -> StatedLabels | None:
    """Returns what a folder's metadata says of the feature `label_key`, or None if nothing."""
    if origin.is_prepared:
        return prepared_set.stated_labels(origin.folder) if label_key == keys.LABEL else None
    return tfds.stated_labels(origin.folder, label_key) if origin.folder else None


def _names(stated: StatedLabels, given: StatedLabels) -> list[str] | None:
    """Returns a set's classes in the order of its records. A user can rename, but not move them."""
    if not stated.names:
        return given.names
    has_numbers = stated.format is not None
    if given.names and has_numbers and is_renaming(stated.names, given.names):
        return given.names
    return stated.names


def _probabilities(index: Index, file_set: _FileSet, *, quiet: bool) -> StoredLabels | None:
    """Returns the probabilities in a model-labelled set, or None for any other set."""
    if file_set.stated and file_set.stated.model_labelled:
        return index.feature(keys.PROBABILITIES, "label_key")
    lacks_config = file_set.origin.is_prepared and not file_set.stated
    if lacks_config and not quiet and index.has_feature(keys.PROBABILITIES):
        log.warning(
            f"{index.paths[0]} is model-labelled, but its probabilities are not used without the "
            f"{prepared_set.CONFIG_FILE} beside it. Restore that."
        )
    return None


def _mask(
    index: Index, file_set: _FileSet, inherited: StatedLabels, given: StatedLabels, *, quiet: bool
) -> StoredLabels | None:
    """Returns a set's mask: the one that the user names, or else its own, or else the run's."""
    own_key = file_set.stated.mask_key if file_set.stated else None
    key = given.mask_key or own_key or inherited.mask_key
    # `prepare` writes that feature only to a set in which some label is unknown.
    if key == NO_MASK or (key == keys.KNOWN and own_key == NO_MASK):
        return None
    if not key:
        if file_set.origin.is_prepared and not quiet and index.has_feature(keys.KNOWN):
            log.warning(
                f"{index.paths[0]} has a mask of known labels, which is not used without the "
                f"{prepared_set.CONFIG_FILE} beside it. Restore that, or give "
                f"--mask_key={keys.KNOWN}."
            )
        return None
    if given.mask_key or own_key or index.has_feature(key):
        return index.feature(key, "mask_key")
    if not quiet:
        log.warning(
            f"{index.paths[0]} has no feature {key!r} (--mask_key), so its labels count as known."
        )
    return None
