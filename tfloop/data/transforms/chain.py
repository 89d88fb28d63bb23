"""From windows as they are stored to the model's inputs, on the replica's device.

So a 16-bit sample crosses to a GPU as two bytes, and the host does no arithmetic on it.
"""

import dataclasses
import functools
import json
import math

import numpy as np
import tensorflow as tf

from tfloop.data.batch import Batch
from tfloop.data.transforms.base import Transform, by_row
from tfloop.data.transforms.sharing import SharingTransform
from tfloop.errors import InputError

NO_TRANSFORMS = "none"  # The description of a chain that has nothing to describe.
_TRIAL_ROWS = 3  # The size of the batch that is planned to learn the shape of a plan.


@dataclasses.dataclass(frozen=True)
class TransformChain:
    """All that is done to a loader's batches on the device. An empty chain does nothing.

    Equal chains trace the same graph.

    Attributes:
        transforms: The transforms, in the order of applying them.
        stored_scale: The factor that turns stored values into the model's inputs, or None if they
            arrive as float32. With a factor, label rows may arrive as uint8 too.
        unknown_label: The value that replaces NaN in the labels after the last transform, if any.
    """

    # A user's transform need not be hashable.
    transforms: tuple[Transform, ...] = dataclasses.field(default=(), hash=False)
    stored_scale: float | None = None
    unknown_label: float | None = None

    def __post_init__(self) -> None:
        names = [transform.name for transform in self.transforms]
        for name in names:
            if names.count(name) > 1:
                raise InputError(
                    f"Two transforms are named {name!r}, and would make the same random choices. "
                    "Give one of them another `name`."
                )

    @property
    def extra_rows(self) -> int:
        """How many rows beyond a replica's share the transforms need. `apply` removes them."""
        return sum(transform.extra_rows for transform in self.transforms)

    @property
    def changes_labels(self) -> bool:
        """Whether any of the transforms changes the labels."""
        return any(transform.changes_labels for transform in self.transforms)

    def describe(self) -> str:
        """Returns the transforms and their settings as text, which a resumed run compares.

        Gain and mixup are left out, since runs store them as flags or not at all.
        """
        texts = []
        for transform in self.transforms:
            if not isinstance(transform, SharingTransform):
                config = sorted(transform.stored_config().items())
                settings = ", ".join(f"{key}={_as_text(value)}" for key, value in config)
                texts.append(f"{transform.name}({settings})")
        return ", ".join(texts) or NO_TRANSFORMS

    @property
    def plan_widths(self) -> list[int]:
        """How many columns of `Batch.plans` each transform has."""
        return [math.prod(shape) for shape in self._plan_shapes]

    @functools.cached_property
    def _plan_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each transform's plan for one example."""
        shapes = []
        for transform in self.transforms:
            trial = transform.plan(np.random.default_rng(0), _TRIAL_ROWS)
            if not isinstance(trial, np.ndarray) or trial.shape[:1] != (_TRIAL_ROWS,):
                raise InputError(
                    f"{transform.name}.plan must return a NumPy array with a row for each example."
                )
            shapes.append(transform.load(trial).shape[1:])
        return shapes

    def apply(self, batch: Batch) -> Batch:
        """Returns a batch of tensors as the model gets it. It runs in a graph, on a replica."""
        plans = self._split(batch.plans)
        batch = batch._replace(scale=self.stored_scale, plans=None)
        rows_used_up = 0
        for transform, plan in zip(self.transforms, plans):
            if not isinstance(transform, SharingTransform) or transform.needs_floats:
                batch = _as_floats(batch)
            batch = transform.apply(batch, _without_last(plan, rows_used_up))
            if not isinstance(batch, Batch):
                raise InputError(
                    f"{transform.name}.apply must return the batch, as in batch._replace(x=...)."
                )
            if transform.extra_rows:
                batch = _without_extra_rows(batch, transform.extra_rows)
            rows_used_up += transform.extra_rows
        return self._mark_unknown_labels(_as_floats(batch._replace(sound_lengths=None)))

    def spec_after(self, spec: Batch) -> Batch:
        """Returns the tensor specs of what `apply` returns, given those of what it gets."""
        spec = spec._replace(plans=None)
        if self.stored_scale is not None:
            spec = spec._replace(x=tf.TensorSpec(spec.x.shape))
            if _has_byte_labels(spec):
                spec = spec._replace(y=tf.TensorSpec(spec.y.shape))
        for transform in self.transforms:
            if isinstance(transform, SharingTransform):
                spec = transform.spec_after(spec)
        return spec

    def _split(self, plans: tf.Tensor) -> list[tf.Tensor]:
        """Splits the columns of `Batch.plans` by transform, each in the shape that it drew."""
        if not self.transforms:
            return []
        parts = tf.split(plans, self.plan_widths, axis=1)
        return [tf.reshape(part, [-1, *shape]) for part, shape in zip(parts, self._plan_shapes)]

    def _mark_unknown_labels(self, batch: Batch) -> Batch:
        """Replaces NaN labels with `unknown_label`. It runs last, as mixup must propagate NaN."""
        if self.unknown_label is None:
            return batch
        marked = tf.where(tf.math.is_nan(batch.y), np.float32(self.unknown_label), batch.y)
        return batch._replace(y=marked)


def _as_text(value: object) -> str:
    """Returns a setting as JSON, in which a whole number reads the same as an int or a float."""
    with_floats = json.loads(json.dumps(value), parse_int=float)
    return json.dumps(with_floats, sort_keys=True)


def _without_extra_rows(batch: Batch, count: int) -> Batch:
    """Makes the other fields fit `x`, from which a transform has removed `count` rows."""
    if batch.draws is not None:
        batch = batch._replace(draws=_without_last(batch.draws, count))
    return batch._replace(sound_lengths=None)  # A blend of rows has other lengths.


def _as_floats(batch: Batch) -> Batch:
    """Returns the batch with its scale multiplied into `x`, and `x` and label rows as floats."""
    if batch.scale is None:
        return batch
    x = tf.cast(batch.x, tf.float32)
    if tf.is_tensor(batch.scale):
        x = x * by_row(batch.scale, like=x)
    elif batch.scale != 1:
        x = x * batch.scale
    if _has_byte_labels(batch):
        batch = batch._replace(y=tf.cast(batch.y, tf.float32))
    return batch._replace(x=x, scale=None)


def _has_byte_labels(batch: Batch) -> bool:
    return batch.y is not None and batch.y.dtype == tf.uint8


def _without_last(rows: tf.Tensor, count: int) -> tf.Tensor:
    """Returns a tensor without its last `count` rows."""
    if not count:
        return rows
    return rows[:-count]
