"""From labels as stored to the classes that a run trains on."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from tfloop.data import class_names
from tfloop.data.data_flags import DataSettings
from tfloop.data.labels import Labels
from tfloop.data.paths import natural_key
from tfloop.data.records.catalog import StoredLabels
from tfloop.errors import InputError, listing, nearest
from tfloop.text import rejoined

Where = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Classes:
    """How a run reads labels. It is decided on the training data and stored with the run."""

    task: str
    format: str  # "index", "multi_hot" or "text".
    stored: list[str]  # The names of the classes in the records.
    targets: list[int]  # For each of those, the class that it counts as, or -1.
    names: list[str]
    drop_unlabeled: bool

    @property
    def exclusive(self) -> bool:
        return self.task == "multiclass"

    @property
    def binary(self) -> bool:
        return self.task == "binary"

    def apply(self, labels: StoredLabels, where: Where) -> tuple[Labels, np.ndarray]:
        """The labels of all records, and the numbers of the records that are kept."""
        chosen = -1 in self.targets and not self.binary
        result = _mapped(
            _decode(labels, self.format, self.stored, where, chosen), self.targets, len(self.names)
        )
        totals = result.per_clip()
        if self.exclusive:
            wrong = (np.abs(totals - 1) > 1e-3) & ((totals > 0) | (not self.drop_unlabeled))
            if wrong.any():
                first = int(wrong.argmax())
                raise InputError(
                    f"{where(first)} has {totals[first]:g} labels, but a multiclass task needs "
                    "exactly one. Use --task=multilabel."
                )
        kept = np.flatnonzero(totals > 0) if self.drop_unlabeled else np.arange(len(totals))
        if not len(kept):
            raise InputError(f"No clip has any of the classes {listing(self.names)}.")
        return result, kept


def decide(
    labels: StoredLabels, settings: DataSettings, where: Where, training: np.ndarray
) -> Classes:
    """The classes for some settings. `training` are the records whose labels may be counted."""
    form = settings.label_format or _format(labels, settings)
    if (form == "text") != (labels.type == "bytes_list"):
        raise InputError(f"--label_format={form} does not fit labels stored as a {labels.type}.")
    stored = _stored_names(labels, form, settings, where)
    found = _decode(labels, form, stored, where, False)
    names, targets = _selected(stored, found.of_clips(training), settings)
    chosen = -1 in targets
    totals = _mapped(found, targets, len(names)).per_clip()
    single = _one_each(totals[totals > 0] if settings.drop_unlabeled else totals)
    exclusive = _one_each(found.per_clip())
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
    return Classes(task, form, stored, targets, names, drop and task != "binary")


def _one_each(totals: np.ndarray) -> bool:
    return bool(np.all(np.abs(totals - 1) < 1e-3))


def _format(labels: StoredLabels, settings: DataSettings) -> str:
    if not labels.type:
        raise InputError("No record has a label. Check --label_key.")
    if labels.type == "bytes_list":
        return "text"
    width, values = labels.counts[0], labels.values
    rows = np.all(labels.counts == width) and (width > 1 or settings.num_classes == 1)
    # Equally long lists of indices would hold more than zeros and ones.
    if rows and (labels.type == "float_list" or np.all(values == 1)):
        return "multi_hot"
    return "index" if np.all(values == np.floor(values)) else "multi_hot"


def _stored_names(
    labels: StoredLabels, form: str, settings: DataSettings, where: Where
) -> list[str]:
    names = class_names.read(settings.class_names) if settings.class_names else []
    count = settings.num_classes
    yes_or_no = form == "index" and np.all(labels.counts == 1) and not settings.chooses_classes
    if yes_or_no and (count == 1 or (settings.task == "binary" and len(names) < 2)):
        return ["0", *(names[-1:] or ["1"])]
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
    labels: StoredLabels, form: str, names: Sequence[str], where: Where, lenient: bool
) -> Labels:
    """Labels over the stored classes. With `lenient`, unknown text is passed over."""
    shape = (len(labels.counts), len(names))

    def refuse(wrong: np.ndarray, rows: np.ndarray, problem: Callable[[int], str]) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            raise InputError(f"{where(int(rows[first]))}: {problem(first)}")

    if labels.type and (form == "text") != (labels.type == "bytes_list"):
        raise InputError(f"{where(0)}: the labels are a {labels.type}, unlike the training data's.")
    if form == "multi_hot":
        counts, values = labels.counts, labels.values
        refuse(
            counts != len(names),
            np.arange(len(counts)),
            lambda i: f"the label row has {counts[i]} values, not {len(names)} (--num_classes).",
        )
        refuse(
            ~((values >= 0) & (values <= 1)),
            labels.rows,
            lambda i: f"the label {values[i]:g} is out of range: a row holds values from 0 to 1.",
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
            f"{len(names) - 1}. Check --num_classes."
        ),
    )
    return Labels.of(shape, rows, values.astype(np.int64), np.ones(len(rows), np.float32))


def _mapped(labels: Labels, targets: Sequence[int], classes: int) -> Labels:
    columns = np.asarray(targets)[labels.columns]
    kept = columns >= 0
    return Labels.of(
        (labels.shape[0], classes), labels.rows[kept], columns[kept], labels.values[kept]
    )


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
