"""Opens TFRecords as clips: by a run's spec, or by deciding one."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop.data.clips.clips import RecordClips
from tfloop.data.index import record_columns, scan
from tfloop.data.index.index import Index
from tfloop.data.index.record_columns import StoredLabels
from tfloop.data.labels import classes
from tfloop.data.readers import bucket
from tfloop.data.records import schema_inference
from tfloop.data.records.schema import Schema
from tfloop.data.settings import DataSettings, ReadSettings
from tfloop.data.spec import DataSpec, ModelInput, choose_window
from tfloop.errors import InputError, log

# Processing may overshoot 1, but not by this much.
_LOUDEST = 16


@dataclasses.dataclass(frozen=True)
class Part:
    """All records, or one side of a split."""

    valid_fraction: float = 0.0
    held_out: bool = False
    unlabelled_too: bool = False  # With the clips that the choice of classes leaves out.

    def records(self, index: Index) -> np.ndarray:
        if not self.valid_fraction:
            return np.arange(len(index))
        held = _held_out(index, self.valid_fraction)
        if held.all() or not held.any():
            raise InputError(f"Cannot hold out {self.valid_fraction:g} of {len(index)} clips.")
        return np.flatnonzero(held == self.held_out)


def infer_schema(paths: Sequence[str], settings: DataSettings, labelled: bool) -> Schema:
    return schema_inference.infer(scan.sample(paths, settings), settings, labelled)


def open_and_infer(
    paths: Sequence[str],
    settings: DataSettings,
    part: Part,
    labelled: bool,
    *,
    quiet: bool = False,
    window: int | None = None,
    stored: DataSpec | None = None,
    takes: ModelInput | None = None,
) -> RecordClips:
    """Clips, with the spec that they and the settings suggest. `window` is the model's.

    `stored` is that of the run that is being continued, whose batches must stay the same.
    """
    schema = infer_schema(paths, settings, labelled)
    schema = takes.resampling(schema) if takes else schema
    index = _index(paths, settings, schema, quiet)
    training = dataclasses.replace(part, held_out=False).records(index)
    found = None
    if schema.label_key:
        labels, mask = StoredLabels.of(index.columns), _mask(index, settings.mask_key)
        named = dataclasses.replace(settings, label_key=schema.label_key)
        found = classes.decide(labels, mask, named, index.where, training)
    if settings.window_seconds or not window or not (schema.rate or schema.bins):
        lengths = index.columns["length"][training]
        window = choose_window(schema, lengths, settings.window_seconds, takes)
    shuffle = None if settings.balance else bucket.shuffle_for(index, training)
    spec = DataSpec(schema, found, window, settings.pooling, shuffle=shuffle)
    if stored:
        spec = dataclasses.replace(spec, skips_nan=stored.skips_nan, shuffle=stored.shuffle)
    return _clips(index, settings, spec, part, bool(found), quiet)


def open_with_spec(
    paths: Sequence[str], settings: ReadSettings, spec: DataSpec, part: Part, labelled: bool
) -> RecordClips:
    """Clips, read as `spec` says."""
    # A split depends on the labels, so a part needs them even for prediction.
    key = spec.schema.label_key if labelled or part.valid_fraction else None
    schema = dataclasses.replace(spec.schema, label_key=key)
    index = _index(paths, settings, schema, part.held_out)
    return _clips(index, settings, spec, part, labelled, part.held_out)


def _index(paths: Sequence[str], settings: ReadSettings, schema: Schema, quiet: bool) -> Index:
    index = Index(paths, settings, schema, quiet=quiet)
    peaks = index.columns["peak"]
    faults = {"NaN or infinity": ~np.isfinite(peaks)}
    if schema.kind == "waveform" and schema.sample_rate:
        loud = "samples far beyond -1 to 1, the scale of the audio files that predict reads"
        faults[loud] = np.isfinite(peaks) & (peaks > _LOUDEST)
    for fault, found in faults.items():
        if found.any() and not quiet:
            first = index.where(int(found.argmax()))
            log.warning(f"{found.sum():,} record(s) hold {fault}. The first is {first}.")
    return index


def _mask(index: Index, key: str | None) -> StoredLabels | None:
    return index.feature(key, "mask_key") if key else None


def _clips(
    index: Index, settings: ReadSettings, spec: DataSpec, part: Part, labelled: bool, quiet: bool
) -> RecordClips:
    records, labels = part.records(index), None
    finite = np.isfinite(index.columns["peak"])
    if settings.skip_damaged and spec.skips_nan and not finite.all():
        if not len(records := records[finite[records]]):
            raise InputError(f"Every record holds NaN or infinity, as {index.where(0)} does.")
        if not quiet:
            log.warning(f"Skipped the {np.sum(~finite):,} record(s) with NaN or infinity.")
    if labelled and spec.classes:
        mask = _mask(index, spec.classes.mask_key)
        labels, kept = spec.classes.apply(StoredLabels.of(index.columns), mask, index.where)
        records = records if part.unlabelled_too else np.intersect1d(records, kept)
    return RecordClips(index, spec, records, labels)


def _held_out(index: Index, fraction: float) -> np.ndarray:
    """The same records at every call: spread evenly over the labels, and never splitting an id.

    Stored runs rest on this very draw, so it cannot be `prepare`'s, which balances whole groups.
    """
    groups, strata = np.arange(len(index)), np.zeros(len(index))
    if "ids" in index.columns:
        names = [name or f"\0{i}" for i, name in enumerate(record_columns.ids_in(index.columns))]
        numbers: dict[str, int] = {}
        groups = np.array([numbers.setdefault(name, len(numbers)) for name in names])
        stored = StoredLabels.of(index.columns)
        strata[stored.rows] = stored.values + stored.places
    count = groups.max() + 1
    group_strata = np.zeros(count)
    group_strata[groups] = strata
    order = np.lexsort((np.random.RandomState(0).permutation(count), group_strata))
    held = np.zeros(count, bool)
    held[order] = np.diff(np.floor(np.arange(count + 1) * fraction + 0.5)) > 0
    return held[groups]
