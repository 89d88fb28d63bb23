"""Formats the lines of text about the data that the commands print."""

from collections.abc import Mapping

import numpy as np

from tfloop.data.clips.clips import Clips, RecordClips
from tfloop.data.spec import DataSpec
from tfloop.errors import listing, log
from tfloop.util import formats, terminal

_HEADING_WIDTH = 10
_AUDIO_FORMATS = {
    "float_list": "a float list",
    "int64_list": "an int64 list",
    "encoded": "audio files",
    "tensor": "tensors",
}
_LABEL_FORMATS = {
    "index": "class indices",
    "multi_hot": "multi-hot or soft rows",
    "text": "text",
    "values": "values",
}
_POOLINGS = {"mean": "the mean over", "max": "the maximum over", "center": "the middle one of"}


def with_headings(texts: Mapping[str, str]) -> str:
    """Returns a line `Heading:  text` for each text that is not empty."""
    lines = []
    for heading, text in texts.items():
        if text:
            # Names from the data must not reach a terminal as control characters.
            line = f"{heading}:".ljust(_HEADING_WIDTH) + formats.printable(text)
            lines.append(terminal.wrapped(line, indent=_HEADING_WIDTH))
    return "\n".join(lines)


def size(clips: RecordClips, file_count: int) -> str:
    """Returns text such as "1,200 clips in 3 files"."""
    noun = "files" if file_count > 1 else "file"
    text = f"{len(clips):,} clips in {file_count:,} {noun}"
    if clips.model_labelled.any():
        text += f", {clips.model_labelled.sum():,} of them model-labelled"
    return text


def warn_if_model_labelled(clips: RecordClips, noun: str = "clips") -> None:
    """Warns if some of the clips that a model is judged on have a model's scores as labels."""
    if clips.model_labelled.any():
        log.warning(
            f"{clips.model_labelled.sum():,} of the {len(clips):,} {noun} are model-labelled, so "
            "the metrics tell the agreement with that model, and not with the truth."
        )


def audio(spec: DataSpec) -> str:
    """Returns text on which feature holds the audio, what kind it is, and how it is stored."""
    schema = spec.schema
    stored_as = _AUDIO_FORMATS.get(schema.audio_format, f"{schema.audio_format} bytes")
    if schema.kind != "waveform":
        content = f"{schema.kind} of {schema.bins} values a frame"
        if schema.bins_first:
            stored_as += ", bins first"
        return f"{schema.audio_key!r}, {content}, stored as {stored_as}"
    if schema.stored_rate:
        content = f"waveforms resampled from {schema.stored_rate} to {schema.sample_rate} Hz"
    elif schema.sample_rate:
        content = f"waveforms at {schema.sample_rate} Hz"
    else:
        content = "vectors"
    if schema.audio_format == "int64_list":
        stored_as += f" of {schema.pcm_bits}-bit samples"
    return f"{schema.audio_key!r}, {content}, stored as {stored_as}"


def lengths(clips: Clips) -> str:
    """Returns text on the clips' lengths, which are in seconds if the rate is known."""
    rate = clips.spec.schema.rate
    if rate:
        unit = "s"
    elif clips.spec.schema.bins:
        unit = "frames"
    else:
        unit = "values"
    shortest, median, longest = np.percentile(clips.lengths, [0, 50, 100]) / (rate or 1)
    text = f"{shortest:.4g} to {longest:.4g} {unit}, median {median:.4g}"
    if rate:
        text += f"; {formats.duration(clips.lengths.sum() / rate)} in all"
    return text


def window(spec: DataSpec) -> str:
    """Returns text on the shape of the model's input, and on how a longer clip is scored."""
    text = str(spec.input_shape)
    if spec.schema.rate:
        text += f", {spec.window / spec.schema.rate:.3g} s"
    return f"{text}; a longer clip gets {_POOLINGS[spec.pooling]} its windows"


def labels(spec: DataSpec) -> str:
    """Returns text on how the labels are stored, the kind of task, and the class names."""
    classes = spec.classes
    assert classes
    count = len(classes.names)
    noun = classes.kind.columns if count > 1 else classes.kind.column
    stored_as = f"{spec.schema.label_key!r}, {_LABEL_FORMATS[classes.format]}"
    return f"{stored_as}; {classes.task}, {count} {noun}: {listing(classes.names, 5, '; ')}"


def unknown_labels(clips: Clips) -> str:
    """Returns text with the count and share of the labels that are unknown, or "" if none is."""
    if not clips.labels or not clips.labels.unknown:
        return ""
    count = int(clips.labels.unknown_per_clip().sum())
    return f"{count:,} labels, {count / np.prod(clips.labels.shape):.1%} of all"
