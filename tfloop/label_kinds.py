"""The kinds of labels that tfloop can read from files, and what follows from each.

Code asks a kind what it needs to know, and does not compare names.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LabelKind:
    """What a clip's labels mean.

    Attributes:
        name: The value of `--task` and of `Task.label_kind`, which is also stored with a run.
        has_classes: Whether labels say which classes are present. Otherwise they are measured
            values, which have no thresholds, and which augmentation might change.
        exclusive: Whether each clip has exactly one class.
        has_accuracy: Whether a clip's decision is simply right or wrong.
        column: What one column of the labels is called in messages.
        columns: The same in the plural.
        monitor: The metric that picks the best weights by default.
    """

    name: str
    has_classes: bool = True
    exclusive: bool = False
    has_accuracy: bool = False
    column: str = "class"
    columns: str = "classes"
    monitor: str = "val_auc_pr"


BINARY = LabelKind("binary", has_accuracy=True)
MULTICLASS = LabelKind("multiclass", exclusive=True, has_accuracy=True, monitor="val_loss")
MULTILABEL = LabelKind("multilabel")
REGRESSION = LabelKind(
    "regression", has_classes=False, column="output", columns="outputs", monitor="val_loss"
)

BY_NAME = {kind.name: kind for kind in (BINARY, MULTICLASS, MULTILABEL, REGRESSION)}
