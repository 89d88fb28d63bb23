"""The summary that a training job begins with: its devices, data, model and plan."""

from tfloop.cluster import gpus
from tfloop.cluster.replica_group import ReplicaGroup
from tfloop.data.settings import DataSettings
from tfloop.experiment import data_summary
from tfloop.experiment.detection import training as detection
from tfloop.experiment.settings import TrainSettings
from tfloop.experiment.training.defaults import ResolvedSettings
from tfloop.experiment.training.request import TrainingRequest
from tfloop.experiment.training.training_data import TrainingData


def devices(group: ReplicaGroup, settings: TrainSettings) -> str:
    """Returns text that describes the replicas, how they sum their gradients, and the precision."""
    kind = "GPU" if group.on_gpu else "CPU"
    noun = "replicas" if group.replicas > 1 else "replica"
    text = f"{group.replicas} {kind} {noun}"
    if group.workers > 1:
        text += f" on {group.workers} workers"
    if group.replicas > 1:
        text += f", {group.collective}"
    text += f", {settings.precision}"
    if not settings.tf32:
        text += " without TF32"
    elif group.on_gpu and gpus.uses_tf32():
        text += " with TF32 (--notf32 turns it off)"
    return text


def data_lines(request: TrainingRequest, data: TrainingData) -> dict[str, str]:
    """Returns the summary's lines about the clips, by their headings, such as "Train"."""
    train = data.train
    valid = "none"
    if data.valid:
        valid = data_summary.size(data.valid, len(request.valid_files or request.train_files))
    lines = {
        "Train": data_summary.size(train, len(request.train_files)),
        "Teacher": _teacher(request.settings, data),
        "Valid": valid,
        "Fold": data.fold.summary if data.fold else "",
        "Audio": data_summary.audio(train.spec),
        "Lengths": data_summary.lengths(train),
        "Window": data_summary.window(train.spec),
        "Labels": data_summary.labels(train.spec),
        "Unknown": data_summary.unknown_labels(train),
    }
    if train.spec.frame:
        lines.update(detection.summary_lines(data))
    return lines


def _teacher(settings: TrainSettings, data: TrainingData) -> str:
    """Returns text on what the teacher's scores are used for, or "" if there is no teacher."""
    if not settings.teacher:
        return ""
    text = f"{settings.teacher}, {settings.teacher_weight:.0%} of each labelled clip's target"
    if data.unlabeled:
        text += f"; {sum(map(len, data.unlabeled)):,} more clips are model-labelled by it"
    return text


def plan(settings: ResolvedSettings) -> str:
    """Returns text on how long the run trains, with which optimizer and which augmentation."""
    parts = [
        f"{settings.epochs} epochs of {settings.epoch_steps} steps",
        f"batch {settings.batch_size}",
        f"{settings.optimizer.name} at {settings.schedule.peak:g} ({settings.schedule.name})",
    ]
    if settings.data.mixup:
        parts.append(f"mixup {settings.data.mixup}")
    if settings.data.gain_db:
        parts.append(f"gain {settings.data.gain_db:g} dB")
    parts += _acoustic_changes(settings.data)
    parts += [transform.name for transform in settings.users_transforms]
    if settings.flags.loss != TrainSettings.loss:
        parts.append(f"{settings.flags.loss} loss")
    return ", ".join(parts)


def _acoustic_changes(data: DataSettings) -> list[str]:
    """Returns a phrase for each change of speed, room, microphone and background."""
    phrases = []
    if data.speed_change:
        phrases.append(f"speed {1 - data.speed_change:g} to {1 + data.speed_change:g}")
    if data.tempo_change:
        phrases.append(f"tempo {1 / (1 + data.tempo_change):.2g} to {1 + data.tempo_change:g}")
    if data.overlay:
        phrases.append(f"overlay on {data.overlay:.0%} of the windows")
    if data.reverb or data.room_files:
        phrases.append("measured rooms" if data.room_files else "synthetic rooms")
    if data.filter_db:
        phrases.append(f"filter {data.filter_db:g} dB")
    if data.noise_files:
        ratios = " to ".join(f"{ratio:g}" for ratio in data.noise_snr_db)
        phrases.append(f"noise at an SNR of {ratios} dB in {data.noise_share:.0%} of the windows")
    return phrases


def changed_epochs_note(request: TrainingRequest, settings: ResolvedSettings) -> str:
    """Returns a note if a resumed run's `--epochs` has changed, and otherwise empty text.

    The note says whether the learning rate is affected.
    """
    earlier = request.resumed.settings if request.resumed else None
    if not earlier or earlier.epochs == settings.epochs:
        return ""
    change = f"--epochs was {earlier.epochs} and is now {settings.epochs}."
    schedule = settings.schedule.name
    if schedule not in ("cosine", "one_cycle"):
        return f"{change} The {schedule} learning-rate schedule does not depend on that."
    return (
        f"{change} The {schedule} schedule is laid over the new total, so the learning rate jumps "
        "to its place on that curve."
    )
