"""What the records hold, and how a clip is decoded from one with protobuf's parser."""

import dataclasses
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfloop.audio_files import sound
from tfloop.errors import InputError, did_you_mean
from tfloop.settings import limits

_LIST_FORMATS = ("float_list", "int64_list")
# The types of the formats whose names are not those of NumPy types.
_DTYPES = {"encoded": "<i2", "float_list": "<f4", "tensor": "<f4", "int64_list": "<i8"}
_UINT8_SILENCE = 128


class AudioSummary(NamedTuple):
    """What the index keeps of one record's audio."""

    frames: int  # Samples or frames, at the record's own rate.
    rate: int  # 0 if the record states none.
    content: int  # A CRC of the audio.
    peak: float  # The greatest magnitude if the values are stored as floats, and else 0.


@dataclasses.dataclass(frozen=True)
class Schema:
    """Which features of the records hold the audio, the labels and the id, and in what form.

    It is stored with a run, under these field names.

    Attributes:
        kind: "waveform", "spectrogram" or "embeddings".
        audio_key: The feature with the audio.
        audio_format: "float_list" or "int64_list", or for bytes a value of `--audio_format`:
            "encoded" (an audio file), "tensor" (a serialized one), or the name of a NumPy type.
        sequence: Whether the audio is a feature list, with one frame in each entry.
        pcm_bits: How many bits the samples in an "int64_list" have.
        sample_rate: The rate to which waveforms are resampled, if it is known.
        rate_key: The feature in which each record states its own sample rate, if there is one.
        bins: How many values a frame has. It is None for waveforms.
        bins_first: Whether a spectrogram is stored as [bins, frames].
        frame_rate: The frames in a second of spectrograms or embeddings, if that is known.
        label_key: The feature with the labels, if they are read.
        id_key: The feature with the clip's id, if there is one.
        stored_rate: The sample rate of records that state none, if it is not `sample_rate`.
        channels: How many channels are interleaved in raw samples. They are averaged.
    """

    kind: str
    audio_key: str
    audio_format: str
    sequence: bool = False
    pcm_bits: int = 16
    sample_rate: int | None = None
    rate_key: str | None = None
    bins: int | None = None
    bins_first: bool = False
    frame_rate: float | None = None
    label_key: str | None = None
    id_key: str | None = None
    stored_rate: int | None = None
    channels: int = 1

    @property
    def rate(self) -> float | None:
        """The samples or frames in a second, if that is known."""
        if self.kind == "waveform":
            return self.sample_rate
        return self.frame_rate

    @property
    def input_form(self) -> str:
        """A phrase on what a model gets, as far as resampling and cutting cannot change it."""
        if self.sample_rate:
            return "waveforms"
        rate = f", {self.frame_rate:g} a second" if self.frame_rate else ""
        return f"{self.audio_key!r} in frames of {self.bins or 1} value(s){rate}"

    @property
    def list_type(self) -> str:
        """The type of the audio's feature: "float_list", "int64_list" or "bytes_list"."""
        if self.audio_format in _LIST_FORMATS:
            return self.audio_format
        return "bytes_list"

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The NumPy type of the stored audio values. For encoded audio files it is int16.

        16-bit WAV is the only kind of audio file whose samples can be read without decoding.
        """
        return np.dtype(_DTYPES.get(self.audio_format, self.audio_format))

    def without_resampling(self) -> "Schema":
        """Returns this schema without its sample rates, on which no column of an index depends."""
        return dataclasses.replace(self, sample_rate=None, stored_rate=None)

    def stored_at(self, rate: int) -> "Schema":
        """Returns this schema for records of this sample rate, which is also the default output."""
        sample_rate = self.sample_rate or rate
        stored_rate = None if rate == sample_rate else rate
        return dataclasses.replace(self, sample_rate=sample_rate, stored_rate=stored_rate)

    def resampled_to(self, rate: int) -> "Schema":
        """Returns the schema that reads the same records at another sample rate."""
        stored_rate = self.stored_rate or self.sample_rate or rate
        return dataclasses.replace(self, sample_rate=rate).stored_at(stored_rate)

    def clip(self, example: tf.train.SequenceExample) -> np.ndarray:
        """Decodes a record's audio: resampled samples from -1 to 1, or stored [frames, bins]."""
        if self.audio_format == "encoded":
            return sound.decode(self.stored_bytes(example), self.sample_rate)[0]
        rate = self._stated_rate(example) or self.stored_rate or 0
        clip = self.mixed(self.shaped(self._stored_numbers(example)))
        return self.resampled(clip, rate)

    def shaped(self, values: np.ndarray) -> np.ndarray:
        """Turns a flat array of stored numbers into samples from -1 to 1, or [frames, bins]."""
        if self.kind != "waveform":
            return self._as_frames(values)
        if values.dtype.kind == "f":
            return values
        bits = self.pcm_bits if self.audio_format == "int64_list" else 8 * values.itemsize
        samples = values.astype(np.float32)
        if values.dtype == np.uint8:
            samples -= _UINT8_SILENCE
        samples /= 2 ** (bits - 1)
        return samples

    def mixed(self, samples: np.ndarray) -> np.ndarray:
        """Returns the mean of the `channels` that are interleaved in raw samples."""
        if self.channels == 1:
            return samples
        return samples.reshape(-1, self.channels).mean(axis=1)

    def resampled(self, clip: np.ndarray, rate: int) -> np.ndarray:
        """Resamples a clip from `rate` to `sample_rate`, unless either is unknown (0 or None)."""
        if rate and self.sample_rate:
            return sound.resample(clip, rate, self.sample_rate)
        return clip

    def lengths(self, frames: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Returns the lengths that clips have once they are resampled.

        Args:
            frames: Each clip's length as it is stored.
            rates: Each clip's own rate, or 0 if it states none.
        """
        if not self.sample_rate:
            return frames
        exact = frames * self.sample_rate / np.where(rates, rates, self.sample_rate)
        return np.maximum(1, np.round(exact)).astype(np.int64)

    def summarize(self, example: tf.train.SequenceExample) -> AudioSummary:
        """Returns the length, rate, CRC and peak of a record's audio. Raises InputError if bad."""
        self._check_list_type(example)
        if self.audio_format == "encoded":
            data = self.stored_bytes(example)
            frames, rate = sound.probe_and_check(data)
            summary = AudioSummary(frames, rate, zlib.crc32(data), peak=0.0)
        else:
            summary = self._summarize_numbers(example)
        if not summary.frames:
            raise InputError(f"the feature {self.audio_key!r} is empty.")
        return summary

    def stored_bytes(self, example: tf.train.SequenceExample) -> bytes:
        """Returns all strings of a record's audio feature, joined."""
        parts = []
        for feature in self._audio_features(example):
            parts.extend(feature.bytes_list.value)
        if self.sequence and self.bins and len({len(part) for part in parts}) > 1:
            raise InputError(f"the frames of {self.audio_key!r} differ in size.")
        return b"".join(parts)

    def _summarize_numbers(self, example: tf.train.SequenceExample) -> AudioSummary:
        """Returns the length, rate, CRC and peak of audio that is stored as numbers, not a file."""
        values = self._stored_numbers(example)
        rate = self._stated_rate(example)
        frames, left_over = divmod(len(values), self.channels)
        if left_over:
            raise InputError(f"{len(values)} samples do not divide into {self.channels} channels.")
        if self.kind != "waveform":
            frames = len(self._as_frames(values))
        elif self.audio_format == "int64_list" and frames:
            loudest = np.abs(values).max()
            if loudest > 2 ** (self.pcm_bits - 1):
                raise InputError(
                    f"a sample of {loudest} is not {self.pcm_bits}-bit. Give --pcm_bits."
                )
        peak = 0.0
        if values.dtype.kind == "f":
            peak = float(np.abs(values).max(initial=0))
        return AudioSummary(frames, rate, zlib.crc32(values.view(np.uint8).data), peak)

    def _check_list_type(self, example: tf.train.SequenceExample) -> None:
        """Raises InputError if a record's audio has another type than `list_type`."""
        features = self._audio_features(example)
        if not features:
            return
        list_type = features[0].WhichOneof("kind")
        if list_type not in (None, self.list_type):
            raise InputError(
                f"{self.audio_key!r} is stored as {list_type}, but the training data as "
                f"{self.list_type}. Store both alike."
            )

    def _stated_rate(self, example: tf.train.SequenceExample) -> int:
        """Returns the sample rate in a record's rate feature, or 0 if it states none.

        Raises InputError if that is no possible rate.
        """
        rate = first_value(example, self.rate_key)
        if rate is None or not rate >= 1:
            return 0
        fault = limits.rate_fault(rate)
        if fault:
            raise InputError(f"{fault}.")
        return int(rate)

    def _audio_features(self, example: tf.train.SequenceExample) -> Sequence[tf.train.Feature]:
        """Returns the features that hold a record's audio: one for each frame, or a single one."""
        if self.sequence and self.audio_key in example.feature_lists.feature_list:
            return example.feature_lists.feature_list[self.audio_key].feature
        if not self.sequence and self.audio_key in example.context.feature:
            return [example.context.feature[self.audio_key]]
        raise missing_feature(example, self.audio_key, "audio_key")

    def _stored_numbers(self, example: tf.train.SequenceExample) -> np.ndarray:
        """Returns a record's audio as a flat array of the numbers that are stored."""
        if self.audio_format in _LIST_FORMATS:
            return self._numbers_in_lists(example)
        data = self.stored_bytes(example)
        if self.audio_format == "tensor":
            tensor = parse_tensor(data)
            if tensor is None:
                raise InputError(f"{self.audio_key!r} is not a serialized tensor.")
            return tensor.reshape(-1)
        if len(data) % np.dtype(self.audio_format).itemsize:
            raise InputError(f"{len(data)} bytes are not {self.audio_format} (--audio_format).")
        return np.frombuffer(data, self.audio_format)

    def _numbers_in_lists(self, example: tf.train.SequenceExample) -> np.ndarray:
        """Joins the numbers of all float lists or integer lists that hold a record's audio."""
        features = self._audio_features(example)
        rows = [_list_numbers(feature, self.audio_format) for feature in features]
        if self.sequence and self.bins and any(len(row) != self.bins for row in rows):
            raise InputError(f"a frame of {self.audio_key!r} has not {self.bins} values.")
        if not rows:
            return np.zeros(0)
        if len(rows) == 1:
            return rows[0]
        return np.concatenate(rows)

    def _as_frames(self, values: np.ndarray) -> np.ndarray:
        """Reshapes a flat array of stored features to [frames, bins]."""
        assert self.bins
        if len(values) % self.bins:
            raise InputError(
                f"{len(values)} values do not divide into {self.bins} bins (--feature_shape)."
            )
        if self.bins_first:
            return values.reshape(self.bins, -1).T
        return values.reshape(-1, self.bins)


def parse(record: bytes) -> tf.train.SequenceExample:
    """Parses a record as a SequenceExample. An Example's features are then its context."""
    try:
        return tf.train.SequenceExample.FromString(record)
    except DecodeError:
        raise InputError("it is neither an Example nor a SequenceExample.") from None


def parse_tensor(data: bytes) -> np.ndarray | None:
    """Parses what `tf.io.serialize_tensor` wrote. Returns None for any other bytes."""
    tensor_proto_class = type(tf.make_tensor_proto(0))  # TensorFlow does not export it.
    try:
        proto = tensor_proto_class.FromString(data)
        if not proto.tensor_content:
            return None
        return tf.make_ndarray(proto)
    except (DecodeError, TypeError, ValueError, KeyError):
        return None


def values_of(feature: tf.train.Feature) -> Sequence[Any]:
    """Returns a feature's strings, floats or integers, whichever it holds."""
    list_type = feature.WhichOneof("kind")
    if list_type is None:
        return ()
    return getattr(feature, list_type).value


def first_value(example: tf.train.SequenceExample, key: str | None) -> Any:
    """Returns the first value of a record's feature, or None if it is absent or empty."""
    if not key or key not in example.context.feature:
        return None
    values = values_of(example.context.feature[key])
    return values[0] if values else None


def missing_feature(example: tf.train.SequenceExample, key: str, flag: str) -> InputError:
    """Returns the error for a record that lacks the feature which `--flag` names."""
    keys = sorted([*example.context.feature, *example.feature_lists.feature_list])
    present = ", ".join(keys) or "none"
    suggestion = did_you_mean(key, keys)
    return InputError(f"there is no feature {key!r} (--{flag}), only {present}.{suggestion}")


def _list_numbers(feature: tf.train.Feature, list_type: str) -> np.ndarray:
    """Returns the numbers in a feature's "float_list" or "int64_list"."""
    numbers = getattr(feature, list_type)
    if list_type == "int64_list" or not numbers.value:
        return np.asarray(numbers.value, np.int64)
    # Floats are packed at the message's end; older protobufs convert them one by one.
    packed_bytes = 4 * len(numbers.value)
    return np.frombuffer(numbers.SerializeToString()[-packed_bytes:], "<f4")
