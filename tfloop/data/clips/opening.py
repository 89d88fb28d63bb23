"""Opens TFRecords as clips: by a run's spec, or by inferring a spec from them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop import label_kinds
from tfloop.data.clips import held_out
from tfloop.data.clips.clips import RecordClips
from tfloop.data.detection import annotations, framing
from tfloop.data.detection.recordings import Recordings
from tfloop.data.index import prepared, scan
from tfloop.data.index.index import Index
from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels import classes, soft_labels
from tfloop.data.metadata import sets
from tfloop.data.metadata.stated import StatedLabels
from tfloop.data.readers import bucket
from tfloop.data.records import keys, schema_inference
from tfloop.data.records.schema import Schema
from tfloop.data.settings import DataSettings, ReadSettings
from tfloop.data.spec import DataSpec, ModelInput, choose_window
from tfloop.errors import InputError, log
from tfloop.settings import options

# Processing may make samples overshoot 1, but not by this much.
_LOUDEST = 16


@dataclasses.dataclass(frozen=True)
class Part:
    """Which records to open: all of them, or one side of a split.

    Attributes:
        valid_fraction: The share that is held out for validation. 0 means no split.
        held_out: Whether this is the side that is held out.
        unlabelled_too: Whether to keep the clips that have none of the selected classes.
        group_key: The value of --group_key, which names the feature whose groups stay whole.
    """

    valid_fraction: float = 0.0
    held_out: bool = False
    unlabelled_too: bool = False
    group_key: str | None = None

    def records(self, index: Index, spec: DataSpec | None = None, quiet: bool = True) -> np.ndarray:
        """Returns the numbers of this part's records, in rising order.

        Model-labelled records are never held out.

        Args:
            index: All the records.
            spec: The spec of the run whose split is wanted, or None for that of a new run.
            quiet: Whether to leave out the warning about groups that cannot stay whole.
        """
        if not self.valid_fraction:
            return np.arange(len(index))
        candidates = np.flatnonzero(~sets.in_model_labelled_sets(index))
        if not len(candidates):
            raise no_true_labels_error()
        among = index.of_records(candidates)
        if spec and not spec.whole_groups:
            is_held = held_out.by_ids(among, self.valid_fraction)
        else:
            is_held = held_out.by_groups(among, self.valid_fraction, self.group_key, quiet=quiet)
        if is_held.all() or not is_held.any():
            raise InputError(f"Cannot hold out {self.valid_fraction:g} of {len(among)} clips.")
        if self.held_out:
            return candidates[is_held]
        return np.delete(np.arange(len(index)), candidates[is_held])


def no_true_labels_error() -> InputError:
    """Returns the error for data that has no clip with true labels to hold out."""
    return InputError(
        "All training clips are model-labelled, and only clips with true labels are held out. Add "
        "such clips, or validate on them with --valid_files."
    )


def infer_schema(
    paths: Sequence[str],
    settings: DataSettings,
    labelled: bool,
    *,
    like: Schema | None = None,
    uses_metadata: bool = True,
) -> Schema:
    """Returns how the records are stored, going by the settings and by the first few of them.

    Args:
        paths: The TFRecord files.
        settings: What the user stated about them.
        labelled: Whether to look for labels.
        like: The schema of the training data, which serves where the settings state nothing.
        uses_metadata: Whether to read the files beside the records.
    """
    # Of several prepared sets, only those with unknown labels have a mask.
    mask_is_optional = settings.mask_key == keys.KNOWN and any(map(prepared.is_shard, paths))
    if mask_is_optional:
        settings = dataclasses.replace(settings, mask_key=None)
    schema = schema_inference.infer(scan.sample(paths, settings), settings, labelled, like)
    return sets.with_stated_audio(schema, paths) if uses_metadata else schema


def open_and_infer(
    paths: Sequence[str],
    settings: DataSettings,
    part: Part,
    labelled: bool,
    *,
    quiet: bool = False,
    window: int | None = None,
    stored: DataSpec | None = None,
    model_input: ModelInput | None = None,
) -> RecordClips:
    """Returns the clips in some files, with a `DataSpec` inferred from them and the settings.

    The classes and the window follow from the training side of a split, whichever is opened.

    Args:
        paths: The TFRecord files.
        settings: What the user stated about them.
        part: Which of their records to open.
        labelled: Whether to read labels.
        quiet: Whether to leave out the warnings about damaged and doubtful records.
        window: The length of the model's input, if that is fixed.
        stored: The spec of the run that is being continued, whose batches must stay the same.
        model_input: The waveforms that a pretrained model takes, if there is one.
    """
    uses_metadata = stored.uses_metadata if stored else True
    schema = infer_schema(paths, settings, labelled, uses_metadata=uses_metadata)
    if model_input:
        schema = model_input.resampled_schema(schema)
    index = _open_index(paths, settings, schema, quiet=quiet)
    training_records = dataclasses.replace(part, held_out=False).records(index, stored)
    chosen_classes = None
    if schema.label_key:
        chosen_classes = _choose_classes(
            index, settings, schema, training_records, uses_metadata=uses_metadata
        )
    fixed_window = window
    # Audio with neither a rate nor bins may not be a waveform. `choose_window` checks that.
    if settings.window_seconds or not window or not (schema.rate or schema.bins):
        lengths = index.columns["length"][training_records]
        window = choose_window(schema, lengths, settings.window_seconds, model_input)
    shuffle = None
    if not settings.balance:
        shuffle = bucket.shuffle_for(index, training_records)
    spec = DataSpec(
        schema,
        chosen_classes,
        window,
        settings.pooling,
        shuffle=shuffle,
        uses_metadata=uses_metadata,
    )
    if stored:
        spec = dataclasses.replace(spec, skips_nan=stored.skips_nan, shuffle=stored.shuffle)
        spec = dataclasses.replace(spec, whole_groups=stored.whole_groups)
    if chosen_classes and chosen_classes.kind.has_frames:
        training_part = dataclasses.replace(part, held_out=False)
        pieces = _select_clips(
            index, settings, spec, training_part, StatedLabels(), labelled=True, quiet=True
        )
        spec = framing.framed_spec(
            Recordings(pieces), settings, window=fixed_window, model_input=model_input
        )
    return _select_clips(
        index, settings, spec, part, StatedLabels(), labelled=bool(chosen_classes), quiet=quiet
    )


def open_with_spec(
    paths: Sequence[str],
    settings: ReadSettings,
    spec: DataSpec,
    part: Part,
    labelled: bool,
    given: StatedLabels | None = None,
) -> RecordClips:
    """Returns the clips in a part of some files, read as `spec` says, with labels if `labelled`.

    The metadata beside the files takes precedence over `spec`. What the user has `given` about
    their labels takes precedence over both.
    """
    if spec.uses_metadata:
        spec = dataclasses.replace(spec, schema=sets.with_stated_audio(spec.schema, paths))
    given = given or StatedLabels()
    schema = spec.schema
    # A split depends on the labels, so they are indexed for it even in prediction.
    if not labelled and not part.valid_fraction:
        schema = dataclasses.replace(schema, label_key=None)
    quiet = part.held_out  # Opening the training side has given the warnings.
    index = _open_index(paths, settings, schema, quiet=quiet)
    return _select_clips(index, settings, spec, part, given, labelled=labelled, quiet=quiet)


def open_waveforms(paths: Sequence[str], settings: ReadSettings, like: DataSpec) -> RecordClips:
    """Opens TFRecords of waveforms without labels, at the rate and with the window of `like`.

    They may be stored in another way. What they do not state is as in `like`.
    """
    rate = like.schema.sample_rate
    assert rate
    stated = DataSettings(
        sample_rate=like.schema.stored_rate or rate,
        pcm_bits=like.schema.pcm_bits,
        **options.pick(settings, ReadSettings),
    )
    schema = infer_schema(paths, stated, labelled=False, like=like.schema)
    if schema.kind != "waveform":
        raise InputError(f"the records hold {schema.kind}, not waveforms.")
    spec = DataSpec(schema.resampled_to(rate), None, like.window, like.pooling)
    return open_with_spec(paths, stated, spec, Part(), labelled=False)


def _open_index(
    paths: Sequence[str], settings: ReadSettings, schema: Schema, *, quiet: bool
) -> Index:
    """Returns the files' index, and unless `quiet` warns of NaN, infinity and huge samples."""
    index = Index(paths, settings, schema, quiet=quiet)
    if quiet:
        return index
    peaks = index.columns["peak"]
    is_finite = np.isfinite(peaks)
    _warn_of_records(index, ~is_finite, "NaN or infinity")
    if schema.kind == "waveform" and schema.sample_rate:
        fault = "samples far beyond -1 to 1, the scale of the audio files that predict reads"
        _warn_of_records(index, is_finite & (peaks > _LOUDEST), fault)
    return index


def _warn_of_records(index: Index, is_faulty: np.ndarray, fault: str) -> None:
    """Logs a warning with the number of faulty records, if any. `fault` says what they hold."""
    if is_faulty.any():
        first = index.where(int(is_faulty.argmax()))
        log.warning(f"{is_faulty.sum():,} record(s) hold {fault}. The first is {first}.")


def _choose_classes(
    index: Index,
    settings: DataSettings,
    schema: Schema,
    training_records: np.ndarray,
    *,
    uses_metadata: bool,
) -> classes.Classes:
    """Infers the run's classes from the settings and the training records' labels."""
    settings = dataclasses.replace(settings, label_key=schema.label_key)
    if not settings.task and annotations.are_in(index):
        settings = dataclasses.replace(settings, task=label_kinds.DETECTION.name)
    inherited = StatedLabels(mask_key=settings.mask_key, ignore_label=settings.ignore_label)
    label_sets = sets.label_sets(
        index, schema, inherited, StatedLabels(), uses_metadata=uses_metadata, quiet=True
    )
    labels = label_sets[0].stored if len(label_sets) == 1 else StoredLabels.of(index.columns)
    return classes.decide(labels, label_sets, settings, index.where, training_records)


def _select_clips(
    index: Index,
    settings: ReadSettings,
    spec: DataSpec,
    part: Part,
    given: StatedLabels,
    *,
    labelled: bool,
    quiet: bool,
) -> RecordClips:
    """Returns the clips in a part of the index.

    With `skip_damaged`, those with NaN or infinity are left out. If `labelled`, so are those that
    the selection of classes drops, unless `part.unlabelled_too` is set.
    """
    records = part.records(index, spec, quiet=quiet)
    if settings.skip_damaged and spec.skips_nan:
        records = _finite_records(index, records, quiet=quiet)
    if not labelled or not spec.classes:
        return RecordClips(index, spec, records, labels=None)
    inherited = StatedLabels(mask_key=spec.classes.mask_key, ignore_label=spec.classes.ignore_label)
    label_sets = sets.label_sets(
        index, spec.schema, inherited, given, uses_metadata=spec.uses_metadata, quiet=quiet
    )
    labels, kept_records = spec.classes.apply(label_sets, index.where)
    if not part.unlabelled_too:
        records = np.intersect1d(records, kept_records)
    clips = RecordClips(index, spec, records, labels)
    clips.model_labelled = soft_labels.model_labelled(label_sets)[records]
    return clips


def _finite_records(index: Index, records: np.ndarray, *, quiet: bool) -> np.ndarray:
    """Returns the `records` without NaN or infinity, and raises InputError if none is left."""
    is_finite = np.isfinite(index.columns["peak"])
    if is_finite.all():
        return records
    records = records[is_finite[records]]
    if not len(records):
        raise InputError(f"Every record holds NaN or infinity, as {index.where(0)} does.")
    if not quiet:
        log.warning(f"Skipped the {np.sum(~is_finite):,} record(s) with NaN or infinity.")
    return records
