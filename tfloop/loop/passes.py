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

# Predictions stay on the devices until there are this many.
_BLOCK_BYTES, _MOST_BATCHES = 32 << 20, 32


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
    next_clip, limit, more, team = 0, 1, True, engine.team
    with engine.for_inference():
        while more:
            parts = engine.call(feed, block.predict, iterator, limit)
            more = len(parts) == limit * team.local_replicas
            size = sum(getattr(a, "nbytes", 0) for a in tf.nest.flatten(parts)) / limit
            limit = int(
                team.exchange([np.clip(_BLOCK_BYTES // max(size, 1), 1, _MOST_BATCHES)]).min()
            )
            for outputs, real, clips in _from_all_workers(team, parts):
                if clips is not None:
                    waiting.update(zip(clips[clips >= 0].tolist(), outputs[clips >= 0]))
                elif real is None or real:
                    yield outputs
            ready = []
            while next_clip in waiting:
                ready.append(waiting.pop(next_clip))
                next_clip += 1
            if ready:
                yield np.stack(ready)


def _from_all_workers(team: Team, parts: list[Any]) -> list[Any]:
    """The replicas' parts, batch by batch."""
    if team.workers == 1:
        return parts
    flat, local = tf.nest.flatten(parts), team.local_replicas
    gathered = [
        tf.nest.pack_sequence_as(parts, [arrays.get(str(i)) for i in range(len(flat))])
        for arrays in team.gather({str(i): a for i, a in enumerate(flat) if a is not None})
    ]
    return [
        part
        for at in range(0, len(parts), local)
        for own in gathered
        for part in own[at : at + local]
    ]


def _start(feed: Feed, block: InferenceBlock) -> Any:
    if block.pool:
        block.pool.reset()
    return feed.one_pass()
