"""`--init_from`: what a new run takes from an earlier one."""

import dataclasses

import keras

from tfloop.data.clips import opening
from tfloop.errors import InputError
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.stored import stored_flags
from tfloop.experiment.stored.model_loading import spec_of
from tfloop.loop.state import layer_state
from tfloop.run_dir.folder import RunFolder


def like_earlier_run(settings: TrainSettings, files: list[str]) -> tuple[TrainSettings, int]:
    """With the earlier run's model and rate where none is given; and its window at that rate."""
    earlier = RunFolder(settings.init_from or "")
    spec, flags = spec_of(earlier), stored_flags.read(earlier)
    settings = dataclasses.replace(
        settings,
        model=settings.model or (flags.model if flags else None),
        sample_rate=settings.sample_rate or spec.schema.stored_rate or spec.schema.sample_rate,
    )
    if settings.backbone:  # It sets the rate.
        return settings, spec.window
    ours, theirs = opening.infer_schema(files, settings, True), spec.schema
    if ours.bins != theirs.bins:
        was, now = (f"frames of {s.bins} values" if s.bins else "waveforms" for s in (theirs, ours))
        raise InputError(
            f"--init_from: {earlier.place} takes {was}, but the data is read as {now}."
        )
    stretch = ours.rate / theirs.rate if ours.rate and theirs.rate else 1
    return settings, max(1, round(spec.window * stretch))


def take_over(model: keras.Model, earlier: RunFolder, class_names: list[str]) -> bool:
    """Copies an earlier run's best weights; returns whether the last layer's too."""
    _, stored, own = earlier.weights("best")
    classes = spec_of(earlier).classes
    whole = classes is not None and classes.names == class_names
    owners = [layer for layer in model._flatten_layers() if layer._trainable_variables]
    order = {id(weight): i for i, weight in enumerate(model.weights)}
    head = max(owners, key=lambda layer: order[id(layer._trainable_variables[0])])
    fresh = set() if whole else {id(weight) for weight in head.weights}
    pairs = [(ours, theirs) for ours, theirs in zip(model.weights, stored) if id(ours) not in fresh]
    misfits = [f"{w.path} is {w.shape}, not {s.shape}" for w, s in pairs if w.shape != s.shape]
    if len(stored) != len(model.weights):
        misfits = [f"it has {len(model.weights)} weights, not {len(stored)}"]
    if misfits:
        raise InputError(
            f"--init_from: this --model, on such data, is not that of {earlier.place}: "
            f"{misfits[0]}."
        )
    layer_state.restore(model, own, but=None if whole else head)
    for weight, value in pairs:
        weight.assign(value)
    layer_state.refresh(model)
    return whole
