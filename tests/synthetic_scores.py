"""Made-up scores, and scikit-learn's metrics for them."""

import numpy as np
from sklearn import metrics

from tfloop.analysis.scores import Scores

TASKS = ["binary", "multilabel", "multiclass"]


def wrap(task, labels, probabilities, names=None):
    labels = np.asarray(labels, bool)
    names = names or [f"class{index}" for index in range(labels.shape[1])]
    ids = [f"clip{index}" for index in range(len(labels))]
    return Scores(task, names, ids, labels, np.asarray(probabilities, float))


def draw(task, clips=120, classes=5, seed=0, share=0.2, decimals=1, names=None):
    """Scores that are often right and, being rounded, often tied."""
    rng = np.random.default_rng(seed)
    if task == "multiclass":
        labels = np.eye(classes, dtype=bool)[rng.integers(classes, size=clips)]
    else:
        labels = rng.random((clips, 1 if task == "binary" else classes)) < share
    logits = rng.normal(size=labels.shape) + 1.5 * labels - 1
    return wrap(task, labels, np.round(1 / (1 + np.exp(-logits)), decimals), names)


def oracle(task, labels, scores):
    defined = [(y, p) for y, p in zip(labels.T, scores.T) if 0 < y.sum() < len(y)]
    figures = {
        "auc_roc": np.mean([metrics.roc_auc_score(*pair) for pair in defined]),
        "auc_pr": np.mean([metrics.average_precision_score(*pair) for pair in defined]),
    }
    if task == "multilabel":
        occur = np.flatnonzero(labels.any(axis=0))
        f1 = metrics.f1_score(labels, scores > 0.5, labels=occur, average="macro")
        return {**figures, "f1": f1}
    if task == "binary":
        pair, average = (labels[:, 0], scores[:, 0] > 0.5), "binary"
    else:
        pair, average = (labels.argmax(axis=1), scores.argmax(axis=1)), "macro"
    f1 = metrics.f1_score(*pair, labels=np.unique(pair[0]), average=average)
    return {**figures, "f1": f1, "accuracy": metrics.accuracy_score(*pair)}
