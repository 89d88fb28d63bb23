"""The describe command."""

import dataclasses
from typing import Any

import numpy as np

from tfloop import flagfile, options
from tfloop.data import index as indexing
from tfloop.data import paths, reading, survey
from tfloop.data.clips import RecordClips
from tfloop.data.settings import DataSettings, SchemaSettings
from tfloop.errors import InputError, listing
from tfloop.jobs import summary
from tfloop.jobs.settings import DescribeSettings

_MOST_CLASSES = 20


def run(given: DescribeSettings) -> None:
    sources = paths.expand(given.files, "--files")
    settings = DataSettings(**{**options.pick(given, SchemaSettings), "skip_damaged": True})
    features, _ = survey.survey(indexing.sample(sources, settings))
    print("Features of the first records:")
    for key, feature in features.items():
        print(f"  {key!r}: {_feature(feature)}")
    try:
        clips = reading.decide(sources, settings, reading.Part(), True, quiet=True)
    except InputError as error:
        index = indexing.Index(sources, settings, indexing.Visitor(), quiet=True)
        rows = {"Records": f"{len(index):,} in {len(sources):,} file(s)", "Unclear": str(error)}
        print(f"\n{summary.table(rows)}\n{_damage(index)}")
        return
    rows = {
        "Records": summary.size(clips, len(sources))
        + f", {clips.index.compressed} compressed" * bool(clips.index.compressed),
        "Audio": summary.audio(clips.layout),
        "Lengths": summary.lengths(clips),
        "Labels": summary.labels(clips.layout),
        "Ids": repr(id_key)
        if (id_key := clips.layout.schema.id_key)
        else "none; file and record number serve",
    }
    print(f"\n{summary.table(rows)}\n{_damage(clips.index)}\n\n{_balance(clips)}")
    print(f"\nFlags to train on these files, with a --model_dir:\n{_flags(given, clips)}", end="")


def _feature(feature: survey.Feature) -> str:
    low, high = min(feature.sizes), max(feature.sizes)
    unit = "bytes" if feature.type == "bytes_list" else "values"
    frames = f", in frames of {feature.width}" * feature.sequence
    return f"{feature.type or 'empty'}, {f'{low:,} to ' * (low < high)}{high:,} {unit}{frames}"


def _damage(index: indexing.Index) -> str:
    lines = "\n  " + listing(index.damage, 20, "\n  ") if index.damage else ""
    return summary.table({"Damage": f"{len(index.damage):,} place(s)" if lines else "none"}) + lines


def _balance(clips: RecordClips) -> str:
    assert clips.labels and clips.layout.classes
    counts, names, per_clip = (
        clips.labels.per_class(),
        clips.layout.classes.names,
        clips.labels.per_clip(),
    )
    lines = [
        f"  {counts[c]:>9,.0f} {counts[c] / len(clips):>7.2%}  {names[c]!r}"
        for c in np.argsort(-counts, kind="stable")
    ]
    if len(lines) > _MOST_CLASSES:
        half = _MOST_CLASSES // 2
        lines[half:-half] = [f"  ... {len(lines) - _MOST_CLASSES:,} more"]
    spread = f"{per_clip.mean():.2f} labels a clip, {np.sum(per_clip == 0):,} clips with none"
    return "\n".join([f"Clips per class ({spread}):", *lines])


def _flags(given: DescribeSettings, clips: RecordClips) -> str:
    defaults = dataclasses.asdict(SchemaSettings())
    flags: dict[str, Any] = {
        "train_files": given.files,
        "valid_fraction": 0.1,
        **clips.layout.as_flags(),
    }
    flags.update({k: v for k, v in options.pick(given, SchemaSettings).items() if v != defaults[k]})
    if clips.index.damage:
        flags["skip_damaged"] = True
    schema = clips.layout.schema
    note = "# Add --sample_rate for waveforms, or --feature_shape for features.\n"
    return flagfile.render(flags) + note * (schema.kind == "waveform" and not schema.sample_rate)
