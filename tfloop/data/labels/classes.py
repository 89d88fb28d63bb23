"""From labels as stored to the classes that a run trains on."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tfloop import label_kinds
from tfloop.data.index.record_columns import StoredLabels
from tfloop.data.labels import class_names, unknown
from tfloop.data.labels.labels import Labels
from tfloop.data.paths import natural_key
from tfloop.data.settings import DataSettings
from tfloop.errors import InputError, listing, nearest
from tfloop.storage.text import rejoined

_ROWS = ("multi_hot", "values")  # The formats with a value for every class.
Where = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Classes:
    """How a run reads labels. It is decided on the training data and stored with the run."""

    task: str
    format: str  # "index", "multi_hot", "text" or "values".
    stored: list[str]  # The names of the classes in the records.
    targets: list[int]  # For each of those, the class that it counts as, or -1.
    names: list[str]
    drop_unlabeled: bool
    ignore_label: str | None = None
    mask_key: str | None = None

    @property
    def kind(self) -> label_kinds.LabelKind:
        """What the labels mean."""
        return label_kinds.BY_NAME[self.task]

    @property
    def exclusive(self) -> bool:
        return self.task == "multiclass"

    @property
    def binary(self) -> bool:
        return self.task == "binary"

    @property
    def regression(self) -> bool:
        return self.task == "regression"

    def apply(
        self, labels: StoredLabels, mask: StoredLabels | None, where: Where
    ) -> tuple[Labels, np.ndarray]:
        """The labels of all records, and the numbers of the records that are kept."""
        chosen = -1 in self.targets and not self.binary
        labels, *marks = unknown.without_marks(labels, self.format in _ROWS, self.ignore_label)
        found = _decode(labels, self.format, self.stored, where, chosen, marks, mask)
        result = _mapped(found, self.targets, len(self.names))
        hidden = result.unknown.per_clip() if result.unknown else np.zeros(result.shape[0])
        totals = result.per_clip()
        useless = (hidden > 0) & (totals == 0) if self.exclusive else hidden == len(self.names)
        if self.exclusive:
            result = result.with_unknown(None)
            wrong = (np.abs(totals - 1) > 1e-3) & ((totals > 0) | (not self.drop_unlabeled))
            wrong &= ~useless
            if wrong.any():
                first = int(wrong.argmax())
                raise InputError(
                    f"{where(first)} has {totals[first]:g} labels, but a multiclass task needs "
                    "exactly one. Use --task=multilabel."
                )
        kept = np.flatnonzero(~useless & ((totals > 0) | (not self.drop_unlabeled)))
        if not len(kept):
            raise InputError(f"No clip has any of the classes {listing(self.names)}.")
        return result, kept


def decide(
    labels: StoredLabels,
    mask: StoredLabels | None,
    settings: DataSettings,
    where: Where,
    training: np.ndarray,
) -> Classes:
    """The classes for some settings. `training` are the records whose labels may be counted."""
    form = settings.label_format or _format(labels, settings)
    if (form == "text") != (labels.type == "bytes_list"):
        raise InputError(f"--label_format={form} does not fit labels stored as a {labels.type}.")
    if (
        settings.task not in (None, "regression")
        if form == "values"
        else settings.task == "regression"
    ):
        raise InputError(f"--task={settings.task} does not fit labels that are {form}.")
    marking = settings.ignore_label, settings.mask_key
    stored_counts = labels.counts
    labels, *marks = unknown.without_marks(labels, form in _ROWS, settings.ignore_label)
    stored = _stored_names(labels, form, settings, where, bool(np.all(stored_counts == 1)))
    found = _decode(labels, form, stored, where, False, marks, mask)
    if form == "values":
        if (
            settings.top_labels
            or settings.merge_labels
            or settings.balance
            or settings.drop_unlabeled
        ):
            raise InputError(
                "--top_labels, --merge_labels, --balance and --drop_unlabeled are for classes, "
                "not for a regression."
            )
        names, targets = _selected(stored, found, settings)
        return Classes("regression", form, stored, targets, names, False, *marking)
    names, targets = _selected(stored, found.of_clips(training), settings)
    chosen = -1 in targets
    hidden = found.unknown.per_clip() if found.unknown else np.zeros(found.shape[0])
    told, partly = hidden < len(stored), bool(np.any((hidden > 0) & (hidden < len(stored))))
    totals = _mapped(found, targets, len(names)).per_clip()[told]
    single = not partly and _one_each(totals[totals > 0] if settings.drop_unlabeled else totals)
    exclusive = not partly and _one_each(found.per_clip()[told])
    yes_or_no = form == "index" and len(stored) == 2 and settings.num_classes != 2 and exclusive
    task = settings.task
    if task is None:
        if len(names) == 1 or (yes_or_no and not settings.class_names):
            task = "binary"
        else:
            task = "multiclass" if single or exclusive else "multilabel"
    if task == "binary" and len(names) == 2:  # The second class is the positive one.
        names, targets = names[1:], [0 if target == 1 else -1 for target in targets]
    if task != "multilabel" and (len(names) == 1) != (task == "binary"):
        raise InputError(f"--task={task} does not fit {len(names)} class(es): {listing(names)}.")
    drop = settings.drop_unlabeled or (task == "multiclass" and chosen)
    return Classes(task, form, stored, targets, names, drop and task != "binary", *marking)


def _one_each(totals: np.ndarray) -> bool:
    return bool(np.all(np.abs(totals - 1) < 1e-3))


def _format(labels: StoredLabels, settings: DataSettings) -> str:
    if not labels.type:
        raise InputError("No record has a label. Check --label_key.")
    if labels.type == "bytes_list":
        return "text"
    width, values = labels.counts[0], labels.values
    values = values[~unknown.marked(labels, values, settings.ignore_label)]
    if settings.task == "regression" or (not settings.task and _are_measures(labels, values)):
        return "values"
    rows = np.all(labels.counts == width) and (width > 1 or settings.num_classes == 1)
    # Equally long lists of indices would hold more than zeros and ones.
    if rows and (labels.type == "float_list" or np.all(values == 1)):
        return "multi_hot"
    return "index" if np.all(values == np.floor(values)) else "multi_hot"


def _are_measures(labels: StoredLabels, values: np.ndarray) -> bool:
    """Whether labels, whose known `values` other than zero are given, can hardly be classes."""
    if labels.type != "float_list" or np.any(labels.counts != labels.counts[0]) or not len(values):
        return False
    broken, outside = values != np.floor(values), (values < 0) | (values > 1.001)
    no_zeros = len(labels.values) == labels.counts.sum()
    # Soft labels for one class are mostly 0 or 1, and those for several are common.
    lone = labels.counts[0] == 1 and broken.sum() > len(labels.counts) / 2
    return bool(
        lone or (broken & outside & np.isfinite(values)).any() or (no_zeros and values.min() >= 10)
    )


def _stored_names(
    labels: StoredLabels, form: str, settings: DataSettings, where: Where, lone: bool
) -> list[str]:
    """`lone` says whether every record has just one label."""
    names = class_names.read(settings.class_names) if settings.class_names else []
    count = settings.num_classes
    yes_or_no = form == "index" and lone and not settings.chooses_classes
    if yes_or_no and (count == 1 or (settings.task == "binary" and len(names) < 2)):
        return ["0", *(names[-1:] or ["1"])]
    if not names and form == "values" and labels.counts[0] == 1:
        names = [settings.label_key or "value"]
    if not names and form == "text":
        names = sorted(labels.words, key=natural_key)
    if names and count and len(names) != count and not (count == 1 and len(names) == 2):
        source = "--class_names" if settings.class_names else "the records"
        raise InputError(
            f"--num_classes is {count}, but there are {len(names)} classes in {source}."
        )
    if form == "text" and len(set(names)) < len(names):
        raise InputError("--class_names holds a name twice.")
    if not names and not count and form == "index":
        count = max(int(labels.values.max(initial=0)) + 1, 2)
        if count > 100_000:
            first = int(labels.rows[labels.values.argmax()])
            raise InputError(
                f"{where(first)}: {count - 1} is hardly a class index. Check --label_key."
            )
    return names or [str(i) for i in range(count or labels.counts[0])]


def _decode(
    labels: StoredLabels,
    form: str,
    names: Sequence[str],
    where: Where,
    lenient: bool,
    marks: Sequence[np.ndarray],
    mask: StoredLabels | None,
) -> Labels:
    """Labels over the stored classes. With `lenient`, text of other classes is passed over."""
    if form in _ROWS and mask and len(mask.counts) and np.all(labels.counts == len(names)):
        # What a mask hides may be anything.
        raw = Labels((len(labels.counts), len(names)), labels.rows, labels.places, labels.values)
        shown = ~raw.shares_cell_with(unknown.cells(raw, marks[0], marks[1], mask, where))
        entries = {key: getattr(labels, key)[shown] for key in ("rows", "places", "values")}
        labels = dataclasses.replace(labels, **entries)
    found = _checked(labels, form, names, where, lenient)
    if not len(marks[0]) and not mask:
        return found
    hidden = unknown.cells(found, marks[0], marks[1], mask, where)
    return found.where(~found.shares_cell_with(hidden)).with_unknown(hidden)


def _checked(
    labels: StoredLabels, form: str, names: Sequence[str], where: Where, lenient: bool
) -> Labels:
    shape = (len(labels.counts), len(names))

    def refuse(wrong: np.ndarray, rows: np.ndarray, problem: Callable[[int], str]) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            raise InputError(f"{where(int(rows[first]))}: {problem(first)}")

    if labels.type and (form == "text") != (labels.type == "bytes_list"):
        raise InputError(f"{where(0)}: the labels are a {labels.type}, unlike the training data's.")
    if form in _ROWS:
        counts, values = labels.counts, labels.values
        refuse(
            counts != len(names),
            np.arange(len(counts)),
            lambda i: f"the label row has {counts[i]} values, not {len(names)} (--num_classes).",
        )
        refuse(
            ~np.isfinite(values) if form == "values" else ~((values >= 0) & (values <= 1)),
            labels.rows,
            lambda i: (
                f"the label {values[i]:g} is out of range: a row holds "
                f"{'finite values' if form == 'values' else 'values from 0 to 1'}. "
                f"If it stands for unknown, give --ignore_label={values[i]:g}."
            ),
        )
        return Labels(shape, labels.rows, labels.places, values)
    rows, values = labels.listed()
    if form == "text":
        places = {name: i for i, name in enumerate(names)}
        columns = np.array([places.get(word, -1) for word in labels.words], int)[values.astype(int)]
        refuse(
            (columns < 0) & (not lenient),
            rows,
            lambda i: (
                f"the label {labels.words[int(values[i])]!r} is not among the classes, "
                f"{listing(names)}. A new run can name all of them in --class_names."
            ),
        )
        rows, values = rows[columns >= 0], columns[columns >= 0]
    refuse(
        ~((values >= 0) & (values < len(names)) & (values == np.floor(values))),
        rows,
        lambda i: (
            f"the label {values[i]:.10g} is out of range for {len(names)} classes, 0 to "
            f"{len(names) - 1}. "
            + (
                f"If it stands for unknown, give --ignore_label={values[i]:g}."
                if not values[i] >= 0
                else "Check --num_classes."
            )
        ),
    )
    return Labels.of(shape, rows, values.astype(np.int64), np.ones(len(rows), np.float32))


def _mapped(labels: Labels, targets: Sequence[int], classes: int) -> Labels:
    columns = np.asarray(targets)[labels.columns]
    kept = columns >= 0
    mapped = Labels.of(
        (labels.shape[0], classes), labels.rows[kept], columns[kept], labels.values[kept]
    )
    if not labels.unknown:
        return mapped
    # Of classes that are merged, one that is present settles it.
    unknown = _mapped(labels.unknown, targets, classes)
    return mapped.with_unknown(unknown.where(~unknown.shares_cell_with(mapped)))


def _selected(
    stored: list[str], training: Labels, settings: DataSettings
) -> tuple[list[str], list[int]]:
    """The names of the chosen classes, and each stored class's place among them."""
    if not settings.chooses_classes:
        return stored, list(range(len(stored)))
    renamed = list(stored)

    def find(word: str, among: Sequence[str], flag: str) -> int:
        if word in among:
            return among.index(word)
        if word.isdigit() and int(word) < len(among):
            return int(word)
        raise InputError(f"--{flag}: there is no class {word!r}.{nearest(word, among)}")

    # A name may hold the commas at which the flag's value was cut.
    for group in rejoined(settings.merge_labels, ",", lambda text: _is_group(text, stored)):
        new, _, old = group.partition("=")
        if not new.strip() or not old:
            raise InputError(f"--merge_labels takes groups such as dog=bark+howl, not {group!r}.")
        for word in rejoined(old.split("+"), "+", stored.__contains__):
            renamed[find(word.strip(), stored, "merge_labels")] = new.strip()
    kept = rejoined(settings.keep_labels, ",", renamed.__contains__)
    wanted = [renamed[find(word, renamed, "keep_labels")] for word in kept]
    names = list(dict.fromkeys(wanted or renamed))

    def targets() -> list[int]:
        places = {name: i for i, name in enumerate(names)}
        return [places.get(name, -1) for name in renamed]

    if settings.top_labels:
        counts = _mapped(training, targets(), len(names)).per_class()
        names = [names[i] for i in np.argsort(-counts, kind="stable")[: settings.top_labels]]
    return names, targets()


def _is_group(text: str, stored: list[str]) -> bool:
    old = rejoined(text.partition("=")[2].split("+"), "+", stored.__contains__)
    return all(word.strip() in stored or word.strip().isdigit() for word in old)
