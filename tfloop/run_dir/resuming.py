"""What may change when a run is resumed: its flags, its settings, its data and its model."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tfloop import storage
from tfloop.errors import InputError, log
from tfloop.run_dir.checkpoints import Checkpoint
from tfloop.run_dir.folder import RunFolder, members
from tfloop.settings import flagfile
from tfloop.settings.options import options_of
from tfloop.storage import files
from tfloop.util.content_hashes import same_data

# Options that are not `free` are refused by the command. From Python, these get a warning.
ONLY_WARNED_OF = ("clip_norm", "ema_decay")
# Nothing is known of a user's own data set, and validation may begin or end.
_DATA = {
    "train_data": "the training data (train_files)",
    "valid_data": "the validation data (valid_files)",
}
# What may differ between two builds of one model: by counter, file, first batch or precision.
_INCIDENTAL = {
    *("name", "inbound_nodes", "input_layers", "output_layers", "shared_object_id", "build_config"),
    *("module", "registered_name", "dtype", "seed", "code", "defaults", "closure", "trainable"),
    *("batch_shape", "build_input_shape"),
}


def continued_flags(given: Any, stored: Any) -> Any:
    """The settings for going on with a run: what was left to tfloop stays as it was resolved."""
    adopted, refused = {}, []
    for name, rule in options_of(given).items():
        now, was = getattr(given, name), getattr(stored, name)
        if now in (None, ()) and (not rule.free or name == "epochs"):
            adopted[name] = was
        elif now != was and not rule.free and not (rule.path and _moved(now, was)):
            refused.append(f"--{name} was {_shown(was)} and is now {_shown(now)}")
    if refused:
        changes = "; ".join(sorted(refused))
        raise InputError(
            f"{given.model_dir} holds a run with other settings: {changes}. Change that "
            "back to continue the run, or use another --model_dir."
        )
    return dataclasses.replace(given, **adopted)


def require_same(
    folder: RunFolder, checkpoint: Checkpoint, now: Mapping[str, Any], weights: Sequence[Any]
) -> None:
    """Holds what `run_description.describe` gives today, and the model, against the stored run."""
    for change in _changes(folder, checkpoint, now, weights):
        raise InputError(
            f"The run in {folder.place} cannot go on: {change}. Change it back, or use another "
            "model_dir."
        )


def _changes(
    folder: RunFolder, checkpoint: Checkpoint, now: Mapping[str, Any], weights: Sequence[Any]
) -> Iterator[str]:
    for name, was in {**now["defaults"], **checkpoint.header["fixed"]}.items():
        value = now["fixed"].get(name, was)
        if value != was and not (name in _DATA and (None in (value, was) or same_data(was, value))):
            yield f"{_DATA.get(name, name)} was {was} and is now {value}"
    if folder.model.exists():
        stored, model = files.read_json(folder.model), now["model"]
        change = next(differences(stored["keras"], model["keras"]), None)
        if change and stored["keras_version"] != model["keras_version"]:
            # Another Keras may spell the same model otherwise, and that must not cost the run.
            log.warning(f"Under Keras {model['keras_version']}, the model's {change}.")
        elif change:
            yield f"the model's {change}"
        yield from reordered(stored.get("weights", []), model["weights"])
        yield from (f"the task's {c}" for c in differences(stored["task"], model["task"]))
    if now["data"] and folder.data_spec.exists():
        yield from (
            f"the data's {c}" for c in differences(files.read_json(folder.data_spec), now["data"])
        )
    require_shapes("weights", [a.shape for a in members("weights", checkpoint.arrays)], weights)
    for place in sorted(set(checkpoint.header["averaged"]) ^ set(now["trained"])):
        was, value = ("frozen", "trained") if place in now["trained"] else ("trained", "frozen")
        yield f"{weights[place].path} was {was} and is now {value}"


def doubts(folder: RunFolder, model: Mapping[str, Any]) -> Iterator[str]:
    """Changes with which a run goes on, though perhaps not as was meant."""
    stored = files.read_json(folder.model) if folder.model.exists() else model
    rates = stored["first_rate"], model["first_rate"]
    if None not in rates and rates[0] != rates[1]:
        yield (
            f"The learning rate {rates[1]:g} is ignored: {folder.place} began at {rates[0]:g}, and "
            "goes on with its own. A callback can assign another."
        )
    # The command has held its flags against the run's, and says what more epochs do.
    change = next(differences(stored.get("update"), model["update"]), None)
    if change and not folder.flags.exists():
        yield (
            f"{folder.place} goes on from its checkpoint, although {change}. The steps taken stay "
            "as they are; for a new run, use another model_dir."
        )
    checksums = stored["checksum"], model["checksum"]
    if all(checksums) and not same_data(*checksums):
        yield f"The training arrays are not those that {folder.place} began with."


def reordered(stored: list[str], names: list[str]) -> Iterator[str]:
    """Weights go by position, since Keras numbers unnamed layers anew. Names serve as a check."""
    if sorted(stored) == sorted(names):
        yield from (f"the model has {b} where it had {a}" for a, b in zip(stored, names) if a != b)


def require_shapes(kind: str, stored: Sequence[tuple[int, ...]], variables: Sequence[Any]) -> None:
    """Refuses stored arrays that are not those of `variables`."""
    what = {
        "weights": "model",
        "layers": "model",
        "averages": "ema_decay",
        "groups": "optimizer",
    }.get(kind, kind)
    live = [tuple(variable.shape) for variable in variables]
    if list(stored) != live:
        misfits = (f"shape {was} is now {now}" for was, now in zip(stored, live) if was != now)
        detail = next(misfits, f"{len(stored)} variables are now {len(live)}")
        raise InputError(
            f"The {what} is not the one that the run was saved with: {detail}. Use the same "
            f"{what}, or another model_dir."
        )


def differences(was: Any, now: Any) -> Iterator[str]:
    """The settings that both configs have, with other values."""
    for key, old, new in unequal(was, now, ""):
        yield f"{key} was {brief(old)} and is now {brief(new)}"


def unequal(was: Any, now: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for name in was:
            if name in now and name not in _INCIDENTAL and not name.endswith("initializer"):
                yield from unequal(was[name], now[name], name)
    elif isinstance(was, list) and isinstance(now, list | tuple) and len(was) == len(now):
        for pair in zip(was, now):
            yield from unequal(*pair, key)
    elif key and was != now:
        yield key, was, now


def brief(value: Any) -> str:
    if isinstance(value, list | tuple) and len(repr(value)) > 60:
        return f"a list of {len(value)}"
    return value["class_name"] if isinstance(value, dict) and "class_name" in value else repr(value)


def _moved(now: Any, was: Any) -> bool:
    """Whether a file of class names is the same one in another folder, or a path is now gone."""
    if isinstance(now, str):
        return os.path.abspath(now) == was
    both = isinstance(now, tuple) and len(now) == len(was) == 1
    file = both and (os.path.isabs(was[0]) or storage.is_url(was[0]))
    return file and os.path.basename(now[0]) == os.path.basename(was[0])


def _shown(value: Any) -> str:
    return "not set" if value in (None, ()) else flagfile.render({"": value})[3:-1]
