"""The lines that say what a command found and will do."""

from typing import Any

import keras
import numpy as np

from tfloop.cluster import gpus
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.clips.clips import Clips
from tfloop.data.spec import DataSpec
from tfloop.errors import listing
from tfloop.experiment.settings import TrainSettings
from tfloop.util import formats, terminal

_NAME_COLUMNS = 10
_FORMATS = {
    "float_list": "a float list",
    "int64_list": "an int64 list",
    "encoded": "audio files",
    "tensor": "tensors",
}
_LABELS = {
    "index": "class indices",
    "multi_hot": "multi-hot or soft rows",
    "text": "text",
    "values": "values",
}
_POOLING = {"mean": "the mean over", "max": "the maximum over", "center": "the middle one of"}


def table(rows: dict[str, str]) -> str:
    # Names from the data must not reach a terminal as control characters.
    clean = {name: formats.printable(text) for name, text in rows.items() if text}
    lines = [f"{name + ':':<{_NAME_COLUMNS}}{text}" for name, text in clean.items()]
    return "\n".join(terminal.wrapped(line, indent=_NAME_COLUMNS) for line in lines)


def devices(group: ReplicaGroup) -> str:
    kind = "GPU" if group.on_gpu else "CPU"
    collective = f", {group.collective}" if group.replicas > 1 else ""
    workers = f" on {group.workers} workers" if group.workers > 1 else ""
    return f"{group.replicas} {kind} replica{'s' * (group.replicas > 1)}{workers}{collective}"


def precision(settings: TrainSettings, group: ReplicaGroup) -> str:
    """Names the run's precision, and TF32 wherever that is used or was turned off."""
    if not settings.tf32:
        return f"{settings.precision} without TF32"
    if group.on_gpu and gpus.uses_tf32():
        return f"{settings.precision} with TF32 (--notf32 turns it off)"
    return settings.precision


def size(clips: Clips, files: int) -> str:
    return f"{len(clips):,} clips in {files:,} file{'s' * (files > 1)}"


def audio(spec: DataSpec) -> str:
    schema = spec.schema
    stored = _FORMATS.get(schema.audio_format, f"{schema.audio_format} bytes")
    if schema.kind == "waveform":
        bits = f" of {schema.pcm_bits}-bit samples" * (schema.audio_format == "int64_list")
        what = f"waveforms at {schema.sample_rate} Hz" if schema.sample_rate else "vectors"
        if schema.stored_rate:
            what = f"waveforms resampled from {schema.stored_rate} to {schema.sample_rate} Hz"
        return f"{schema.audio_key!r}, {what}, stored as {stored}{bits}"
    order = ", bins first" * schema.bins_first
    what = f"{schema.kind} of {schema.bins} values a frame"
    return f"{schema.audio_key!r}, {what}, stored as {stored}{order}"


def lengths(clips: Clips) -> str:
    rate = clips.spec.schema.rate
    unit = "s" if rate else "frames" if clips.spec.schema.bins else "values"
    low, middle, high = (
        f"{n / (rate or 1):.4g}" for n in np.percentile(clips.lengths, [0, 50, 100])
    )
    total = f"; {formats.duration(clips.lengths.sum() / rate)} in all" if rate else ""
    return f"{low} to {high} {unit}, median {middle}{total}"


def window(spec: DataSpec) -> str:
    seconds = f", {spec.window / rate:.3g} s" if (rate := spec.schema.rate) else ""
    return f"{spec.input_shape}{seconds}; a longer clip gets {_POOLING[spec.pooling]} its windows"


def labels(spec: DataSpec) -> str:
    classes = spec.classes
    assert classes
    count = len(classes.names)
    what = f"output{'s' * (count > 1)}" if classes.regression else f"class{'es' * (count > 1)}"
    return (
        f"{spec.schema.label_key!r}, {_LABELS[classes.format]}; {classes.task}, {count} {what}: "
        + listing(classes.names, 5, "; ")
    )


def unknown(clips: Clips) -> str:
    if not (clips.labels and clips.labels.unknown):
        return ""
    count = len(clips.labels.unknown.rows)
    return f"{count:,} labels, {count / np.prod(clips.labels.shape):.1%} of all"


def model(name: str, built: keras.Model) -> str:
    return f"{name}, {built.count_params():,} parameters"


def backbone(settings: TrainSettings, layer: Any) -> str:
    if not layer:
        return ""
    source = f" at {layer.revision[:10]}" if layer.revision else ""
    output = f" from {layer.output_name!r}" if hasattr(layer, "output_name") else ""
    use = "frozen" + ", with cached embeddings" * bool(settings.cache_embeddings)
    if settings.freeze_epochs is not None:
        scale = settings.backbone_learning_rate_scale
        use = f"trained from epoch {settings.freeze_epochs + 1}, at {scale:g} times the rate"
    return f"{settings.backbone}{source}, {layer.width:,} values{output}; {use}"


def plan(settings: TrainSettings, steps: int) -> str:
    extras = {"mixup": settings.mixup, "gain": settings.gain_db and f"{settings.gain_db:g} dB"}
    return (
        f"{settings.epochs} epochs of {steps} steps, batch {settings.batch_size}, "
        f"{settings.optimizer} at {settings.learning_rate:g} ({settings.schedule})"
        + "".join(f", {name} {value}" for name, value in extras.items() if value)
    )


def schedule_note(settings: TrainSettings, stored: TrainSettings | None) -> str:
    if not stored or stored.epochs == settings.epochs:
        return ""
    change = f"--epochs was {stored.epochs} and is now {settings.epochs}."
    if settings.schedule not in ("cosine", "one_cycle"):
        return f"{change} The {settings.schedule} learning-rate schedule does not depend on that."
    return (
        f"{change} The {settings.schedule} schedule is laid over the new total, so the learning "
        "rate jumps to its place on that curve."
    )
