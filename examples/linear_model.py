"""A linear model by mini-batch SGD from NumPy arrays, with a task of its own.

    python examples/linear_model.py --x=features.npy --y=targets.npy

Without files, the data is synthetic: y = 2 a - 3 b + 0.5 c + 1, with noise.
"""

import argparse

import keras
import numpy as np

import tfloop


class Regression(tfloop.Task):
    def loss(self, y, outputs):
        return keras.losses.mean_squared_error(y, outputs)

    def make_metrics(self, training):
        return [keras.metrics.MeanAbsoluteError(name="mae")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--x", help="a .npy file, (examples, features)")
    parser.add_argument("--y", help="a .npy file, (examples,)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--learning_rate", type=float, default=0.05)
    args = parser.parse_args()
    if bool(args.x) != bool(args.y):
        parser.error("give both --x and --y, or neither")

    if args.x:  # Mapped, so that the arrays may be larger than memory.
        x, y = np.load(args.x, mmap_mode="r"), np.load(args.y, mmap_mode="r")
    else:
        random = np.random.default_rng(0)
        x = random.normal(size=(2000, 3))
        y = x @ [2, -3, 0.5] + 1 + random.normal(0, 0.01, len(x))

    with tfloop.make_strategy().scope():
        model = keras.Sequential([keras.layers.Dense(1)])
        trainer = tfloop.Trainer(model, keras.optimizers.SGD(args.learning_rate), Regression())
    trainer.fit((x, y), epochs=args.epochs, batch_size=32)
    weights, bias = model.get_weights()
    print("Weights and bias:", *(f"{value:.3f}" for value in [*weights[:, 0], *bias]))


if __name__ == "__main__":
    main()
