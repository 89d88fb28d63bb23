"""What may change when a run is resumed: its flags, its settings, its data and its model."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir.checkpoints import Checkpoint
from tfloop.run_dir.description import ModelDescription, RunDescription
from tfloop.run_dir.folder import RunFolder, members
from tfloop.settings import flagfile
from tfloop.settings.options import options_of
from tfloop.storage import stored_files
from tfloop.util.content_hashes import same_data

# A dataclass of options, one of which is `model_dir`.
Settings = TypeVar("Settings", bound=Any)

# Options that are not `free` are refused by the command. From Python, these get a warning.
ONLY_WARNED_OF = ("clip_norm", "ema_decay")
# The fixed settings that are fingerprints of data, and what messages call them.
_DATA_SETTINGS = {
    "train_data": "the training data (train_files)",
    "valid_data": "the validation data (valid_files)",
}
# What messages call the thing that decides the shapes of a kind of array, if not by the kind.
_OWNER_OF_KIND = {
    "weights": "model",
    "layers": "model",
    "averages": "ema_decay",
    "groups": "optimizer",
}
# Keys that may differ between two builds of one model: by counter, file, first batch or precision.
_INCIDENTAL_KEYS = {
    "batch_shape",
    "build_config",
    "build_input_shape",
    "closure",
    "code",
    "defaults",
    "dtype",
    "inbound_nodes",
    "input_layers",
    "module",
    "name",
    "output_layers",
    "registered_name",
    "seed",
    "shared_object_id",
    "trainable",
}
# A message gives only the length of a list that takes more characters than this.
_LONGEST_SHOWN_LIST = 60


class _Weight(Protocol):
    """What is needed of a Keras variable."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def path(self) -> str: ...


class Difference(NamedTuple):
    """A key under which two configs have different values."""

    key: str
    was: Any
    now: Any


# The flags of a command.


def continued_flags(given: Settings, stored: object) -> Settings:
    """Returns the settings with which a stored run goes on.

    What `given` leaves to tfloop stays as it was resolved in `stored`.

    Raises:
        InputError: If `given` changes a setting that may not change.
    """
    adopted = {}
    refused = []
    for name, rule in options_of(given).items():
        now = getattr(given, name)
        was = getattr(stored, name)
        if _is_unset(now) and (not rule.free or name == "epochs"):
            adopted[name] = was
            continue
        if now == was or rule.free or (rule.path and _is_same_file(now, was)):
            continue
        refused.append(f"--{name} was {_as_flag_value(was)} and is now {_as_flag_value(now)}")
    if refused:
        changes = "; ".join(sorted(refused))
        raise InputError(
            f"{given.model_dir} holds a run with other settings: {changes}. Change that "
            "back to continue the run, or use another --model_dir."
        )
    return dataclasses.replace(given, **adopted)


def _is_unset(value: object) -> bool:
    return value in (None, ())


def _is_same_file(now: Any, was: Any) -> bool:
    """Tells whether a path option still names its stored file, though it is written otherwise.

    A single path must lead to the same place, even if nothing is there any more. A list that is one
    file of class names only has to end in the same name, so that file may move.
    """
    if isinstance(now, str):
        return os.path.abspath(now) == was
    if not isinstance(now, tuple) or len(now) != 1 or len(was) != 1:
        return False
    was_a_file = os.path.isabs(was[0]) or storage.is_url(was[0])
    return was_a_file and os.path.basename(now[0]) == os.path.basename(was[0])


def _as_flag_value(value: object) -> str:
    """Returns a value as it stands after the equals sign in a flagfile."""
    if _is_unset(value):
        return "not set"
    return flagfile.render_value(value)


# The run that `fit` asks for.


def require_same(
    folder: RunFolder, checkpoint: Checkpoint, now: RunDescription, weights: Sequence[_Weight]
) -> None:
    """Refuses to resume a stored run unless it is the one that `now` describes.

    Args:
        folder: The stored run.
        checkpoint: The checkpoint that it would go on from.
        now: The run that is asked for.
        weights: The weights of the model that is to be trained.
    """
    change = next(_changes(folder, checkpoint, now, weights), None)
    if change:
        raise InputError(
            f"The run in {folder.place} cannot go on: {change}. Change it back, or use another "
            "model_dir."
        )


def doubts(folder: RunFolder, now: ModelDescription) -> Iterator[str]:
    """Yields a warning for each change with which a run goes on, perhaps not as was meant."""
    if not folder.model.exists():
        return
    stored = ModelDescription.read(folder.model)
    both_have_rates = stored.first_rate is not None and now.first_rate is not None
    if both_have_rates and stored.first_rate != now.first_rate:
        yield (
            f"The learning rate {now.first_rate:g} is ignored: {folder.place} began at "
            f"{stored.first_rate:g}, and goes on with its own. A callback can assign another."
        )
    # With flags, the command has held them against the run's, and says what more epochs do.
    change = next(differences(stored.update, now.update), None)
    if change and not folder.flags.exists():
        yield (
            f"{folder.place} goes on from its checkpoint, although {change}. The steps taken stay "
            "as they are; for a new run, use another model_dir."
        )
    if stored.checksum and now.checksum and not same_data(stored.checksum, now.checksum):
        yield f"The training arrays are not those that {folder.place} began with."


def _changes(
    folder: RunFolder, checkpoint: Checkpoint, now: RunDescription, weights: Sequence[_Weight]
) -> Iterator[str]:
    """Yields each change with which the run cannot go on, as part of a sentence."""
    yield from _changed_settings(checkpoint.header["fixed"], now)
    if folder.model.exists():
        yield from _changed_model(ModelDescription.read(folder.model), now.model)
    if now.data and folder.data_spec.exists():
        for change in differences(stored_files.read_json(folder.data_spec), now.data):
            yield f"the data's {change}"

    stored_shapes = [array.shape for array in members("weights", checkpoint.arrays)]
    require_shapes("weights", stored_shapes, weights)
    trained_before = set(checkpoint.header["averaged"])
    trained_now = set(now.trainable_indices)
    for index in sorted(trained_before ^ trained_now):
        if index in trained_now:
            yield f"{weights[index].path} was frozen and is now trained"
        else:
            yield f"{weights[index].path} was trained and is now frozen"


def _changed_settings(stored: Mapping[str, Any], now: RunDescription) -> Iterator[str]:
    """Yields the fixed settings that differ from those that a checkpoint stores."""
    for name, was in {**now.defaults, **stored}.items():
        value = now.fixed.get(name, was)
        if value == was:
            continue
        # None is no conflict: nothing is known of a user's own data set, and validation may begin
        # or end.
        if name in _DATA_SETTINGS and (was is None or value is None or same_data(was, value)):
            continue
        yield f"{_DATA_SETTINGS.get(name, name)} was {was} and is now {value}"


def _changed_model(stored: ModelDescription, now: ModelDescription) -> Iterator[str]:
    """Yields the changes in the model's config, in the order of its weights, and in the task."""
    change = next(differences(stored.keras, now.keras), None)
    if change and stored.keras_version != now.keras_version:
        # Another Keras may spell the same model otherwise, and that must not cost the run.
        log.warning(f"Under Keras {now.keras_version}, the model's {change}.")
    elif change:
        yield f"the model's {change}"
    yield from reordered(stored.weights, now.weights)
    for change in differences(stored.task, now.task):
        yield f"the task's {change}"


# Weights.


def reordered(stored: list[str], names: list[str]) -> Iterator[str]:
    """Yields each place in which a model has the stored weights' names in another order.

    Weights go by position, since Keras numbers unnamed layers anew. So names that differ prove
    nothing, and only the same names in another order do.
    """
    if sorted(stored) != sorted(names):
        return
    for was, now in zip(stored, names):
        if was != now:
            yield f"the model has {now} where it had {was}"


def require_shapes(
    kind: str, stored: Sequence[tuple[int, ...]], variables: Sequence[_Weight]
) -> None:
    """Refuses stored arrays of some kind, such as "weights", unless they fit `variables`."""
    shapes = [tuple(variable.shape) for variable in variables]
    if list(stored) == shapes:
        return
    detail = f"{len(stored)} variables are now {len(shapes)}"
    for was, now in zip(stored, shapes):
        if was != now:
            detail = f"shape {was} is now {now}"
            break
    owner = _OWNER_OF_KIND.get(kind, kind)
    raise InputError(
        f"The {owner} is not the one that the run was saved with: {detail}. Use the same "
        f"{owner}, or another model_dir."
    )


# Configs, as JSON holds them.


def differences(was: Any, now: Any) -> Iterator[str]:
    """Yields in words each setting that two configs both have, but with other values."""
    for difference in find_differences(was, now):
        yield f"{difference.key} was {brief(difference.was)} and is now {brief(difference.now)}"


def find_differences(was: Any, now: Any, key: str = "") -> Iterator[Difference]:
    """Walks two configs side by side, and yields the innermost values in which they differ.

    Keys that only one has are passed over, and so are those that do not change what a model does.
    `key` is the name of the two values themselves. Without one, only what they hold is compared.
    """
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for name in was:
            is_incidental = name in _INCIDENTAL_KEYS or name.endswith("initializer")
            if name in now and not is_incidental:
                yield from find_differences(was[name], now[name], name)
    elif isinstance(was, list) and isinstance(now, list | tuple) and len(was) == len(now):
        for old_item, new_item in zip(was, now):
            yield from find_differences(old_item, new_item, key)
    elif key and was != now:
        yield Difference(key, was, now)


def brief(value: Any) -> str:
    """Returns a config's value for a message: a long list by its length, an object by its class."""
    if isinstance(value, list | tuple) and len(repr(value)) > _LONGEST_SHOWN_LIST:
        return f"a list of {len(value)}"
    if isinstance(value, dict) and "class_name" in value:
        return value["class_name"]
    return repr(value)
