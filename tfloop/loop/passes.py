"""The host side of validation and prediction: one pass over a feed."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfloop.cluster.team import Team
from tfloop.data.feeds import Feed
from tfloop.errors import InputError
from tfloop.loop.engine import Engine
from tfloop.loop.inference import InferenceBlock
from tfloop.metrics.auc import AUC
from tfloop.tracking.display import Display


def evaluate(
    engine: Engine,
    feed: Feed,
    display: Display,
    prefix: str = "",
    between: Callable[[], None] | None = None,
) -> dict[str, float]:
    """The figures for one pass. `between` is called after each block, and may raise."""
    block, pace = engine.inference(feed)
    meters = engine.valid_meters
    for metric in meters.metrics:
        if isinstance(metric, AUC):
            metric._class_names = (
                feed.layout.classes.names if feed.layout and feed.layout.classes else ()
            )
    meters.reset()
    iterator, done, size = _start(feed, block), 0, 1
    with engine.for_inference():
        while done != feed.batches:
            limit = min(size, engine.options.log_interval, (feed.batches or np.inf) - done)
            start = time.perf_counter()
            taken, _, checksum = engine.call(feed, block.validate, iterator, np.int32(limit))
            pace.note(int(taken), time.perf_counter() - start)
            done += int(taken)
            size = engine.agree([pace.block], checksum).min()
            if between:
                between()
            display.validating(done, feed.batches, pace.seconds_per_step)
            if taken < limit:
                break
    if not done:
        raise InputError("The data to evaluate on holds no batch.")
    figures = {prefix + name: value for name, value in meters.read().items()}
    display.validated(done, pace.seconds_per_step, figures)
    return figures


def predict(engine: Engine, feed: Feed) -> Iterator[Any]:
    """The outputs for one pass, some examples at a time, in input order."""
    block, _ = engine.inference(feed)
    iterator = _start(feed, block)
    waiting: dict[int, np.ndarray] = {}  # Clips that finished before an earlier one did.
    next_clip = 0
    with engine.for_inference():
        while True:
            try:
                parts = engine.call(feed, block.predict, iterator)
            except tf.errors.OutOfRangeError:
                return
            for outputs, clips in _from_all_workers(engine.team, parts):
                if clips is None:
                    yield outputs
                else:
                    waiting.update(zip(clips[clips >= 0].tolist(), outputs[clips >= 0]))
            ready = []
            while next_clip in waiting:
                ready.append(waiting.pop(next_clip))
                next_clip += 1
            if ready:
                yield np.stack(ready)


def _from_all_workers(team: Team, parts: tuple[Any, ...]) -> list[Any]:
    if team.workers == 1:
        return list(parts)
    flat = tf.nest.flatten(parts)
    gathered = team.gather({str(i): a for i, a in enumerate(flat) if a is not None})
    return [
        part
        for arrays in gathered
        for part in tf.nest.pack_sequence_as(parts, [arrays.get(str(i)) for i in range(len(flat))])
    ]


def _start(feed: Feed, block: InferenceBlock) -> Any:
    if block.pool:
        block.pool.reset()
    return feed.one_pass()
