"""The start of `train` and `find_lr`: all that can be settled before TensorFlow is loaded.

So a bad flag, a folder that another job holds, or a run that is done is reported at once.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator

from tfloop.cluster import signals
from tfloop.cluster.environment import described_cluster
from tfloop.data import paths
from tfloop.errors import InputError, log
from tfloop.experiment import outputs, user_code
from tfloop.experiment.settings import FindLrSettings, TrainSettings
from tfloop.experiment.stored import completion, stored_code, stored_flags
from tfloop.experiment.stored.stored_ensemble import open_runs
from tfloop.experiment.stored.stored_run import StoredRun
from tfloop.experiment.training import checks, cross_validation
from tfloop.experiment.training.backbone import flag_checks
from tfloop.experiment.training.folds.callback_reset import CallbackReset
from tfloop.experiment.training.request import TrainingRequest
from tfloop.experiment.user_code import Objects
from tfloop.run_dir import resuming
from tfloop.run_dir.folder import RunFolder
from tfloop.util import console, startup


def train(given: TrainSettings, objects: Objects) -> str:
    """Trains or continues a run, and returns its folder. With folds, that is the last one's."""
    with _as_worker(given) as is_chief:
        if not given.folds:
            _train_one_run(given, objects, is_chief)
            return given.model_dir
        earlier = _run_to_start_from(given, RunFolder(given.model_dir))
        checks.check(flag_checks.with_backbone_of(earlier, given))
        callbacks = CallbackReset(objects.callbacks)

        def train_fold(settings: TrainSettings, on_start: Callable[[], None]) -> None:
            callbacks.reset()
            _train_one_run(settings, objects, is_chief, on_start)

        return cross_validation.run(given, train_fold, is_chief)


def find_rate(given: FindLrSettings) -> float | None:
    """Runs the learning-rate range test, and returns the suggested rate on the chief, else None."""
    if len(given.rate_range) != 2 or given.rate_range[0] >= given.rate_range[1]:
        raise InputError("--rate_range takes LOW,HIGH.")
    with _as_worker(given):
        earlier = _run_to_start_from(given, folder=None)
        settings = stored_flags.with_absolute_paths(flag_checks.with_backbone_of(earlier, given))
        checks.check(settings)
        outputs.check_file("report", given.report, outputs.HTML, outputs.inputs_of(settings))
        _require_teacher(settings)
        request = TrainingRequest(
            settings,
            *_find_files(settings),
            earlier=earlier,
            unlabeled_files=_find_sounds(settings).get("unlabeled_files", ()),
        )
        _announce_code(request)
        startup.load_tensorflow()
        from tfloop.experiment.training import rate_finder

        return rate_finder.run(request, given.rate_range, given.range_steps, given.report)


@contextlib.contextmanager
def _as_worker(settings: TrainSettings) -> Iterator[bool]:
    """Yields whether this process is the chief. Inside the block, only the chief prints or warns.

    A stop signal raises Interrupted at once there, until the training code starts to defer signals.
    """
    with signals.immediate(), contextlib.ExitStack() as stack:
        cluster = described_cluster()
        is_chief = cluster is None or cluster.is_chief
        stack.enter_context(console.verbosity(is_chief and settings.verbose))
        stack.callback(log.setLevel, log.level)
        if not is_chief:
            log.setLevel(logging.ERROR)
        elif not settings.verbose:
            log.setLevel(max(log.getEffectiveLevel(), logging.WARNING))
        yield is_chief


@startup.job()
def _train_one_run(
    given: TrainSettings,
    objects: Objects,
    is_chief: bool,
    on_start: Callable[[], None] | None = None,
) -> None:
    folder = RunFolder(given.model_dir)
    earlier = _run_to_start_from(given, folder)
    given = flag_checks.with_backbone_of(earlier, given)
    checks.check(given)
    settings = stored_flags.with_absolute_paths(given)
    if is_chief and folder.exists():
        with folder.claimed():  # Refuses a second job now, and not after loading the data.
            pass
    resumed = _run_to_resume(folder)
    if resumed:
        settings = resuming.continued_flags(settings, resumed.settings)
        stored_code.warn_of_edits(resumed, settings)
    else:
        _require_teacher(settings)
    train_files, valid_files = _find_files(given)
    sounds = _find_sounds(settings)
    data_version = completion.data_version(train_files, valid_files, *sounds.values())

    # Only the loop can tell whether Python objects are those that the run had.
    if resumed and objects.model is None and objects.task is None and not objects.transforms:
        message = completion.message_if_done(folder, settings, data_version)
        lacks_results = (
            settings.folds and not (folder.path / cross_validation.METRICS_FILE).exists()
        )
        if message and not lacks_results:
            console.say(message)
            return
    request = TrainingRequest(
        settings,
        train_files,
        valid_files,
        resumed=resumed,
        earlier=earlier,
        objects=objects,
        on_start=on_start,
        unlabeled_files=sounds.get("unlabeled_files", ()),
    )
    for warning in checks.warnings(request):
        log.warning(warning)
    _announce_code(request)
    startup.load_tensorflow()
    from tfloop.experiment.training import job

    job.run(request, data_version)


def _announce_code(request: TrainingRequest) -> None:
    """Says which code the job will run because stored flags name it: a run's, or the folds'."""
    settings = request.settings
    earlier = request.earlier
    if earlier and earlier.settings and not settings.model:
        for code in user_code.named_in(earlier.settings):
            if code.flag == "model":
                stored_code.announce(code, earlier.place, expected=True)

    place = request.resumed.place if request.resumed else None
    stored = request.resumed.settings if request.resumed else None
    if settings.fold:
        parent = os.path.dirname(settings.model_dir)
        place = parent
        stored = stored or stored_flags.read_for_folds(parent)
    if not place or not stored:
        return
    skips_model = request.resumed and stored_code.resumes_without_model_code(request.resumed)
    for code in user_code.named_in(settings):
        is_given_as_object = code.flag in ("model", "task") and getattr(request.objects, code.flag)
        is_skipped = is_given_as_object or (code.flag == "model" and skips_model)
        if not is_skipped and code in user_code.named_in(stored):
            stored_code.announce(code, place, expected=True)


def _run_to_start_from(given: TrainSettings, folder: RunFolder | None) -> StoredRun | None:
    """Opens the `--init_from` run. Returns None if there is none or `folder` has a checkpoint."""
    if not given.init_from or (folder and folder.checkpoints.paths()):
        return None
    return StoredRun.at(given.init_from, "--init_from")


def _require_teacher(settings: TrainSettings) -> None:
    """Raises InputError if `--teacher` is set, but names no run or ensemble."""
    if settings.teacher:
        open_runs(settings.teacher, "--teacher")


def _run_to_resume(folder: RunFolder) -> StoredRun | None:
    """Returns the run in `folder`, or None if it has no checkpoint yet."""
    if not folder.checkpoints.paths():
        return None
    run = StoredRun(folder)
    if not run.settings:
        raise InputError(
            f"{folder.place} has no flags.cfg, so it was trained from Python. Continue it there, "
            "or use another --model_dir, with --init_from to start from its weights."
        )
    return run


def _find_files(settings: TrainSettings) -> tuple[list[str], list[str]]:
    """Returns the training files and the validation files."""
    train_files = _expand(settings.train_files, "--train_files")
    valid_files = []
    if settings.valid_files:
        valid_files = _expand(settings.valid_files, "--valid_files")
    if settings.folds:
        return cross_validation.with_prepared_validation(train_files, valid_files)
    return train_files, valid_files


def _find_sounds(settings: TrainSettings) -> dict[str, list[str]]:
    """Returns the files of each flag that is set and names audio without labels, by its name."""
    files_by_flag = {}
    for flag in ("noise_files", "room_files", "unlabeled_files"):
        patterns = getattr(settings, flag)
        if patterns:
            files_by_flag[flag] = paths.expand(
                patterns, f"--{flag}", paths.recordings_or_records_among
            )
    return files_by_flag


def _expand(patterns: tuple[str, ...], flag: str) -> list[str]:
    """Returns the files that `patterns` match. Raises InputError for `prepare`'s whole folder."""
    config = paths.prepared_config(patterns)
    if config:
        folder = os.path.dirname(config)
        raise InputError(f"{flag}: {folder} holds all splits at once. Use --flagfile={config}.")
    return paths.expand(patterns, flag)
