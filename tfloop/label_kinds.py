"""The kinds of labels that tfloop can read from files, and what follows from each.

Code should test a kind's attributes, such as `exclusive`, and not compare its name.
"""

import dataclasses

# A class that does not exclude others counts as present from this soft label up.
LIKELY = 0.5
# In a detector's labels: the class is heard somewhere among the frames that have this value.
WEAK_LABEL = 2.0
# Likewise: the class is heard in none of those frames, whose pooled score must then be low too.
WEAK_ABSENT_LABEL = -2.0


@dataclasses.dataclass(frozen=True)
class LabelKind:
    """The properties of one kind of labels: binary, multiclass, multilabel and so on.

    Attributes:
        name: The value of `--task` and of `Task.label_kind`, which is also stored with a run.
        has_classes: Whether labels say which classes are present. Otherwise they are measured
            values, which have no thresholds, and which augmentation might change.
        exclusive: Whether each clip has exactly one class.
        has_accuracy: Whether accuracy applies, since a clip's prediction is right or wrong.
        has_frames: Whether each frame has labels of its own, which say when a class is heard.
        column: What one column of the labels is called in messages.
        columns: The plural of `column`, such as "classes".
        monitor: The metric that picks the best weights by default.
    """

    name: str
    has_classes: bool = True
    exclusive: bool = False
    has_accuracy: bool = False
    has_frames: bool = False
    column: str = "class"
    columns: str = "classes"
    monitor: str = "val_auc_pr"


BINARY = LabelKind("binary", has_accuracy=True)
MULTICLASS = LabelKind("multiclass", exclusive=True, has_accuracy=True, monitor="val_loss")
MULTILABEL = LabelKind("multilabel")
REGRESSION = LabelKind(
    "regression", has_classes=False, column="output", columns="outputs", monitor="val_loss"
)
DETECTION = LabelKind("detection", has_frames=True)

BY_NAME = {kind.name: kind for kind in (BINARY, MULTICLASS, MULTILABEL, REGRESSION, DETECTION)}
