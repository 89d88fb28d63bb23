"""A run's settings, model and data as JSON: to be stored, and compared between workers."""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.feeds.feed import Feed
from tfloop.errors import InputError
from tfloop.keras_internals.layers import layers_of
from tfloop.loop.state.parameter_groups import NO_GROUPS
from tfloop.loop.state.train_state import TrainState
from tfloop.run_dir.resuming import ONLY_WARNED_OF, brief, unequal
from tfloop.settings.options import options_of
from tfloop.tasks.base import Task, built_in_base


def describe(
    state: TrainState, task: Task, feed: Feed, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """`arguments` are those of `fit` that give a position in the data its meaning."""
    config, rate = state.config, state.optimizer.learning_rate
    fixed = [
        n for n, rule in options_of(config).items() if not rule.free and n not in ONLY_WARNED_OF
    ]
    arguments = {**arguments, "parameter_groups": state.stages.described()}
    inputs = feed.batch_spec.x
    if feed.model_part and feed.spec:
        inputs = tf.TensorSpec([None, *feed.spec.input_shape])
    model = {
        "keras": config_of(state.model),
        "keras_version": keras.__version__,
        "inputs": tf.nest.map_structure(
            lambda s: json.dumps([s.dtype.name, s.shape.as_list()]), inputs
        ),
        "task": task.stored_config(),
        "task_class": built_in_base(task),
        "own_forward": type(task).forward is not Task.forward,
        "weights": weight_names(state.model),
        "options": _plain({**dataclasses.asdict(config), "batch_size": arguments["batch_size"]}),
        "first_rate": float(rate.numpy()) if isinstance(rate, keras.Variable) else None,
        "checksum": feed.checksum,
        "update": {
            **_optimizer(state.optimizer),
            **_plain({n: getattr(config, n) for n in ONLY_WARNED_OF}),
        },
    }
    return {
        "fixed": _plain({**{name: getattr(config, name) for name in fixed}, **arguments}),
        "defaults": {"parameter_groups": NO_GROUPS, **{n: getattr(type(config), n) for n in fixed}},
        "model": model,
        "data": feed.spec and feed.spec.to_json(),
        "trained": state.trained,
        "shards": feed.shards,
    }


def require_same_on_all_workers(
    state: TrainState, described: Mapping[str, Any], epochs: int | None
) -> None:
    """Workers that differ would train on without an error, towards weights that none validated."""
    if state.group.workers == 1:
        return
    model, weights = described["model"], state.model.weights
    # Statistics differ between replicas by design, and still do once their layer is frozen.
    norms = [n for n in layers_of(state.model) if isinstance(n, keras.layers.BatchNormalization)]
    own = [
        *state.variables.per_replica,
        *(w for n in norms for w in n.weights if "moving" in w.name),
    ]
    facts = {
        **model["options"],
        **described["fixed"],
        "epochs": epochs and int(epochs),
        "learning_rate": model["first_rate"],
        "the optimizer": model["update"],
        "the task": model["task"],
        "the data": described["data"],
        "the training arrays' checksum": model["checksum"],
        "the model": model["keras"],
        "the trainable weights": state.trained,
        "the first weights": {
            f"the checksum of weight {i} ({weights[i].name})": zlib.crc32(value.tobytes())
            for i, value in enumerate(state.variables.first(weights))
            if not any(weights[i] is variable for variable in own)
        },
    }
    require_agreement(state.group, facts)


def require_agreement(group: ReplicaGroup, facts: Mapping[str, Any]) -> None:
    """Raises on every worker if any has other `facts` than the chief."""
    if group.workers == 1:
        return
    chiefs = group.exchange.json_from(0, facts)
    ours = json.loads(json.dumps(facts))
    complaint = group.exchange.first_complaint(_first_difference(chiefs, ours, group.index))
    if complaint:
        raise InputError(complaint)


def _first_difference(
    chiefs: Mapping[str, Any], ours: Mapping[str, Any], worker: int
) -> str | None:
    for name in chiefs:
        for key, on_chief, here in unequal(chiefs[name], ours.get(name), name):
            subject = "it" if key == name else key
            return (
                f"The workers differ in {name}: {subject} is {brief(on_chief)} on worker 0 and "
                f"{brief(here)} on worker {worker}. Start all with the same settings, code and "
                "data."
            )
    return None


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v.item() if isinstance(v, np.generic) else v for key, v in values.items()}


def weight_names(model: keras.Model) -> list[str]:
    return ["/".join(weight.path.split("/")[-2:]) for weight in model.weights]


def config_of(model: keras.Model) -> Any:
    """As JSON would give it back; None if Keras cannot describe the model."""
    try:
        config = keras.saving.serialize_keras_object(model)
        config.pop("compile_config", None)
        return json.loads(json.dumps(config))
    except Exception:  # Any subclass may fail here; `load_model(model=...)` serves it.
        return None


def _optimizer(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    """Its class and settings. A schedule is known by its rates, since it may have no config."""
    plain = bool | int | float | str | None
    settings = {k: v for k, v in vars(optimizer).items() if k[0] != "_" and isinstance(v, plain)}
    schedule, rates = optimizer._learning_rate, {}
    if isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule):
        for step in (0, *(4**n for n in range(11))):
            with contextlib.suppress(Exception):  # It need not be defined beyond the run.
                rate = float(schedule(tf.constant(step, optimizer.iterations.dtype)))
                rates[f"the learning_rate at step {step}"] = f"{rate:.5g}"
    kind = type(schedule).__name__ if rates else "none"
    return {"the optimizer": type(optimizer).__name__, **settings, "schedule": kind, **rates}
