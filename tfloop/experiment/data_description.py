"""The describe command: says what TFRecords hold, and which flags would train on them."""

import dataclasses
import os
from typing import Any

import numpy as np

from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.clips.clips import RecordClips
from tfloop.data.index import scan
from tfloop.data.index.index import Index
from tfloop.data.labels.labels import Labels
from tfloop.data.records import schema_inference
from tfloop.data.settings import DataSettings, SchemaSettings
from tfloop.errors import InputError, listing
from tfloop.experiment import data_summary
from tfloop.experiment.settings import DescribeSettings
from tfloop.settings import flagfile, options
from tfloop.util.console import say
from tfloop.util.formats import printable

_MAX_CLASSES_SHOWN = 20
_MAX_DAMAGE_SHOWN = 20


def describe(given: DescribeSettings) -> None:
    """Prints the features, audio, labels and damage of TFRecords, and the flags to train on them.

    Each section is printed as soon as it is known, since indexing the files may take a while.
    """
    file_names = paths.expand(given.files, "--files")
    settings = DataSettings(**options.pick(given, SchemaSettings))
    settings = dataclasses.replace(settings, skip_damaged=True)
    features, _ = schema_inference.survey(scan.sample(file_names, settings))
    say("Features of the first records:")
    for key, feature in features.items():
        say(f"  {key!r}: {_feature_line(feature)}")

    try:
        clips = opening.open_and_infer(
            file_names, settings, opening.Part(), labelled=True, quiet=True
        )
    except InputError as error:
        index = Index(file_names, settings, quiet=True)
        records = f"{len(index):,} in {len(file_names):,} file(s)"
        say("\n" + data_summary.with_headings({"Records": records, "Unclear": str(error)}))
        say(_damage_text(index))
        return
    say("\n" + _overview(clips, len(file_names)))
    say(_damage_text(clips.index))
    say("\n" + _label_table(clips))
    say("\nFlags to train on these files, with a --model_dir:")
    say(_flags_to_train(given, clips, file_names).rstrip("\n"))


def _feature_line(feature: schema_inference.Feature) -> str:
    """Returns a feature's type and size as text, such as "float_list, 800 to 16,000 values"."""
    smallest = min(feature.sizes)
    largest = max(feature.sizes)
    size = f"{largest:,}"
    if smallest < largest:
        size = f"{smallest:,} to {largest:,}"
    unit = "bytes" if feature.type == "bytes_list" else "values"
    line = f"{feature.type or 'empty'}, {size} {unit}"
    if feature.sequence:
        line += f", in frames of {feature.width}"
    return line


def _overview(clips: RecordClips, file_count: int) -> str:
    records = data_summary.size(clips, file_count)
    if clips.index.unpacked_paths:
        records += f", {len(clips.index.unpacked_paths)} compressed"
    id_key = clips.spec.schema.id_key
    lines = {
        "Records": records,
        "Audio": data_summary.audio(clips.spec),
        "Lengths": data_summary.lengths(clips),
        "Labels": data_summary.labels(clips.spec),
        "Unknown": data_summary.unknown_labels(clips),
        "Ids": repr(id_key) if id_key else "none; file and record number serve",
    }
    return data_summary.with_headings(lines)


def _damage_text(index: Index) -> str:
    """Returns text that counts the damaged places in the files, and lists the first few."""
    if not index.damage:
        return data_summary.with_headings({"Damage": "none"})
    count = data_summary.with_headings({"Damage": f"{len(index.damage):,} place(s)"})
    return count + "\n  " + listing(index.damage, _MAX_DAMAGE_SHOWN, "\n  ")


def _label_table(clips: RecordClips) -> str:
    classes = clips.spec.classes
    assert clips.labels and classes
    if classes.kind.has_classes:
        return _clips_per_class(clips.labels, classes.names)
    return _value_ranges(clips.labels, classes.names)


def _clips_per_class(labels: Labels, names: list[str]) -> str:
    """Returns a text table of each class's number of clips, most frequent class first.

    If there are many classes, those in the middle are left out.
    """
    clip_count = labels.shape[0]
    counts = labels.per_class()
    lines = []
    for column in np.argsort(-counts, kind="stable"):
        share = counts[column] / clip_count
        lines.append(f"  {counts[column]:>9,.0f} {share:>7.2%}  {names[column]!r}")
    if len(lines) > _MAX_CLASSES_SHOWN:
        half = _MAX_CLASSES_SHOWN // 2
        lines[half:-half] = [f"  ... {len(lines) - _MAX_CLASSES_SHOWN:,} more"]
    per_clip = labels.per_clip()
    spread = f"{per_clip.mean():.2f} labels a clip, {np.sum(per_clip == 0):,} clips with none"
    return "\n".join([f"Clips per class ({spread}):", *lines])


def _value_ranges(labels: Labels, names: list[str]) -> str:
    """Returns text with the range and mean of the known labels, for each output of a regression."""
    matrix = labels.dense(np.arange(labels.shape[0]))
    lines = ["Values:"]
    for name, column in zip(names[:_MAX_CLASSES_SHOWN], matrix.T):
        known = column[~np.isnan(column)]
        if len(known):
            mean = known.mean(dtype=float)
            lines.append(f"  {name!r}: {known.min():.6g} to {known.max():.6g}, mean {mean:.6g}")
    return "\n".join(lines)


def _flags_to_train(given: DescribeSettings, clips: RecordClips, file_names: list[str]) -> str:
    """Returns the text of a flagfile that trains on the files."""
    prepared_config = paths.prepared_config(given.files)
    if prepared_config:
        return flagfile.render({"flagfile": prepared_config})

    splits = paths.splits_among(file_names)
    if "train" not in splits or len(splits) == 1:
        splits = {}
    flags: dict[str, Any] = {"train_files": given.files}
    if splits:
        flags["train_files"] = _as_patterns(splits["train"])
    if "valid" in splits:
        flags["valid_files"] = _as_patterns(splits["valid"])
    else:
        flags["valid_fraction"] = 0.1
    flags.update(clips.spec.as_flags())
    for name, value in options.pick(given, SchemaSettings).items():
        if value != getattr(SchemaSettings, name):
            flags[name] = value
    if clips.index.damage:
        flags["skip_damaged"] = True

    text = flagfile.render(flags)
    schema = clips.spec.schema
    if schema.kind == "waveform" and not schema.sample_rate:
        text += "# Add --sample_rate for waveforms, or --feature_shape for features.\n"
    left_out = [*splits.get("test", ()), *splits.get("", ())]
    if left_out:
        shown = printable(listing(_as_patterns(left_out), 3))
        text += f"# Left out, going by their names: {shown}\n"
    return text


def _as_patterns(file_names: list[str]) -> tuple[str, ...]:
    """Returns one glob if there is one that matches just these files, and else the files."""
    pattern = os.path.commonprefix(file_names) + "*"  # noqa: RUF071
    try:
        is_exact = len(file_names) > 1 and set(paths.expand([pattern])) == set(file_names)
    except InputError:
        is_exact = False
    return (pattern,) if is_exact else tuple(file_names)
