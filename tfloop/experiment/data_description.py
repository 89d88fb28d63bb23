"""Prints what TFRecords hold, for the describe command."""

import contextlib
import dataclasses
import os
from typing import Any

import numpy as np

from tfloop.data import paths
from tfloop.data.clips import opening
from tfloop.data.clips.clips import RecordClips
from tfloop.data.index import scan
from tfloop.data.index.index import Index
from tfloop.data.records import schema_inference
from tfloop.data.settings import DataSettings, SchemaSettings
from tfloop.errors import InputError, listing
from tfloop.experiment.settings import DescribeSettings
from tfloop.experiment.training import summary
from tfloop.settings import flagfile, options
from tfloop.util.formats import printable

_MOST_CLASSES = 20


def run(given: DescribeSettings) -> None:
    sources = paths.expand(given.files, "--files")
    settings = DataSettings(**{**options.pick(given, SchemaSettings), "skip_damaged": True})
    features, _ = schema_inference.survey(scan.sample(sources, settings))
    print("Features of the first records:")
    for key, feature in features.items():
        print(f"  {key!r}: {_feature(feature)}")
    try:
        clips = opening.open_and_infer(sources, settings, opening.Part(), True, quiet=True)
    except InputError as error:
        index = Index(sources, settings, quiet=True)
        rows = {"Records": f"{len(index):,} in {len(sources):,} file(s)", "Unclear": str(error)}
        print(f"\n{summary.table(rows)}\n{_damage(index)}")
        return
    rows = {
        "Records": summary.size(clips, len(sources))
        + f", {len(clips.index.compressed)} compressed" * bool(clips.index.compressed),
        "Audio": summary.audio(clips.spec),
        "Lengths": summary.lengths(clips),
        "Labels": summary.labels(clips.spec),
        "Unknown": summary.unknown(clips),
        "Ids": repr(id_key)
        if (id_key := clips.spec.schema.id_key)
        else "none; file and record number serve",
    }
    print(f"\n{summary.table(rows)}\n{_damage(clips.index)}\n\n{_balance(clips)}")
    flags = _flags(given, clips, sources)
    print(f"\nFlags to train on these files, with a --model_dir:\n{flags}", end="")


def _feature(feature: schema_inference.Feature) -> str:
    low, high = min(feature.sizes), max(feature.sizes)
    unit = "bytes" if feature.type == "bytes_list" else "values"
    frames = f", in frames of {feature.width}" * feature.sequence
    return f"{feature.type or 'empty'}, {f'{low:,} to ' * (low < high)}{high:,} {unit}{frames}"


def _damage(index: Index) -> str:
    lines = "\n  " + listing(index.damage, 20, "\n  ") if index.damage else ""
    return summary.table({"Damage": f"{len(index.damage):,} place(s)" if lines else "none"}) + lines


def _balance(clips: RecordClips) -> str:
    assert clips.labels and clips.spec.classes
    counts = clips.labels.per_class()
    names = clips.spec.classes.names
    if clips.spec.classes.regression:
        columns = (c[~np.isnan(c)] for c in clips.labels.dense(np.arange(len(clips))).T)
        ranges = [
            f"  {name!r}: {c.min():.6g} to {c.max():.6g}, mean {c.mean(dtype=float):.6g}"
            for name, c in zip(names[:_MOST_CLASSES], columns)
            if len(c)
        ]
        return "\n".join(["Values:", *ranges])
    per_clip = clips.labels.per_clip()
    lines = [
        f"  {counts[c]:>9,.0f} {counts[c] / len(clips):>7.2%}  {names[c]!r}"
        for c in np.argsort(-counts, kind="stable")
    ]
    if len(lines) > _MOST_CLASSES:
        half = _MOST_CLASSES // 2
        lines[half:-half] = [f"  ... {len(lines) - _MOST_CLASSES:,} more"]
    spread = f"{per_clip.mean():.2f} labels a clip, {np.sum(per_clip == 0):,} clips with none"
    return "\n".join([f"Clips per class ({spread}):", *lines])


def _flags(given: DescribeSettings, clips: RecordClips, sources: list[str]) -> str:
    if config := paths.prepared_config(given.files):
        return flagfile.render({"flagfile": config})
    defaults = dataclasses.asdict(SchemaSettings())
    splits = paths.splits_among(sources)
    if "train" not in splits or len(splits) == 1:
        splits = {}
    flags: dict[str, Any] = {"train_files": _patterns(splits["train"]) if splits else given.files}
    if "valid" in splits:
        flags["valid_files"] = _patterns(splits["valid"])
    else:
        flags["valid_fraction"] = 0.1
    flags.update(clips.spec.as_flags())
    flags.update({k: v for k, v in options.pick(given, SchemaSettings).items() if v != defaults[k]})
    if clips.index.damage:
        flags["skip_damaged"] = True
    schema = clips.spec.schema
    note = "# Add --sample_rate for waveforms, or --feature_shape for features.\n"
    note *= schema.kind == "waveform" and not schema.sample_rate
    if others := [*splits.get("test", ()), *splits.get("", ())]:
        note += f"# Left out, going by their names: {printable(listing(_patterns(others), 3))}\n"
    return flagfile.render(flags) + note


def _patterns(files: list[str]) -> tuple[str, ...]:
    """One glob, if there is one that names just these files."""
    pattern = os.path.commonprefix(files) + "*"  # noqa: RUF071
    with contextlib.suppress(InputError):
        if len(files) > 1 and set(paths.expand([pattern])) == set(files):
            return (pattern,)
    return tuple(files)
