"""Decides the classes that a run trains on, and the kind of its task."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tfloop import label_kinds
from tfloop.data.index.label_columns import StoredLabels
from tfloop.data.labels import class_names, label_formats, matching, selection, soft_labels, unknown
from tfloop.data.labels.label_set import LabelSet
from tfloop.data.labels.labels import Labels
from tfloop.data.labels.selection import DROPPED, Selection
from tfloop.data.labels.unknown import Where
from tfloop.data.labels.unknown_cells import UnknownCells
from tfloop.data.metadata.stated import is_renaming
from tfloop.data.settings import DataSettings
from tfloop.errors import InputError, listing
from tfloop.label_kinds import LabelKind

# A clip has one label if its labels, which may be soft, sum to 1 within this.
_SUM_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True)
class Classes:
    """A run's classes, and how the labels in the records map to them.

    It is decided on the training data, and saved with the run under these field names.

    Attributes:
        task: The name of a `LabelKind`, such as "multilabel".
        format: How the labels are stored: one of the formats in `label_formats`.
        stored: The names of the classes in the records, before any are merged or dropped.
        targets: For each of those, the number of the run's class that it maps to, or -1 if none.
        names: The names of the run's classes, or of a regression's outputs.
        drop_unlabeled: Whether the clips that have none of those classes are left out.
        ignore_label: The stored value that marks a label as unknown, if any does.
        mask_key: The feature that says which labels are known, if there is one.
        stated: What the training data's own metadata calls each of `stored`, if it names them.
    """

    task: str
    format: str
    stored: list[str]
    targets: list[int]
    names: list[str]
    drop_unlabeled: bool
    ignore_label: str | None = None
    mask_key: str | None = None
    stated: list[str] | None = None

    @property
    def kind(self) -> LabelKind:
        """The kind of task: binary, multiclass, multilabel or regression."""
        return label_kinds.BY_NAME[self.task]

    def apply(self, label_sets: Sequence[LabelSet], where: Where) -> tuple[Labels, np.ndarray]:
        """Decodes some records' stored labels into a matrix [records, this run's classes].

        Args:
            label_sets: The labels as they are stored, set after set.
            where: Returns the file and position of the record with a given number, for errors.

        Returns:
            The labels of all records, and the numbers of those to use. The others have no usable
            known label or, with `drop_unlabeled`, none of the classes.
        """
        stored = matching.StoredClasses(
            self.stored,
            self.format,
            self.stated,
            used=[index for index, target in enumerate(self.targets) if target != DROPPED],
            # A binary task drops its negative class, but that is no choice of a subset by the user.
            allows_others=DROPPED in self.targets and self.kind != label_kinds.BINARY,
            exclusive=self.kind.exclusive,
        )
        decoded = matching.decode(label_sets, stored)
        mapped = decoded.mapped(self.targets, len(self.names))
        are_soft = soft_labels.model_labelled(label_sets)
        if self.kind.exclusive and are_soft.any():
            mapped = soft_labels.with_shares_of_chosen_classes(
                mapped, decoded, self.targets, are_soft
            )
        kept = self._kept_clips(mapped)
        if self.kind.exclusive:
            _require_one_label_each(mapped, kept, where)
            mapped = _known_wholly_or_not_at_all(mapped)
        if not kept.any():
            raise InputError(f"No clip has any of the classes {listing(self.names)}.")
        return mapped, np.flatnonzero(kept)

    def _kept_clips(self, labels: Labels) -> np.ndarray:
        """Returns a boolean mask of the clips to use.

        A clip is left out if all its labels are unknown, or in a multiclass task if its class is.
        With `drop_unlabeled`, so is a clip that has no class.
        """
        totals = labels.per_clip()
        unknown_counts = labels.unknown_per_clip()
        if self.kind.exclusive:
            teaches_nothing = (unknown_counts > 0) & (totals == 0)
        else:
            teaches_nothing = unknown_counts == len(self.names)
        kept = ~teaches_nothing
        if self.drop_unlabeled:
            kept &= totals > 0
        return kept


def _known_wholly_or_not_at_all(labels: Labels) -> Labels:
    """Returns labels of exclusive classes, in which one that is present rules out all others."""
    lacks_class = (labels.unknown_per_clip() > 0) & (labels.per_clip() == 0)

    def whole_rows(clips: np.ndarray) -> np.ndarray:
        return np.ones((len(clips), labels.shape[1]), bool)

    return labels.hiding(UnknownCells.of(labels.shape, np.flatnonzero(lacks_class), whole_rows))


def _require_one_label_each(labels: Labels, kept: np.ndarray, where: Where) -> None:
    """Raises InputError if a clip in the mask `kept` has labels that do not sum to 1."""
    totals = labels.per_clip()
    wrong = kept & (np.abs(totals - 1) > _SUM_TOLERANCE)
    if wrong.any():
        first = int(wrong.argmax())
        raise InputError(
            f"{where(first)} has {totals[first]:g} labels, but a multiclass task needs "
            "exactly one. Use --task=multilabel."
        )


def decide(
    labels: StoredLabels,
    label_sets: Sequence[LabelSet],
    settings: DataSettings,
    where: Where,
    training: np.ndarray,
) -> Classes:
    """Decides a run's classes. What the settings leave open is inferred from the labels.

    Args:
        labels: Each record's labels as they are stored.
        label_sets: The same labels set after set, with what each set says of them.
        settings: The user's flags about the labels.
        where: Returns the file and position of the record with a given number, for error messages.
        training: The numbers of the training records. Only they count towards --top_labels.
    """
    stored = _stored_classes(labels, label_sets, settings, where)
    label_format = stored.format
    stored_names = stored.names
    decoded = matching.decode(label_sets, stored)
    if label_format == label_formats.VALUES:
        _refuse_flags_for_classes(settings)
        kind = label_kinds.REGRESSION
        chosen = selection.select(stored_names, decoded, settings)
    else:
        chosen = selection.select(stored_names, decoded.of_clips(training), settings)
        kind = _kind_of_classes(decoded, chosen, label_format, settings)
        chosen = _fitted_to_kind(chosen, kind)
    return Classes(
        task=kind.name,
        format=label_format,
        stored=stored_names,
        targets=chosen.targets,
        names=chosen.names,
        drop_unlabeled=_drops_unlabeled(kind, chosen, settings),
        ignore_label=settings.ignore_label,
        mask_key=settings.mask_key,
        stated=stored.stated,
    )


def _stored_classes(
    labels: StoredLabels, label_sets: Sequence[LabelSet], settings: DataSettings, where: Where
) -> matching.StoredClasses:
    """Returns the format and the names of all classes in the records. See `decide`'s arguments."""
    labels = soft_labels.with_unlikely_classes(labels, label_sets)
    label_format = label_formats.choose(labels, settings, stated=label_sets[0].format)
    own_names: dict[str, None] = {}
    for label_set in label_sets:
        if label_set.format and label_formats.are_alike(label_set.format, label_format):
            own_names |= dict.fromkeys(label_set.names or ())
    stated = list(own_names)
    ignore_labels = label_sets[0].ignore_labels
    has_value_per_class = label_format in label_formats.PER_CLASS_FORMATS
    names = class_names.of_stored_classes(
        unknown.without_marks(labels, ignore_labels, in_rows=has_value_per_class),
        label_format,
        settings,
        where,
        one_label_each=bool(np.all(labels.counts == 1)),
        stated=stated,
    )
    if is_renaming(stated, names):
        matching.warn_of_renaming(label_sets[0].place, stated, names)
        return matching.StoredClasses(names, label_format, stated)
    if settings.class_names and not set(stated).isdisjoint(names):
        return matching.StoredClasses(names, label_format, stated=names)
    return matching.StoredClasses(names, label_format)


def _refuse_flags_for_classes(settings: DataSettings) -> None:
    """Raises InputError if a flag is set that needs classes. It is called for a regression."""
    if settings.top_labels or settings.merge_labels or settings.balance or settings.drop_unlabeled:
        raise InputError(
            "--top_labels, --merge_labels, --balance and --drop_unlabeled are for classes, "
            "not for a regression."
        )


def _kind_of_classes(
    labels: Labels, chosen: Selection, label_format: str, settings: DataSettings
) -> LabelKind:
    """Returns the kind of task that --task names, or infers binary, multiclass or multilabel.

    `labels` has a column for each class in the records, and `chosen` maps those to the run's.
    """
    if settings.task:
        return label_kinds.BY_NAME[settings.task]
    if len(chosen.names) == 1:
        return label_kinds.BINARY
    stored_count = labels.shape[1]
    unknown_counts = labels.unknown_per_clip()
    has_known_labels = unknown_counts < stored_count
    # Only independent classes can be known in part.
    if np.any(has_known_labels & (unknown_counts > 0)):
        return label_kinds.MULTILABEL

    if _are_all_one(labels.per_clip()[has_known_labels]):
        are_0_or_1 = label_format == label_formats.INDEX and stored_count == 2
        asks_for_classes = settings.num_classes == 2 or settings.class_names
        if are_0_or_1 and not asks_for_classes:
            return label_kinds.BINARY
        return label_kinds.MULTICLASS

    # The chosen classes may exclude each other even though the stored ones do not.
    totals = labels.mapped(chosen.targets, len(chosen.names)).per_clip()[has_known_labels]
    if settings.drop_unlabeled:
        totals = totals[totals > 0]
    if _are_all_one(totals):
        return label_kinds.MULTICLASS
    return label_kinds.MULTILABEL


def _are_all_one(totals: np.ndarray) -> bool:
    return bool(np.all(np.abs(totals - 1) < _SUM_TOLERANCE))


def _fitted_to_kind(chosen: Selection, kind: LabelKind) -> Selection:
    """Returns the chosen classes, of which a binary task keeps only the second of two.

    Raises InputError if a binary task has more than two, or a multiclass task only one.
    """
    is_binary = kind == label_kinds.BINARY
    if is_binary and len(chosen.names) == 2:
        # The second class is the positive one.
        targets = [0 if target == 1 else DROPPED for target in chosen.targets]
        return Selection(chosen.names[1:], targets)
    is_single = len(chosen.names) == 1
    if (is_binary and not is_single) or (kind.exclusive and is_single):
        raise InputError(
            f"--task={kind.name} does not fit {len(chosen.names)} class(es): "
            f"{listing(chosen.names)}."
        )
    return chosen


def _drops_unlabeled(kind: LabelKind, chosen: Selection, settings: DataSettings) -> bool:
    """Tells whether the clips that have none of the chosen classes are left out."""
    if kind == label_kinds.BINARY:
        return False  # Those are its negatives.
    if kind.exclusive and DROPPED in chosen.targets:
        return True
    return settings.drop_unlabeled
