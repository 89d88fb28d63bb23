"""A schema from a sample of the records. Where a guess could be wrong, it asks for the flag."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfloop.data.records import schema
from tfloop.data.records.schema import Schema
from tfloop.data.settings import SchemaSettings
from tfloop.decoding import sound
from tfloop.errors import InputError

_AUDIO = re.compile(r"audio|wave|wav$|samples$|signal|spec|mel|embed|^features?$|^x$", re.I)
_LABEL = re.compile(r"(.*[/_])?(labels?|tags?|class(es)?|targets?|category|y)(_ids?|_index)?", re.I)
_IDS = ("id", "tid", "video_id", "clip_id", "track_id", "uid", "filename", "fname", "path", "key")
_RATE = re.compile(r"(.*[/_])?(sampl(e|ing)_?rate|sr)|rate", re.I)
# A feature with more values or bytes than this is no name and no setting.
_SMALL = 64


@dataclasses.dataclass
class Feature:
    """What the sample shows of one feature."""

    sequence: bool
    type: str = ""
    sizes: list[int] = dataclasses.field(default_factory=list)  # Values or bytes, per record.
    width: int = 0  # Of the first frame of a sequence.
    first: Any = None


def survey(sample: Iterable[tuple[str, bytes]]) -> tuple[dict[str, Feature], list[Any]]:
    """The features of the sampled records by name, and the parsed records."""
    found: dict[str, Feature] = {}
    examples = []
    for where, record in sample:
        try:
            example = schema.parse(record)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        examples.append(example)
        plain = [(key, False, [f]) for key, f in example.context.feature.items()]
        lists = [(key, True, f.feature) for key, f in example.feature_lists.feature_list.items()]
        for key, sequence, frames in sorted(plain + lists, key=lambda item: item[0]):
            feature = found.setdefault(key, Feature(sequence))
            sizes = [_size(frame) for frame in frames]
            feature.sizes.append(sum(sizes))
            if feature.first is None and sizes and sizes[0]:
                feature.type, feature.width = frames[0].WhichOneof("kind"), sizes[0]
                feature.first = schema.values_of(frames[0])[0]
    return found, examples


def infer(sample: Iterable[tuple[str, bytes]], settings: SchemaSettings, labelled: bool) -> Schema:
    features, examples = survey(sample)
    for flag in ("audio_key", "label_key", "id_key", "mask_key"):
        if (key := getattr(settings, flag)) and key not in features:
            raise InputError(f"In the records, {schema.missing(examples[0], key, flag)}")
    id_key = settings.id_key or next((key for key in _IDS if key in features), None)
    rates = [k for k, f in features.items() if _RATE.fullmatch(k) and f.type != "bytes_list"]
    rate_key = rates[0] if rates else None
    rest = {
        k: f
        for k, f in features.items()
        if k not in (id_key, rate_key, settings.label_key, settings.mask_key)
    }
    audio_key = settings.audio_key or _audio_key(rest, features)
    rest.pop(audio_key, None)
    label_key = settings.label_key or (_label_key(rest, features) if labelled else None)
    audio = features[audio_key]
    found = Schema(
        kind="waveform",
        audio_key=audio_key,
        audio_format=_audio_format(audio_key, audio, settings),
        sequence=audio.sequence,
        pcm_bits=settings.pcm_bits,
        label_key=label_key,
        id_key=id_key,
    )
    if shape := _feature_shape(found, audio, settings):
        return dataclasses.replace(found, **shape)
    rate = settings.sample_rate or _usual_rate(found, rate_key, examples)
    return dataclasses.replace(found, sample_rate=rate, rate_key=rate_key)


def _size(feature: Any) -> int:
    values = schema.values_of(feature)
    return sum(map(len, values)) if feature.HasField("bytes_list") else len(values)


def _only(candidates: Sequence[str], flag: str, features: Iterable[str]) -> str:
    if len(candidates) == 1:
        return candidates[0]
    what = "the audio" if flag == "audio_key" else "the labels"
    choices = ", ".join(candidates or list(features)) or "(the records have no features)"
    raise InputError(f"Cannot tell which feature holds {what}. Give --{flag}, one of: {choices}.")


def _audio_key(rest: dict[str, Feature], features: Iterable[str]) -> str:
    rest = {key: f for key, f in rest.items() if not _LABEL.fullmatch(key)}
    large = [key for key, f in rest.items() if f.sequence or max(f.sizes) > _SMALL]
    large = large or [key for key, f in rest.items() if max(f.sizes) > 1 and f.type != "bytes_list"]
    return _only([key for key in large if _AUDIO.search(key)] or large, "audio_key", features)


def _label_key(rest: dict[str, Feature], features: Iterable[str]) -> str:
    return _only([key for key in rest if _LABEL.fullmatch(key)], "label_key", features)


def _audio_format(key: str, audio: Feature, settings: SchemaSettings) -> str:
    if not audio.type:
        raise InputError(f"The feature {key!r} is empty in the first records. Check --audio_key.")
    if audio.type != "bytes_list":
        if settings.audio_format:
            raise InputError(f"--audio_format is for bytes, but {key!r} is a {audio.type}.")
        return audio.type
    if settings.audio_format:
        return settings.audio_format
    if sound.is_encoded(audio.first):
        return "encoded"
    if not audio.sequence and schema.tensor_in(audio.first) is not None:
        return "tensor"
    if audio.sequence and (key == "audio_embedding" or not _could_be_floats(audio.first)):
        return "uint8"
    raise InputError(
        f"The feature {key!r} holds raw bytes. Say what they are: --audio_format=int16 for the "
        "usual PCM, or float32, uint8, int32."
    )


def _could_be_floats(data: bytes) -> bool:
    sizes = np.abs(np.frombuffer(data[: len(data) // 4 * 4], "<f4"))
    return len(data) % 4 == 0 and bool(np.all((sizes == 0) | ((sizes > 1e-12) & (sizes < 1e6))))


def _feature_shape(found: Schema, audio: Feature, settings: SchemaSettings) -> dict[str, Any]:
    """The fields of a schema of stored features; nothing for waveforms."""
    shape, axes, rate = settings.feature_shape, settings.feature_axes, settings.frame_rate
    if found.audio_format == "encoded":
        if shape:
            raise InputError(f"--feature_shape is for features, but {found.audio_key!r} is audio.")
        return {}
    if not shape and audio.sequence and not (audio.width == 1 and settings.sample_rate):
        packed = found.audio_format not in ("float_list", "int64_list", "tensor")
        shape = (audio.width // (np.dtype(found.audio_format).itemsize if packed else 1),)
        rate = rate or (1.0 if found.audio_key == "audio_embedding" else None)
    if not shape and found.audio_format == "tensor":
        stored = np.squeeze(schema.tensor_in(audio.first)).shape  # type: ignore[arg-type]
        if len(stored) > 1:
            raise InputError(
                f"{found.audio_key!r} has shape {stored}. Give --feature_shape, with -1 for time."
            )
    if not shape:
        return {}
    if len(shape) > 2 or max(shape) < 1 or any(size < 1 and size != -1 for size in shape):
        raise InputError("--feature_shape takes one size, or two of which one may be -1: 96,-1.")
    if len(shape) == 1:
        return {"kind": "embeddings", "bins": shape[0], "frame_rate": rate}
    if not axes and -1 not in shape:
        raise InputError(
            "Which axis of --feature_shape is time? Write it as -1, or give --feature_axes."
        )
    bins_first = axes == "bins_frames" if axes else shape[1] == -1
    bins = shape[0 if bins_first else 1]
    if bins == -1:
        raise InputError(
            f"With --feature_axes={axes}, the -1 in --feature_shape is not on the frames."
        )
    return {"kind": "spectrogram", "bins": bins, "bins_first": bins_first, "frame_rate": rate}


def _usual_rate(found: Schema, rate_key: str | None, examples: Sequence[Any]) -> int | None:
    rates: collections.Counter[int] = collections.Counter()
    for example in examples:
        features = example.context.feature
        if found.audio_format == "encoded":
            try:
                rates[sound.probe(found.stored_bytes(example))[1]] += 1
            except InputError:  # The index names the record.
                continue
        elif rate_key and rate_key in features:
            rates.update(int(rate) for rate in schema.values_of(features[rate_key])[:1])
    return rates.most_common(1)[0][0] if rates else None
