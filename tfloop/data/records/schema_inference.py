"""Infers a schema from a sample of the records. An unsafe guess raises InputError instead."""

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfloop.audio_files import sound
from tfloop.data.records import schema as schemas
from tfloop.data.records.schema import Schema
from tfloop.data.settings import RAW_FORMATS, SchemaSettings
from tfloop.errors import InputError, MissingPackage
from tfloop.settings import limits

# The usual names of the features with the audio, the labels, the id and the sample rate.
_AUDIO_NAME = re.compile(r"audio|wave|wav$|samples$|signal|spec|mel|embed|^features?$|^x$", re.I)
_LABEL_NAME = re.compile(
    r"(.*[/_])?(labels?|tags?|class(es)?|targets?|category|y)(_ids?|_index)?", re.I
)
_ID_NAMES = (
    "id",
    "tid",
    "video_id",
    "clip_id",
    "track_id",
    "uid",
    "filename",
    "fname",
    "path",
    "key",
)
_RATE_NAME = re.compile(r"(.*[/_])?(sampl(e|ing)_?rate|sr)|rate", re.I)

# A feature with more values or bytes than this is too large to be an id or other metadata.
_SMALL_FEATURE = 64
# AudioSet publishes its embeddings under this name, as one frame of bytes for each second.
_AUDIOSET_KEY = "audio_embedding"
_AUDIOSET_FRAME_RATE = 1.0
# Real float features are zero, or have a magnitude between these two.
_LEAST_FLOAT = 1e-12
_GREATEST_FLOAT = 1e6
_TIME_AXIS = -1  # In --feature_shape.


@dataclasses.dataclass
class Feature:
    """What a sample of the records shows of one feature.

    Attributes:
        sequence: Whether it is a feature list, with an entry for each frame.
        type: "bytes_list", "float_list" or "int64_list"; or "" if it is always empty.
        sizes: How many values or bytes it has in each record that holds it.
        width: How many values or bytes its first frame has. A plain feature is one frame.
        first: Its first value: a string or a number.
    """

    sequence: bool
    type: str = ""
    sizes: list[int] = dataclasses.field(default_factory=list)
    width: int = 0
    first: Any = None

    def observe(self, frames: Sequence[tf.train.Feature]) -> None:
        """Updates this summary with one more record. A plain feature is passed as one frame."""
        sizes = [_size(frame) for frame in frames]
        self.sizes.append(sum(sizes))
        if self.first is None and sizes and sizes[0]:
            self.type = frames[0].WhichOneof("kind")
            self.width = sizes[0]
            self.first = schemas.values_of(frames[0])[0]


class Survey(NamedTuple):
    """What a sample of the records holds."""

    features: dict[str, Feature]  # By name.
    examples: list[tf.train.SequenceExample]  # The parsed records.


def survey(sample: Iterable[tuple[str, bytes]]) -> Survey:
    """Parses records, and describes their features. `sample` has (location for errors, bytes)."""
    features: dict[str, Feature] = {}
    examples = []
    for where, record in sample:
        try:
            example = schemas.parse(record)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        examples.append(example)
        plain = example.context.feature
        lists = example.feature_lists.feature_list
        for key in sorted({*plain, *lists}):
            if key in plain:
                features.setdefault(key, Feature(sequence=False)).observe([plain[key]])
            if key in lists:
                features.setdefault(key, Feature(sequence=True)).observe(lists[key].feature)
    return Survey(features, examples)


def infer(
    sample: Iterable[tuple[str, bytes]],
    settings: SchemaSettings,
    labelled: bool,
    like: Schema | None = None,
) -> Schema:
    """Returns the schema of some records. What the settings leave open is inferred from them.

    Args:
        sample: Pairs of a record's location, as text for error messages, and its bytes.
        settings: The user's flags, such as --audio_key, which override any guess.
        labelled: Whether to look for labels if the settings name none.
        like: The schema of the training data. Where it fits these records, it precedes any guess.
    """
    features, examples = survey(sample)
    if like:
        settings = _completed_like(like, settings, features)
    for flag in ("audio_key", "label_key", "id_key", "mask_key"):
        key = getattr(settings, flag)
        if key and key not in features:
            raise InputError(f"In the records, {schemas.missing_feature(examples[0], key, flag)}")

    id_key = settings.id_key or _guess_id_key(features)
    rate_key = _guess_rate_key(features)
    taken = {id_key, rate_key, settings.label_key, settings.mask_key}
    audio_key = settings.audio_key or _guess_audio_key(features, taken)
    taken.add(audio_key)
    label_key = settings.label_key or None
    if labelled and not label_key:
        label_key = _guess_label_key(features, taken)

    audio = features[audio_key]
    schema = Schema(
        kind="waveform",
        audio_key=audio_key,
        audio_format=_audio_format(audio_key, audio, settings),
        sequence=audio.sequence,
        pcm_bits=settings.pcm_bits,
        label_key=label_key,
        id_key=id_key,
    )
    shape = _feature_shape(schema, audio, settings)
    if shape:
        return _as_stored_features(schema, shape, settings)
    sample_rate = settings.sample_rate or _commonest_rate(schema, rate_key, examples)
    return dataclasses.replace(schema, sample_rate=sample_rate, rate_key=rate_key)


def _completed_like(
    like: Schema, settings: SchemaSettings, features: dict[str, Feature]
) -> SchemaSettings:
    """Returns the settings, with what they leave open taken from a schema if `features` allow."""
    inherited: dict[str, Any] = {"frame_rate": like.frame_rate}
    for flag in ("audio_key", "label_key", "id_key"):
        if getattr(like, flag) in features:
            inherited[flag] = getattr(like, flag)
    audio = features.get(settings.audio_key or like.audio_key)
    has_raw_bytes = audio and audio.type == "bytes_list" and not sound.is_encoded(audio.first)
    if has_raw_bytes and like.audio_format in RAW_FORMATS:
        inherited["audio_format"] = like.audio_format
    if like.kind == "embeddings":
        inherited["feature_shape"] = (like.bins,)
    elif like.kind == "spectrogram":
        # The size of the time axis is never used, so this shape suits either order of the axes.
        inherited["feature_shape"] = (like.bins, like.bins)
        if _TIME_AXIS not in settings.feature_shape:
            inherited["feature_axes"] = "bins_frames" if like.bins_first else "frames_bins"
    left_open = {name: value for name, value in inherited.items() if not getattr(settings, name)}
    return dataclasses.replace(settings, **left_open)


def _size(feature: tf.train.Feature) -> int:
    """Counts a feature's numbers, or the bytes in its strings."""
    values = schemas.values_of(feature)
    if feature.HasField("bytes_list"):
        return sum(len(string) for string in values)
    return len(values)


def _guess_id_key(features: dict[str, Feature]) -> str | None:
    for key in _ID_NAMES:
        if key in features:
            return key
    return None


def _guess_rate_key(features: dict[str, Feature]) -> str | None:
    for key, feature in features.items():
        if _RATE_NAME.fullmatch(key) and feature.type != "bytes_list":
            return key
    return None


def _guess_audio_key(features: dict[str, Feature], taken: set[str | None]) -> str:
    """Guesses the audio feature's name among those not `taken`: by size, and then by name."""
    large = []
    several_numbers = []
    for key, feature in features.items():
        if key in taken or _LABEL_NAME.fullmatch(key):
            continue
        if feature.sequence or max(feature.sizes) > _SMALL_FEATURE:
            large.append(key)
        elif max(feature.sizes) > 1 and feature.type != "bytes_list":
            several_numbers.append(key)
    candidates = large or several_numbers
    named_as_audio = [key for key in candidates if _AUDIO_NAME.search(key)]
    return _only_candidate(named_as_audio or candidates, features, "the audio", "audio_key")


def _guess_label_key(features: dict[str, Feature], taken: set[str | None]) -> str:
    """Picks the labels by their name, among the features that are not `taken`."""
    candidates = [key for key in features if key not in taken and _LABEL_NAME.fullmatch(key)]
    return _only_candidate(candidates, features, "the labels", "label_key")


def _only_candidate(
    candidates: list[str], features: dict[str, Feature], content: str, flag: str
) -> str:
    """Returns the only candidate. With none or several, raises an InputError that names `flag`.

    `content` says in the message what was looked for, such as "the audio".
    """
    if len(candidates) == 1:
        return candidates[0]
    choices = ", ".join(candidates or list(features)) or "(the records have no features)"
    raise InputError(
        f"Cannot tell which feature holds {content}. Give --{flag}, one of: {choices}."
    )


def _audio_format(key: str, audio: Feature, settings: SchemaSettings) -> str:
    """Returns how the audio is stored, such as "encoded". Raises InputError if that is unclear."""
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
    if not audio.sequence and schemas.parse_tensor(audio.first) is not None:
        return "tensor"
    if audio.sequence and (key == _AUDIOSET_KEY or not _could_be_floats(audio.first)):
        return "uint8"
    raise InputError(
        f"The feature {key!r} holds raw bytes. Say what they are: --audio_format=int16 for the "
        "usual PCM, or float32, uint8, int32."
    )


def _could_be_floats(data: bytes) -> bool:
    """Tells whether these bytes, read as float32, give numbers of a likely size."""
    if len(data) % 4:
        return False
    magnitudes = np.abs(np.frombuffer(data, "<f4"))
    likely = (magnitudes > _LEAST_FLOAT) & (magnitudes < _GREATEST_FLOAT)
    return bool(np.all(likely | (magnitudes == 0)))


def _feature_shape(schema: Schema, audio: Feature, settings: SchemaSettings) -> Sequence[int]:
    """Returns the shape of stored spectrograms or embeddings, or () if the audio is a waveform.

    It is --feature_shape if that is given, and else the width of a feature list's frames.
    """
    if settings.feature_shape:
        if schema.audio_format == "encoded":
            raise InputError(f"--feature_shape is for features, but {schema.audio_key!r} is audio.")
        return settings.feature_shape
    if schema.audio_format == "encoded":
        return ()
    one_sample_a_frame = audio.width == 1 and settings.sample_rate
    if audio.sequence and not one_sample_a_frame:
        if schema.audio_format in ("float_list", "int64_list", "tensor"):
            return (audio.width,)
        return (audio.width // np.dtype(schema.audio_format).itemsize,)
    if schema.audio_format == "tensor":
        _refuse_tensor_of_several_axes(schema.audio_key, audio.first)
    return ()


def _refuse_tensor_of_several_axes(key: str, serialized: bytes) -> None:
    """Raises InputError if a tensor has several axes longer than 1, since any could be time."""
    tensor = schemas.parse_tensor(serialized)
    if tensor is None:
        return
    shape = np.squeeze(tensor).shape
    if len(shape) > 1:
        raise InputError(f"{key!r} has shape {shape}. Give --feature_shape, with -1 for time.")


def _as_stored_features(schema: Schema, shape: Sequence[int], settings: SchemaSettings) -> Schema:
    """Returns the schema changed to embeddings if `shape` has one size, or spectrograms if two.

    Raises InputError if the shape is invalid, or if it is unclear which axis is time.
    """
    has_bad_size = any(size < 1 and size != _TIME_AXIS for size in shape)
    if len(shape) > 2 or max(shape) < 1 or has_bad_size:
        raise InputError("--feature_shape takes one size, or two of which one may be -1: 96,-1.")
    frame_rate = settings.frame_rate
    if len(shape) == 1:
        if schema.audio_key == _AUDIOSET_KEY and not settings.feature_shape:
            frame_rate = frame_rate or _AUDIOSET_FRAME_RATE
        return dataclasses.replace(schema, kind="embeddings", bins=shape[0], frame_rate=frame_rate)

    axes = settings.feature_axes
    if axes:
        bins_first = axes == "bins_frames"
    elif _TIME_AXIS in shape:
        bins_first = shape[1] == _TIME_AXIS
    else:
        raise InputError(
            "Which axis of --feature_shape is time? Write it as -1, or give --feature_axes."
        )
    bins = shape[0] if bins_first else shape[1]
    if bins == _TIME_AXIS:
        raise InputError(
            f"With --feature_axes={axes}, the -1 in --feature_shape is not on the frames."
        )
    return dataclasses.replace(
        schema, kind="spectrogram", bins=bins, bins_first=bins_first, frame_rate=frame_rate
    )


def _commonest_rate(
    schema: Schema, rate_key: str | None, examples: Sequence[tf.train.SequenceExample]
) -> int | None:
    """Returns the sample rate that most of these records state, or None if none states one."""
    rates: collections.Counter[int] = collections.Counter()
    for example in examples:
        if schema.audio_format == "encoded":
            try:
                _, rate = sound.probe(schema.stored_bytes(example))
            except MissingPackage:
                raise
            except InputError:  # Building the index will name the record.
                continue
        else:
            rate = schemas.first_value(example, rate_key)
        if rate is not None and not limits.rate_fault(rate):
            rates[int(rate)] += 1
    if not rates:
        return None
    commonest, _ = rates.most_common(1)[0]
    return commonest
