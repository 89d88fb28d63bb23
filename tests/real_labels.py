"""Three heads with partly known labels. As a script, it prints their metrics on one worker."""

import json

import keras
import numpy as np

import tfloop

WIDTHS = {"tags": 4, "kind": 3, "tempo": 2}


def data(rows=101):
    """Returns inputs, and noisy labels that follow them, of which 30% are unknown."""
    random = np.random.default_rng(0)
    x = {name: random.normal(size=(rows, width)).astype("f") for name, width in WIDTHS.items()}
    noisy = {name: inputs + random.normal(size=inputs.shape) for name, inputs in x.items()}
    y = {
        "tags": (noisy["tags"] > 0.5) * 1.0,
        "kind": noisy["kind"].argmax(1),
        "tempo": noisy["tempo"],
    }
    offsets = [1e6, -3]
    x["tempo"] = np.float32(x["tempo"] + offsets)
    y["tempo"] = np.float32(y["tempo"] + offsets)
    for name, mark in (("tags", -1), ("kind", -1), ("tempo", np.nan)):
        y[name][random.random(y[name].shape) < 0.3] = mark
    return x, y


def task():
    heads = {
        "tags": tfloop.MultiLabel(4, ignore_label=-1),
        "kind": tfloop.MultiClass(3, ignore_label=-1),
        "tempo": tfloop.Regression(2, ignore_label=np.nan),
    }
    return tfloop.MultiTask(heads, loss_weights={"tempo": 0.5})


def model():
    """Returns a model whose outputs equal its inputs until it is trained."""
    inputs = {name: keras.Input([width], name=name) for name, width in WIDTHS.items()}
    same = {
        name: keras.layers.Dense(n, kernel_initializer="identity") for name, n in WIDTHS.items()
    }
    return keras.Model(inputs, {name: same[name](inputs[name]) for name in WIDTHS})


def epoch_metrics(strategy):
    """Returns the metrics of an epoch of training that changes nothing, and of its validation."""
    with strategy.scope():
        trainer = tfloop.Trainer(model(), keras.optimizers.SGD(0.0), task(), verbose=0)
    return trainer.fit(data(), data(), batch_size=10)[0]


if __name__ == "__main__":
    print(json.dumps(epoch_metrics(tfloop.make_strategy())))
