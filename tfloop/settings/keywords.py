"""The flags as typed keywords, so that an editor completes them and a type checker checks them.

`make docs` writes this file from the settings classes. docs/flags.md says what each one means.
"""

import os
from collections.abc import Callable, Iterable
from typing import TypedDict

StrPath = str | os.PathLike[str]


class TrainKeywords(TypedDict, total=False):
    """The keywords of `Run.train`."""

    skip_damaged: bool | None
    max_record_mb: int | None
    audio_key: str | None
    audio_format: str | None
    pcm_bits: int | None
    sample_rate: int | None
    feature_shape: Iterable[int] | int | None
    feature_axes: str | None
    frame_rate: float | None
    label_key: str | None
    label_format: str | None
    ignore_label: str | float | None
    mask_key: str | None
    id_key: str | None
    task: object | None
    num_classes: int | None
    class_names: Iterable[StrPath] | StrPath | None
    keep_labels: Iterable[str | float] | str | float | None
    top_labels: int | None
    merge_labels: Iterable[str | float] | str | float | None
    drop_unlabeled: bool | None
    window_seconds: float | None
    frame_seconds: float | None
    pooling: str | None
    mixup: float | None
    gain_db: float | None
    noise_files: Iterable[StrPath] | StrPath | None
    noise_snr_db: Iterable[float] | float | None
    noise_share: float | None
    reverb: bool | None
    room_files: Iterable[StrPath] | StrPath | None
    speed_change: float | None
    tempo_change: float | None
    overlay: float | None
    filter_db: float | None
    balance: bool | None
    log_interval: int | None
    clip_norm: float | None
    accum_steps: int | None
    ema_decay: float | None
    jit_compile: bool | None
    valid_interval: int | None
    checkpoint_interval: int | None
    checkpoint_minutes: float | None
    keep_checkpoints: int | None
    keep_every_epochs: int | None
    monitor: str | None
    best_from_epoch: int | None
    patience: int | None
    min_delta: float | None
    replica_invariant: bool | None
    seed: int | None
    train_files: Iterable[StrPath] | StrPath | None
    model_dir: StrPath | None
    valid_files: Iterable[StrPath] | StrPath | None
    valid_fraction: float | None
    folds: int | None
    fold: int | None
    group_key: str | None
    fold_key: str | None
    model: str | Callable[..., object] | None
    backbone: StrPath | None
    backbone_revision: str | None
    backbone_output: str | None
    backbone_sample_rate: int | None
    freeze_epochs: int | None
    backbone_learning_rate_scale: float | None
    cache_embeddings: bool | None
    augmented_versions: int | None
    transforms: Iterable[object] | str | None
    from_logits: bool | None
    spec_augment: bool | None
    init_from: StrPath | None
    teacher: object | None
    unlabeled_files: Iterable[StrPath] | StrPath | None
    teacher_weight: float | None
    epochs: int | None
    steps_per_epoch: int | None
    batch_size: int | None
    optimizer: str | None
    learning_rate: float | None
    momentum: float | None
    weight_decay: float | None
    schedule: str | None
    min_learning_rate: float | None
    cycle_epochs: int | None
    warmup_steps: int | None
    decay_epochs: int | None
    decay_factor: float | None
    loss: str | None
    label_smoothing: float | None
    class_weights: Iterable[str | float] | str | float | None
    precision: str | None
    tf32: bool | None
    max_false_alarms_per_hour: float | None
    auc_capacity: int | None
    cpu_replicas: int | None
    nccl: bool | None
    worker_timeout: float | None
    tensorboard: bool | None
    mlflow_uri: str | None
    mlflow_experiment: str | None
    profile_steps: Iterable[int] | int | None
    verbose: bool | None


class EvaluateKeywords(TypedDict, total=False):
    """The keywords of `Run.evaluate`."""

    skip_damaged: bool | None
    max_record_mb: int | None
    weights: str | None
    batch_size: int | None
    cpu_replicas: int | None
    threshold: float | None
    hop_seconds: float | None
    min_event_seconds: float | None
    max_gap_seconds: float | None
    label_key: str | None
    mask_key: str | None
    json: bool | None
    resamples: int | None
    tune_thresholds: bool | None
    max_false_alarms_per_hour: float | None
    collar_seconds: float | None
    per_class: StrPath | None
    report: StrPath | None
    flagfile: StrPath | None


class PredictKeywords(TypedDict, total=False):
    """The keywords of `Run.predict`."""

    skip_damaged: bool | None
    max_record_mb: int | None
    weights: str | None
    batch_size: int | None
    cpu_replicas: int | None
    threshold: float | None
    hop_seconds: float | None
    min_event_seconds: float | None
    max_gap_seconds: float | None
    output: StrPath | None
    top_k: int | None
    thresholded: bool | None
    with_labels: bool | None
    embeddings: bool | None
    per_window: bool | None
    events: str | None
    flagfile: StrPath | None


class ExportKeywords(TypedDict, total=False):
    """The keywords of `Run.export`."""

    weights: str | None
    format: str | None
    per_window: bool | None
    quantize: str | None
    calibration_files: Iterable[StrPath] | StrPath | None
    flagfile: StrPath | None


class PrepareKeywords(TypedDict, total=False):
    """The keywords of `prepare_data`."""

    audio_dir: StrPath | None
    manifest: Iterable[StrPath] | StrPath | None
    encoding: str | None
    path_column: str | None
    label_column: Iterable[str | float] | str | float | None
    label_separator: str | None
    regression: bool | None
    soft_labels: bool | None
    fold_column: str | None
    split_column: str | None
    valid_values: Iterable[str | float] | str | float | None
    test_values: Iterable[str | float] | str | float | None
    group_column: str | None
    start_column: str | None
    end_column: str | None
    negatives: bool | None
    negative_seconds: float | None
    negative_label: str | None
    output_dir: StrPath | None
    detection: bool | None
    sample_rate: int | None
    valid_fraction: float | None
    seed: int | None
    skip_damaged: bool | None
    overwrite: bool | None
    workers: int | None
    verbose: bool | None
    flagfile: StrPath | None


class DataKeywords(TypedDict, total=False):
    """The keywords of `TFRecords`."""

    skip_damaged: bool
    max_record_mb: int
    audio_key: str | None
    audio_format: str | None
    pcm_bits: int
    sample_rate: int | None
    feature_shape: Iterable[int] | int
    feature_axes: str | None
    frame_rate: float | None
    label_key: str | None
    label_format: str | None
    ignore_label: str | float | None
    mask_key: str | None
    id_key: str | None
    task: str | None
    num_classes: int | None
    class_names: Iterable[StrPath] | StrPath
    keep_labels: Iterable[str | float] | str | float
    top_labels: int | None
    merge_labels: Iterable[str | float] | str | float
    drop_unlabeled: bool
    window_seconds: float | None
    frame_seconds: float | None
    pooling: str
    mixup: float | None
    gain_db: float | None
    noise_files: Iterable[StrPath] | StrPath
    noise_snr_db: Iterable[float] | float
    noise_share: float
    reverb: bool
    room_files: Iterable[StrPath] | StrPath
    speed_change: float
    tempo_change: float | None
    overlay: float | None
    filter_db: float
    balance: bool


class TrainerKeywords(TypedDict, total=False):
    """The keywords of `Trainer`."""

    log_interval: int
    clip_norm: float | None
    accum_steps: int
    ema_decay: float | None
    jit_compile: bool | None
    valid_interval: int | None
    checkpoint_interval: int | None
    checkpoint_minutes: float
    keep_checkpoints: int
    keep_every_epochs: int | None
    monitor: str | None
    best_from_epoch: int
    patience: int | None
    min_delta: float
    replica_invariant: bool
