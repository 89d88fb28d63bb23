"""The flags of `train` and `find_lr`."""

import dataclasses
import os

from tfloop.cluster.watchdog import DEFAULT_TIMEOUT
from tfloop.data.settings import TASKS, DataSettings
from tfloop.experiment.settings import help_texts
from tfloop.loop.config import TrainerConfig
from tfloop.settings import limits
from tfloop.settings.options import option

BUILT_IN_MODELS = ("small", "ambient", "scene", "large", "attention", "detector", "linear")
_OPTIMIZERS = (
    "adamw",
    "adam",
    "sgd",
    "adadelta",
    "adafactor",
    "adagrad",
    "adamax",
    "ftrl",
    "lamb",
    "lion",
    "muon",
    "nadam",
    "rmsprop",
    "schedule_free_adamw",
)


@dataclasses.dataclass(frozen=True)
class TrainSettings(TrainerConfig, DataSettings):
    """The flags of `train`. `training/defaults.py` decides those that depend on the data."""

    train_files: tuple[str, ...] = option((), help_texts.FILES, required=True, path=True, free=True)
    model_dir: str = option(
        "",
        "The run's folder, as a path or a URL. A run that is there is continued.",
        required=True,
        path=True,
        free=True,
    )
    valid_files: tuple[str, ...] = option(
        (), "The files to validate on, named like train_files.", path=True, free=True
    )
    valid_fraction: float | None = option(
        None, "Hold out this share of train_files for validation, repeatably.", above=0, below=1
    )
    folds: int | None = option(
        None,
        "Cross-validate over this many folds, each a run in model_dir/fold-N.",
        least=2,
        most=1_000_000,
    )
    fold: int | None = option(None, "Train only this one of the folds, counted from 1.", least=1)
    group_key: str | None = option(
        None,
        "The feature whose groups stay whole with folds or valid_fraction, if it is not 'group'; "
        "or 'none'.",
    )
    fold_key: str | None = option(
        None, "The feature with the data's own folds, if it is not 'fold'; or 'none'."
    )
    model: str | None = option(
        None,
        "small, ambient, scene, large, attention or detector; or package.module:function or "
        "file.py:function, which is called as function(input_shape, num_classes). By default "
        "detector for detection, attention for embeddings, ambient for windows over 2 s, else "
        "small. On a backbone it is the head: linear, detector or yours.",
    )
    backbone: str | None = option(
        None,
        "A pretrained model to train on top of: a Hugging Face name, such as "
        "laion/clap-htsat-fused for most sounds or openai/whisper-tiny for speech; a folder; or a "
        ".keras file. It is frozen unless freeze_epochs is given.",
        path=True,
    )
    backbone_revision: str | None = option(
        None, "The backbone's branch, tag or commit on Hugging Face. By default the newest."
    )
    backbone_output: str | None = option(
        None, "Which output of a SavedModel or .keras file is the embedding. Inferred by name."
    )
    backbone_sample_rate: int | None = option(
        None,
        "The rate in Hz of a backbone that does not state it. By default the data's.",
        least=1,
        most=limits.HIGHEST_RATE,
    )
    freeze_epochs: int | None = option(
        None, "Thaw the backbone after this many epochs.", least=0, most=limits.MOST_EPOCHS
    )
    backbone_learning_rate_scale: float = option(
        0.03, "The thawed backbone's multiple of the learning rate.", least=0
    )
    cache_embeddings: bool | None = option(
        None,
        "Whether a frozen backbone embeds each window just once. By default it does, if there is "
        "no gain_db and the embeddings fit in TFLOOP_CACHE_GB.",
    )
    augmented_versions: int | None = option(
        None,
        "With cached embeddings: how many versions of each training window are embedded with the "
        "noise, rooms, speeds, filters and transforms, beside the plain one. By default 4.",
        least=1,
        most=100,
    )
    task: str | None = option(
        None,
        "The kind of problem, inferred from the number of labels per clip. Or file.py:name or "
        "package.module:name, which is called as name(num_classes) and returns a tfloop.Task.",
        choices=TASKS,
        code=True,
    )
    callbacks: tuple[str, ...] = option(
        (),
        "Each file.py:name or package.module:name, called as name() to give a callback.",
        free=True,
    )
    transforms: tuple[str, ...] = option(
        (),
        "Each file.py:name or package.module:name, called as name() to give a "
        "tfloop.data.Transform, which augments the training batches.",
    )
    from_logits: bool = option(True, "False if your model ends in a sigmoid or softmax.")
    spec_augment: bool = option(
        True,
        "Whether the built-in convolutional models mask spectrograms, and the detector shifts and "
        "filters them.",
    )
    init_from: str | None = option(
        None,
        "Start from the best weights of this run, with its model, rate and window. The last layer "
        "starts afresh if the classes differ.",
        path=True,
    )
    teacher: str | None = option(
        None,
        "Also train on the scores of this run, or of this ensemble: a folder of folds, a list or a "
        "glob. The scores are stored, so the run resumes without it.",
        path=True,
    )
    unlabeled_files: tuple[str, ...] = option(
        (),
        "More recordings or TFRecords to train on, which the teacher labels: files, folders or "
        "globs.",
        path=True,
        free=True,
    )
    teacher_weight: float = option(
        0.5,
        "The share of the teacher's scores in the target of a clip that has true labels.",
        least=0,
        most=1,
    )
    epochs: int | None = option(
        None,
        "How many epochs the run has in all. By default at least 20, and more for small sets.",
        least=1,
        most=limits.MOST_EPOCHS,
        free=True,
    )
    steps_per_epoch: int | None = option(
        None,
        "The steps in an epoch. By default one pass over the data.",
        least=1,
        most=limits.MOST_EPOCH_STEPS,
    )
    batch_size: int | None = option(
        None,
        "The examples in a batch, over all replicas. By default 32 to 128, by the data's size. "
        "A detector's default may be smaller.",
        least=1,
        most=limits.LARGEST_BATCH,
    )
    optimizer: str = option("adamw", "Which of Keras's optimizers to use.", choices=_OPTIMIZERS)
    learning_rate: float | None = option(
        None,
        "The peak learning rate. By default it follows from the optimizer and the model.",
        above=0,
    )
    momentum: float = option(0.9, "The momentum of sgd.", least=0, below=1)
    weight_decay: float | None = option(
        None,
        "Decoupled weight decay. By default 0.05 for adamw (0.2 with the built-in detector from "
        "scratch), and else 0.",
        least=0,
    )
    schedule: str = option(
        "cosine",
        "How the learning rate changes.",
        choices=("cosine", "constant", "step", "one_cycle", "plateau", "cyclic"),
    )
    min_learning_rate: float | None = option(
        None,
        "The lowest rate of any schedule. For cyclic, by default a tenth of the peak.",
        least=0,
    )
    cycle_epochs: int = option(
        4,
        "The epochs from one low of the cyclic schedule to the next.",
        least=1,
        most=limits.MOST_EPOCHS,
    )
    warmup_steps: int | None = option(
        None,
        "The steps in which the cosine schedule rises to its peak. By default 5% of the run.",
        least=0,
    )
    decay_epochs: int = option(
        10,
        "For step: epochs between cuts. For plateau: validations without a new best.",
        least=1,
        most=limits.MOST_EPOCHS,
    )
    decay_factor: float = option(
        0.1, "What each cut of the step or plateau schedule leaves of the rate.", above=0, below=1
    )
    loss: str = option(
        "cross_entropy",
        "The loss of classes. focal turns from easy labels to hard ones, and asymmetric does so "
        "for the negatives of a binary, multilabel or detection task.",
        choices=("cross_entropy", "focal", "asymmetric"),
    )
    label_smoothing: float = option(0.0, "Smooth the labels by this much.", least=0, below=1)
    class_weights: tuple[str, ...] = option(
        (),
        "Weights on the loss of each class's positives: one per class, one for all, or 'balanced'.",
    )
    precision: str = option(
        "float32",
        "float16 and bfloat16 are mixed: weights, loss and metrics stay float32.",
        choices=("float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"),
    )
    tf32: bool = option(
        True,
        "Whether GPUs from Ampere on may round the inputs of float32 matrix products and "
        "convolutions to TF32, which is faster and has 10 bits of precision.",
        free=True,
    )
    seed: int = option(0, "Seeds weights, order and augmentation.", least=0, below=2**32)
    monitor: str | None = option(
        None,
        "What picks the best weights: val_loss for multiclass or regression, else val_auc_pr.",
    )
    best_from_epoch: int | None = option(  # type: ignore[assignment]
        None,
        "The first epoch whose weights may stay the best. By default 1, but for ambient with under "
        "100 validation clips the first of the run's last quarter.",
        least=1,
    )
    patience: int | None = option(
        None, "Stop after this many validations without a new best.", least=1, free=True
    )
    max_false_alarms_per_hour: float | None = option(None, help_texts.FALSE_ALARMS, least=0)
    auc_capacity: int | None = option(
        None,
        "How many validation clips get exact AUCs. The default fills 256 MiB.",
        least=1,
        most=limits.MOST_EXACT_AUC_EXAMPLES,
        free=True,
    )
    cpu_replicas: int | None = option(
        None, help_texts.CPU_REPLICAS, least=1, most=limits.MOST_CPU_REPLICAS, free=True
    )
    nccl: bool = option(True, "Whether GPUs sum their gradients by NCCL.", free=True)
    worker_timeout: float = option(
        DEFAULT_TIMEOUT,
        "Seconds that a worker waits for the others before it exits 1.",
        above=0,
        free=True,
    )
    tensorboard: bool = option(True, "Write event files to model_dir/tensorboard.", free=True)
    mlflow_uri: str | None = option(
        None, "Log to this MLflow server. By default MLFLOW_TRACKING_URI, if set.", free=True
    )
    mlflow_experiment: str | None = option(
        None, "The MLflow experiment to log to. By default MLFLOW_EXPERIMENT_NAME.", free=True
    )
    profile_steps: tuple[int, ...] = option(
        (), "FIRST,LAST: capture a profiler trace of these steps.", least=1, free=True
    )
    verbose: bool = option(True, "If false, only warnings and errors are printed.", free=True)

    @property
    def wants_mlflow(self) -> bool:
        """Whether the flags or the environment name an MLflow server."""
        return bool(self.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI"))


@dataclasses.dataclass(frozen=True)
class FindLrSettings(TrainSettings):
    """The flags of `find_lr`."""

    model_dir: str = option("", "Not used: nothing is written there.", path=True)
    rate_range: tuple[float, ...] = option((1e-6, 10.0), "LOW,HIGH: the rates to try.", least=1e-30)
    range_steps: int = option(
        200, "The steps from the lowest rate to the highest.", least=30, most=100_000
    )
    report: str = option(
        "find_lr.html", "The HTML file to write the plot to.", path=True, output=True
    )
