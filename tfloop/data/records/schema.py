"""What the records hold, and how a clip is decoded from one."""

import dataclasses
import functools
import zlib
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfloop.decoding import sound
from tfloop.errors import InputError, nearest


def parse(record: bytes) -> Any:
    """A record as a SequenceExample; an Example's features are then its context."""
    try:
        return tf.train.SequenceExample.FromString(record)
    except DecodeError:
        raise InputError("it is neither an Example nor a SequenceExample.") from None


def values_of(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    return getattr(feature, kind).value if kind else ()


def missing(example: Any, key: str, flag: str) -> InputError:
    keys = sorted([*example.context.feature, *example.feature_lists.feature_list])
    others = f"{', '.join(keys) or 'none'}.{nearest(key, keys)}"
    return InputError(f"there is no feature {key!r} (--{flag}), only {others}")


@dataclasses.dataclass(frozen=True)
class Schema:
    kind: str  # "waveform", "spectrogram" or "embeddings".
    audio_key: str
    audio_format: str  # "float_list", "int64_list", or one of the flag's values.
    sequence: bool = False  # Whether the audio is a feature list, one frame an entry.
    pcm_bits: int = 16
    sample_rate: int | None = None
    rate_key: str | None = None
    bins: int | None = None
    bins_first: bool = False
    frame_rate: float | None = None
    label_key: str | None = None
    id_key: str | None = None
    stored_rate: int | None = None  # Of records that state none, if it is not `sample_rate`.

    @property
    def rate(self) -> float | None:
        """Samples or frames per second."""
        return self.sample_rate if self.kind == "waveform" else self.frame_rate

    @property
    def list_kind(self) -> str:
        """The type of the audio's feature."""
        return self.audio_format if self.audio_format.endswith("_list") else "bytes_list"

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """Of values that can be read where they lie. Among audio files, those are 16-bit WAV."""
        plain = {"encoded": "<i2", "float_list": "<f4", "tensor": "<f4", "int64_list": "<i8"}
        return np.dtype(plain.get(self.audio_format, self.audio_format))

    def clip(self, example: Any) -> np.ndarray:
        """Samples from -1 to 1, or [frames, bins] as stored."""
        if self.audio_format == "encoded":
            return sound.decode(self.stored_bytes(example), self.sample_rate)[0]
        rate = self._own_rate(example) or self.stored_rate or 0
        return self.resampled(self.shaped(self._numbers(example)), rate)

    def shaped(self, values: np.ndarray) -> np.ndarray:
        """Stored numbers as samples from -1 to 1, or as [frames, bins]."""
        if self.kind != "waveform":
            return self._frames(values)
        if values.dtype.kind == "f":
            return values
        bits = self.pcm_bits if self.audio_format == "int64_list" else 8 * values.itemsize
        samples = values.astype(np.float32)
        if values.dtype == np.uint8:
            samples -= 128
        samples /= 2 ** (bits - 1)
        return samples

    def resampled(self, clip: np.ndarray, rate: int) -> np.ndarray:
        """`rate` is the record's own, or 0."""
        return sound.resample(clip, rate, self.sample_rate) if rate and self.sample_rate else clip

    def lengths(self, frames: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Of clips, once they are resampled."""
        if not self.sample_rate:
            return frames
        exact = frames * self.sample_rate / np.where(rates, rates, self.sample_rate)
        return np.maximum(1, np.round(exact)).astype(np.int64)

    def measure(self, example: Any) -> tuple[int, int, int, float]:
        """Checks that `clip` can decode it. Gives its length, rate, CRC and, of floats, peak."""
        peak = 0.0
        self._require_type(example)
        if self.audio_format == "encoded":
            data = self.stored_bytes(example)
            (length, rate), content = sound.checked(data), zlib.crc32(data)
        else:
            values, rate = self._numbers(example), self._own_rate(example)
            length = len(values if self.kind == "waveform" else self._frames(values))
            content = zlib.crc32(values.view(np.uint8).data)
            if values.dtype.kind == "f":
                peak = float(np.abs(values).max(initial=0))
            pcm = self.kind == "waveform" and self.audio_format == "int64_list"
            if pcm and length and (most := np.abs(values).max()) > 2 ** (self.pcm_bits - 1):
                raise InputError(f"a sample of {most} is not {self.pcm_bits}-bit. Give --pcm_bits.")
        if not length:
            raise InputError(f"the feature {self.audio_key!r} is empty.")
        return length, rate, content, peak

    def _require_type(self, example: Any) -> None:
        for feature in self._features(example)[:1]:
            if (found := feature.WhichOneof("kind")) not in (None, self.list_kind):
                raise InputError(
                    f"{self.audio_key!r} is stored as {found}, but the training data as "
                    f"{self.list_kind}. Store both alike."
                )

    def _own_rate(self, example: Any) -> int:
        feature = example.context.feature.get(self.rate_key) if self.rate_key else None
        stated = () if feature is None else values_of(feature)
        return int(stated[0]) if stated and stated[0] > 0 else 0

    def _features(self, example: Any) -> Any:
        holder = example.feature_lists.feature_list if self.sequence else example.context.feature
        if self.audio_key not in holder:
            raise missing(example, self.audio_key, "audio_key")
        return holder[self.audio_key].feature if self.sequence else [holder[self.audio_key]]

    def stored_bytes(self, example: Any) -> bytes:
        parts = [part for f in self._features(example) for part in f.bytes_list.value]
        if self.sequence and self.bins and len(set(map(len, parts))) > 1:
            raise InputError(f"the frames of {self.audio_key!r} differ in size.")
        return b"".join(parts)

    def _numbers(self, example: Any) -> np.ndarray:
        if self.audio_format.endswith("_list"):
            rows = [_list_values(f, self.audio_format) for f in self._features(example)]
            if self.sequence and self.bins and any(len(row) != self.bins for row in rows):
                raise InputError(f"a frame of {self.audio_key!r} has not {self.bins} values.")
            return rows[0] if len(rows) == 1 else np.concatenate(rows or [np.zeros(0)])
        data = self.stored_bytes(example)
        if self.audio_format == "tensor":
            if (tensor := tensor_in(data)) is None:
                raise InputError(f"{self.audio_key!r} is not a serialized tensor.")
            return tensor.reshape(-1)
        if len(data) % np.dtype(self.audio_format).itemsize:
            raise InputError(f"{len(data)} bytes are not {self.audio_format} (--audio_format).")
        return np.frombuffer(data, self.audio_format)

    def _frames(self, values: np.ndarray) -> np.ndarray:
        assert self.bins
        if len(values) % self.bins:
            raise InputError(
                f"{len(values)} values do not divide into {self.bins} bins (--feature_shape)."
            )
        return values.reshape(self.bins, -1).T if self.bins_first else values.reshape(-1, self.bins)


def tensor_in(data: bytes) -> np.ndarray | None:
    """The numbers that `tf.io.serialize_tensor` wrote, if it did."""
    try:
        proto = type(tf.make_tensor_proto(0)).FromString(data)
        return tf.make_ndarray(proto) if proto.tensor_content else None
    except (DecodeError, TypeError, ValueError, KeyError):
        return None


def _list_values(feature: Any, kind: str) -> np.ndarray:
    values = getattr(feature, kind)
    if kind == "int64_list" or not values.value:
        return np.asarray(values.value, np.int64)
    # Floats are packed at the message's end; older protobufs convert them one by one.
    return np.frombuffer(values.SerializeToString()[-4 * len(values.value) :], "<f4")
