"""Turns a stored ensemble into a `Predictor`, whose scores are the mean of its members'."""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfloop.analysis import thresholds
from tfloop.analysis.disk_matrix import DiskMatrix
from tfloop.audio.serving import serving_module
from tfloop.data.clip_source import ClipSource
from tfloop.data.detection.excerpts import Excerpts
from tfloop.data.feeds.feed import Feed, LoaderFeed
from tfloop.data.loaders.clip_loaders import CoveringLoader
from tfloop.data.spec import DataSpec
from tfloop.errors import InputError, listing
from tfloop.experiment.predictor import Predictor
from tfloop.experiment.side_by_side import AllLayers, Member, SideBySide
from tfloop.experiment.stored import load_model
from tfloop.experiment.stored.load_predictor import StoredPredictor
from tfloop.experiment.stored.stored_ensemble import StoredEnsemble
from tfloop.experiment.stored.stored_run import StoredRun, Thresholds
from tfloop.experiment.user_code import Objects
from tfloop.loop.state import layer_state
from tfloop.loop.steps.inference_step import Rows
from tfloop.tasks import Task
from tfloop.util.content_hashes import content_hash


class _Windows(NamedTuple):
    """How a run cuts clips: its rate, and the lengths of its window and of a detector's frame."""

    rate: float | None
    window: int
    frame: int | None

    @classmethod
    def of(cls, spec: DataSpec) -> "_Windows":
        return cls(spec.schema.rate, spec.window, spec.frame)

    def __str__(self) -> str:
        rate = f" at {self.rate:g} Hz" if self.rate else ""
        frame = f" in frames of {self.frame:,}" if self.frame else ""
        return f"{self.window:,}{rate}{frame}"


def load_predictor(
    run: StoredRun, which: str, strategy: tf.distribute.Strategy, given: Objects | None = None
) -> StoredPredictor:
    """Returns the predictor of a run or an ensemble. The arguments are `StoredPredictor`'s."""
    if isinstance(run, StoredEnsemble):
        return EnsemblePredictor(run, which, strategy, given)
    return StoredPredictor(run, which, strategy, given)


class EnsemblePredictor(StoredPredictor):
    """The predictor of an ensemble. It is used just as that of its first member would be.

    Members that cut and pool clips alike form a team, which shares one pass over the data. The
    first team gets the caller's feed, and each other team reads that feed's clips in its own way.

    Raises:
        InputError: If the members' scores cannot be averaged.
    """

    run: StoredEnsemble

    def __init__(
        self,
        run: StoredEnsemble,
        which: str,
        strategy: tf.distribute.Strategy,
        given: Objects | None = None,
    ) -> None:
        if given and isinstance(given.model, keras.Layer):
            raise InputError("For an ensemble, model= must be a function that builds each member.")
        self.run = run
        self.weights_header = {}
        self._is_best = which == "best"
        self._steps: list[int] = []
        self._own_thresholds: list[Thresholds | None] = []
        self._batch_limits: list[int] = []
        self._other_feeds = weakref.WeakKeyDictionary[Feed, list[Feed]]()

        first = StoredPredictor(run.members[0], which, strategy, given)
        self.has_loss = first.has_loss
        backbones: dict[Hashable, keras.Layer] = {}
        teams: dict[Hashable, list[Member]] = {}
        specs: dict[Hashable, DataSpec | None] = {}
        for stored in run.members:
            # They are loaded one by one, so that a copy of a shared backbone is dropped at once.
            own = first if stored is first.run else StoredPredictor(stored, which, strategy, given)
            _require_compatible(first, own)
            member = _as_member(own, first.class_names, backbones)
            self._note(own, member.columns)
            key = _team_key(own.spec)
            teams.setdefault(key, []).append(member)
            specs.setdefault(key, own.spec)

        members = [member for team in teams.values() for member in team]
        model = AllLayers(members)
        tf32 = all(member.settings.tf32 for member in run.members if member.settings)
        self._all_members = SideBySide(members)
        self._teams = [
            Predictor(model, SideBySide(team), first.group, spec=specs[key], tf32=tf32)
            for key, team in teams.items()
        ]
        task = self._teams[0].task
        Predictor.__init__(
            self, model, task, first.group, spec=first.spec, folder=run.folder, tf32=tf32
        )

    def most_windows(self) -> int | None:
        return min(self._batch_limits, default=None)

    def feed(self, use: str, data: Any, batch_size: int) -> Feed:
        feed = super().feed(use, data, batch_size)
        if len(self._teams) > 1:
            batch_size = min([batch_size, *self._batch_limits])
            self._other_feeds[feed] = [
                team.feed("predict", self._source_for(team, feed), batch_size)
                for team in self._teams[1:]
            ]
        return feed

    def rows(self, feed: Feed, between_blocks: Callable[[], None]) -> Iterator[Rows]:
        """Yields the first team's rows, with the outputs of the other teams beside its own."""
        if len(self._teams) == 1:
            yield from super().rows(feed, between_blocks)
            return
        pairs = zip(self._teams[1:], self._other_feeds[feed])
        others = [_gathered(team.outputs(its_feed, between_blocks)) for team, its_feed in pairs]
        task = copy.copy(self._all_members)
        task.ignore_label = self.task_for(feed).ignore_label
        done = 0
        for rows in super().rows(feed, between_blocks):
            block = slice(done, done + len(rows.outputs))
            done = block.stop
            outputs = np.concatenate([rows.outputs, *(other[block] for other in others)], axis=1)
            if rows.y is None:
                yield Rows(outputs)
            else:
                losses, units = task.weighted_losses(
                    tf.constant(rows.y), tf.constant(outputs), None
                )
                yield Rows(outputs, rows.y, losses.numpy(), units.numpy())

    def to_scores(self, outputs: np.ndarray) -> np.ndarray:
        scores = self._all_members.to_scores(tf.constant(outputs, tf.float64))
        return np.asarray(self._all_members.mean(scores))

    def embedder(self) -> Predictor:
        raise InputError(
            f"An ensemble has no embeddings. Name one member, such as {self.run.members[0].place}."
        )

    def thresholds(self) -> Thresholds | None:
        """Returns the decision thresholds of the best weights, or None if there are none.

        They are those that the user has tuned, or else the best ones for the out-of-fold scores, or
        else the mean of the members' own.
        """
        if not self._is_best:
            return None
        chosen = self.run.chosen_thresholds(self._steps)
        if chosen:
            return chosen
        if self.run.out_of_fold:
            return Thresholds(thresholds.tune(self.run.out_of_fold.scores), tuned_on="")
        return _mean_thresholds([own for own in self._own_thresholds if own])

    def store_thresholds(self, thresholds: Thresholds) -> None:
        if self._is_best:
            self.run.store_chosen_thresholds(thresholds, self._steps)

    def serving_module(self, *, per_window: bool = False) -> tf.Module:
        """Returns a module whose `serve` gives the mean scores of whole clips, in one graph.

        If the members have several sample rates, `serve` takes a dict with the clips at each.
        """
        modules = []
        for team in self._teams:
            inputs = team.spec or load_model.input_specs(self.run)
            modules.append(serving_module(self.model, team.task, inputs, per_window=per_window))
        rate_by_input = self.rate_by_input()

        def serve(audio: Any) -> tf.Tensor:
            scores = []
            for team, module in zip(self._teams, modules):
                its_audio = audio[_input_name(team)] if rate_by_input else audio
                scores.append(module.serve.python_function(its_audio))
            return self._all_members.mean(tf.concat(scores, axis=-1))

        signature = modules[0].serve.input_signature
        if rate_by_input:
            signature = [{name: tf.TensorSpec([None, None], name=name) for name in rate_by_input}]
        whole = tf.Module()
        whole.serve = tf.function(serve, input_signature=signature, autograph=False)
        whole.weights = modules[0].weights
        whole.tables = modules[0].tables
        return whole

    def rate_by_input(self) -> dict[str, float | None]:
        """Returns the name and sample rate of each input of an export, or {} if it has just one."""
        rates = {_input_name(team): team.spec.schema.rate for team in self._teams if team.spec}
        return rates if len(rates) > 1 else {}

    def export_metadata(self) -> dict[str, Any]:
        """Returns what an export's metadata says differently from that of the first member."""
        metadata: dict[str, Any] = {"members": len(self.run.members)}
        specs = [team.spec for team in self._teams if team.spec]
        if len({_Windows.of(spec) for spec in specs}) > 1:
            metadata["window_shape"] = None
        if len({spec.pooling for spec in specs}) > 1:
            metadata["pooling"] = None
        if self.rate_by_input():
            metadata["input"] = "clips at each sample rate"
            metadata["sample_rate"] = None
            metadata["sample_rates"] = self.rate_by_input()
        return metadata

    def require_same_windows(self, purpose: str) -> None:
        """Raises InputError, which names the `purpose`, unless all members cut clips alike."""
        cuts = dict.fromkeys(_Windows.of(team.spec) for team in self._teams if team.spec)
        if len(cuts) > 1:
            raise InputError(
                f"For {purpose}, an ensemble's members must have the same rate and window. These "
                f"have windows of {listing([str(cut) for cut in cuts])}."
            )

    def _source_for(self, team: Predictor, feed: Feed) -> ClipSource:
        """Returns the clips of the first team's feed, as another team reads them."""
        assert team.spec
        if not isinstance(feed, LoaderFeed) or not isinstance(feed.loader, CoveringLoader):
            raise InputError(
                "The ensemble's members differ in their rates, windows or pooling, so each must "
                "read the clips itself. Give the paths of files."
            )
        loader = feed.loader
        if not loader.pooled or isinstance(loader.clips, Excerpts):
            self.require_same_windows("--per_window and events")
        return ClipSource(loader.clips.read_as(team.spec), pooled=loader.pooled)

    def _note(self, own: StoredPredictor, columns: list[int]) -> None:
        """Keeps what is needed of a member besides its layers."""
        self._steps.append(own.weights_header["step"])
        self._own_thresholds.append(_in_order(own.thresholds(), columns))
        limit = own.most_windows()
        if limit:
            self._batch_limits.append(limit)


def _require_compatible(first: StoredPredictor, other: StoredPredictor) -> None:
    """Raises InputError unless two runs give the same kind of scores, for the same kind of data."""
    if not other.kind:
        raise InputError(
            f"{other.run.place} has a task of its own without a label_kind, so its scores cannot "
            "be averaged in an ensemble."
        )
    cause = None
    if first.kind and first.kind != other.kind:
        cause = f"one is {first.kind.name} and the other {other.kind.name}"
    elif _input_form(first) != _input_form(other):
        cause = f"one takes {_input_form(first)} and the other {_input_form(other)}"
    elif first.gives_frames and _team_key(first.spec) != _team_key(other.spec):
        cause = (
            "detectors must have the same rate, window and frame, and these have windows of "
            f"{_team_key(first.spec)} and of {_team_key(other.spec)}"
        )
    if cause:
        raise InputError(f"{first.run.place} and {other.run.place} make no ensemble: {cause}.")


def _input_form(predictor: StoredPredictor) -> str:
    """Describes what of a run's inputs cannot be changed by resampling and cutting."""
    if not predictor.spec:
        return f"inputs of {predictor.run.description.inputs}"
    return predictor.spec.schema.input_form


def _team_key(spec: DataSpec | None) -> Hashable:
    """Returns what the members of a team have in common. Detectors do not pool."""
    if not spec:
        return None
    return _Windows.of(spec) if spec.frame else (_Windows.of(spec), spec.pooling)


def _input_name(team: Predictor) -> str:
    assert team.spec
    return f"audio_{team.spec.schema.sample_rate}"


def _as_member(
    own: StoredPredictor, class_names: list[str], backbones: dict[Hashable, keras.Layer]
) -> Member:
    """Splits a run's model, and takes its backbone from `backbones` if an equal one is there."""
    columns = [own.class_names.index(name) for name in class_names]
    has_own_forward = type(own.task).forward is not Task.forward  # It expects the whole model.
    if has_own_forward or not own.run.settings or not own.run.settings.backbone:
        return Member(None, own.model, own.task, columns)
    backbone = own.model.get_layer("backbone")
    arrays = [*backbone.get_weights(), *layer_state.capture(backbone).values()]
    config = load_model.layer_config(own.run, "backbone") or {}
    arguments = {name: value for name, value in config["config"].items() if name != "dtype"}
    identity = (config["class_name"], repr(arguments), content_hash(arrays))
    shared = backbones.setdefault(identity, backbone)
    return Member(shared, own.model.get_layer("head"), own.task, columns)


def _gathered(chunks: Iterator[np.ndarray]) -> DiskMatrix:
    first = next(chunks)
    matrix = DiskMatrix(first.shape[1], first.dtype)
    matrix.append(first)
    for chunk in chunks:
        matrix.append(chunk)
    return matrix


def _in_order(own: Thresholds | None, columns: list[int]) -> Thresholds | None:
    """Returns a member's thresholds in the ensemble's order of classes."""
    if not own:
        return None
    decoding = {name: np.take(row, columns).tolist() for name, row in (own.decoding or {}).items()}
    return Thresholds(own.values[columns], own.tuned_on, decoding or None)


def _mean_thresholds(members: Sequence[Thresholds]) -> Thresholds | None:
    """Returns the mean of the members' thresholds, and of detectors' other settings."""
    if not members:
        return None
    decodings = [member.decoding for member in members if member.decoding]
    decoding = {}
    for name in decodings[0] if decodings else ():
        decoding[name] = np.mean([each[name] for each in decodings], axis=0).tolist()
    values = np.mean([member.values for member in members], axis=0)
    tuned_on = {member.tuned_on for member in members}
    return Thresholds(values, tuned_on.pop() if len(tuned_on) == 1 else "", decoding or None)
