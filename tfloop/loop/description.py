"""What a run's folder says of its model and data, and how later ones are held against that."""

import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.feeds import Feed
from tfloop.data.fingerprints import same_data
from tfloop.errors import InputError, log
from tfloop.loop.engine import Engine
from tfloop.run import files
from tfloop.run.folder import RunFolder

# What may differ between two builds of one model: by counter, file, first batch or precision.
_INCIDENTAL = {
    *("name", "inbound_nodes", "input_layers", "output_layers", "shared_object_id", "build_config"),
    *("module", "registered_name", "dtype", "seed", "code", "defaults", "closure", "trainable"),
    *("batch_shape", "build_input_shape"),
}


def write(folder: RunFolder, engine: Engine, feed: Feed) -> None:
    inputs = tf.nest.map_structure(
        lambda spec: json.dumps([spec.dtype.name, spec.shape.as_list()]), feed.spec.x
    )
    described = {
        "keras": config_of(engine.model),
        "keras_version": keras.__version__,
        "inputs": inputs,
        "task": engine.task._description(),
        "first_rate": _plain_rate(engine.optimizer),
        "checksum": feed.checksum,
        "update": _update(engine),
    }
    files.write_json(folder.model, described)
    if feed.layout:
        files.write_json(folder.layout, feed.layout.to_json())


def require_same(folder: RunFolder, engine: Engine, feed: Feed) -> None:
    """For a run that is about to be restored: its weights fit only what they were trained as."""
    stored = files.read_json(folder.model)
    pairs = {
        "the model's": (stored["keras"], config_of(engine.model)),
        "the task's": (stored["task"], engine.task._description()),
    }
    if feed.layout and folder.layout.exists():
        pairs["the data's"] = files.read_json(folder.layout), feed.layout.to_json()
    for whose, (was, now) in pairs.items():
        change = next(differences(was, now), None)
        if change and was is stored["keras"] and stored["keras_version"] != keras.__version__:
            # Another Keras may spell the same model otherwise, and that must not cost the run.
            log.warning(f"Under Keras {keras.__version__}, {whose} {change}.")
        elif change:
            raise refusal(folder, f"{whose} {change}")
    if not engine.team.is_chief:
        return
    rates = stored["first_rate"], _plain_rate(engine.optimizer)
    if None not in rates and rates[0] != rates[1]:
        log.warning(
            f"The learning rate {rates[1]:g} is ignored: {folder.path} began at {rates[0]:g}, and "
            "goes on with its own. A callback can assign another."
        )
    # The command has held its flags against the run's, and says what more epochs do.
    if not folder.flags.exists() and (
        change := next(differences(stored.get("update"), _update(engine)), None)
    ):
        log.warning(
            f"{folder.path} goes on from its checkpoint, although {change}. The steps taken stay "
            "as they are; for a new run, use another model_dir."
        )
    if stored["checksum"] and feed.checksum and not same_data(stored["checksum"], feed.checksum):
        log.warning(f"The training arrays are not those that {folder.path} began with.")


def require_same_on_all_workers(engine: Engine, feed: Feed, settings: Mapping[str, Any]) -> None:
    """Workers that differ would train on without an error, towards weights that none validated."""
    if engine.team.workers == 1:
        return
    weights = zip(engine.model.weights, engine.state.first(engine.model.weights))
    facts = {
        **dataclasses.asdict(engine.options),
        **settings,
        "the optimizer": _optimizer(engine.optimizer),
        "learning_rate": _plain_rate(engine.optimizer),
        "the task": {"class": type(engine.task).__name__, **engine.task._description()},
        "the data": feed.layout.to_json() if feed.layout else None,
        "the training arrays' checksum": feed.checksum,
        "the model": config_of(engine.model),
        "the trainable weights": [weight.trainable for weight in engine.model.weights],
        "the first weights": {
            f"the checksum of weight {i} ({weight.name})": zlib.crc32(value.tobytes())
            for i, (weight, value) in enumerate(weights)
        },
    }
    require_agreement(engine.team, facts)


def require_agreement(team: Team, facts: Mapping[str, Any]) -> None:
    """Raises on every worker if any has other `facts` than the chief."""
    chiefs, *others = team.gather_json(facts)
    for number, theirs in enumerate(others, 1):
        for name in chiefs:
            for key, ours, other in _unequal(chiefs[name], theirs.get(name), name):
                raise InputError(
                    f"The workers differ in {name}: {'it' if key == name else key} is "
                    f"{_brief(ours)} on worker 0 and {_brief(other)} on worker {number}. Start all "
                    "with the same settings, code and data."
                )


def refusal(folder: RunFolder, change: str) -> InputError:
    return InputError(
        f"The run in {folder.path} cannot go on: {change}. Change it back, or use another "
        "model_dir."
    )


def config_of(model: keras.Model) -> Any:
    """As JSON would give it back; None if Keras cannot describe the model."""
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config))
    except Exception:  # Any subclass may fail here; `load_model(model=...)` serves it.
        return None


def differences(was: Any, now: Any) -> Iterator[str]:
    """The settings that both configs have, with other values."""
    for key, old, new in _unequal(was, now, ""):
        yield f"{key} was {_brief(old)} and is now {_brief(new)}"


def _unequal(was: Any, now: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for name in was:
            if name in now and name not in _INCIDENTAL and not name.endswith("initializer"):
                yield from _unequal(was[name], now[name], name)
    elif isinstance(was, list) and isinstance(now, list | tuple) and len(was) == len(now):
        for pair in zip(was, now):
            yield from _unequal(*pair, key)
    elif key and was != now:
        yield key, was, now


def _update(engine: Engine) -> dict[str, Any]:
    options = {name: getattr(engine.options, name) for name in ("clip_norm", "ema_decay")}
    return {**_optimizer(engine.optimizer), **options}


def _optimizer(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """Its class and settings. A schedule is known by its rates, since it may have no config."""
    plain = bool | int | float | str | None
    settings = {k: v for k, v in vars(optimizer).items() if k[0] != "_" and isinstance(v, plain)}
    schedule, rates = optimizer._learning_rate, {}
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        for step in (0, *(4**n for n in range(11))):
            rate = float(schedule(tf.constant(step, optimizer.iterations.dtype)))
            rates[f"the learning_rate at step {step}"] = f"{rate:.5g}"
    kind = type(schedule).__name__ if rates else "none"
    return {"the optimizer": type(optimizer).__name__, **settings, "schedule": kind, **rates}


def _brief(value: Any) -> str:
    if isinstance(value, list | tuple) and len(repr(value)) > 60:
        return f"a list of {len(value)}"
    return value["class_name"] if isinstance(value, dict) and "class_name" in value else repr(value)


def _plain_rate(optimizer: keras.optimizers.Optimizer) -> float | None:
    rate = optimizer.learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None
