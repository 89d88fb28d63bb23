"""All that a run decided about its data, so that other data is later read the same way."""

import dataclasses
from typing import Any

import numpy as np

from tfloop.data.labels.classes import Classes
from tfloop.data.records.schema import Schema
from tfloop.data.sampler import BlockShuffle
from tfloop.errors import InputError
from tfloop.run_dir.folder import RunFolder
from tfloop.storage import files

_LONGEST_SECONDS, _SHORTEST_SECONDS, _MOST_FRAMES = 4.0, 0.1, 256
_MOST_PADDING, _MOST_PADDED_SECONDS = 4, 60


@dataclasses.dataclass(frozen=True)
class DataSpec:
    schema: Schema
    classes: Classes | None  # None where no labels were read.
    window: int  # In samples or frames.
    pooling: str
    skips_nan: bool = True  # Whether skip_damaged leaves out clips with NaN; not in format 1.
    shuffle: BlockShuffle | None = None  # If the run began on a large set in a bucket.

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.window, self.schema.bins) if self.schema.bins else (self.window,)

    @property
    def hop(self) -> int:
        """From one validation window to the next."""
        return max(self.window // 2, 1)

    def as_flags(self) -> dict[str, Any]:
        """The flags that spell out what may have been inferred."""
        assert self.classes
        keys = ("audio_key", "label_key", "id_key")
        return {
            **{key: getattr(self.schema, key) for key in keys},
            "sample_rate": self.schema.stored_rate or self.schema.sample_rate,
            "label_format": self.classes.format,
            "task": self.classes.task,
            "num_classes": len(self.classes.stored),
        }

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "shuffle": self.shuffle and list(self.shuffle)}

    @classmethod
    def of_run(cls, folder: RunFolder) -> "DataSpec | None":
        """None unless the run was trained on TFRecords that tfloop read itself."""
        if not folder.data_spec.exists():
            return None
        stored = files.read_json(folder.data_spec)
        classes = stored["classes"] and Classes(**stored["classes"])
        schema, skips_nan = Schema(**stored["schema"]), stored.get("skips_nan", False)
        shuffle = BlockShuffle(*stored["shuffle"]) if stored.get("shuffle") else None
        return cls(schema, classes, stored["window"], stored["pooling"], skips_nan, shuffle)


@dataclasses.dataclass(frozen=True)
class ModelInput:
    """The waveforms that a pretrained model takes."""

    sample_rate: int | None
    usual_seconds: float  # The longest window, unless the user asks for more.
    shortest: int
    longest: int | None

    def resampling(self, schema: Schema) -> Schema:
        """The schema that reads the same records at the model's rate."""
        if schema.kind != "waveform":
            raise InputError(
                f"A backbone takes waveforms, but {schema.audio_key!r} holds {schema.kind}."
            )
        if not schema.sample_rate:
            raise unknown_rate(schema)
        if self.sample_rate in (None, schema.sample_rate):
            return schema
        return dataclasses.replace(
            schema, sample_rate=self.sample_rate, stored_rate=schema.sample_rate
        )


def choose_window(
    schema: Schema, lengths: np.ndarray, seconds: float | None, takes: ModelInput | None = None
) -> int:
    """`seconds` in samples or frames; without it, a window that nearly every clip fits in."""
    rate, usual = schema.rate, int(np.percentile(lengths, 98, method="higher"))
    if schema.kind == "waveform" and not rate and (seconds or lengths.min() < lengths.max()):
        raise unknown_rate(schema)
    if seconds:
        if not rate:
            raise InputError("--window_seconds needs the features' --frame_rate.")
        longest = lengths.max() / rate
        if seconds > max(_MOST_PADDING * longest, _MOST_PADDED_SECONDS):
            raise InputError(
                f"--window_seconds={seconds:g} would be nearly all padding: the longest clip has "
                f"{longest:.3g} s. It counts seconds, not samples, frames or milliseconds."
            )
        return max(1, round(seconds * rate))
    if schema.kind != "waveform":
        return min(usual, _MOST_FRAMES)
    if not rate:
        return usual
    longest = takes.usual_seconds if takes else _LONGEST_SECONDS
    window = int(np.clip(usual, _SHORTEST_SECONDS * rate, longest * rate))
    return int(np.clip(window, takes.shortest, takes.longest)) if takes else window


def unknown_rate(schema: Schema) -> InputError:
    return InputError(
        f"Is {schema.audio_key!r} a waveform? Then give its --sample_rate. If it holds features, "
        "give --feature_shape: 96,-1 for 96 bands by any length, or 128 for embeddings."
    )
