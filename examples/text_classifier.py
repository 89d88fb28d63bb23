"""A text classifier that keeps its best weights by validation F1, counted on the devices.

    python examples/text_classifier.py --train=train.tsv --valid=valid.tsv --model_dir=runs/text

Each line of a file is a label, a tab and a text. Without files, the texts are synthetic.
"""

import argparse
import json
from pathlib import Path

import keras
import numpy as np

import tfloop


def read(path):
    lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    return [line.split("\t", 1) for line in lines if line.strip()]


def synthesize(count, seed):
    random = np.random.default_rng(seed)
    topics = {"sport": "goal match group", "food": "soup bread salt", "music": "chord drum song"}
    filler = ["the", "a", "was", "very", "and", "today", "our", "new"]
    rows = []
    for label in random.choice(list(topics), count):
        words = [
            *random.choice(filler, random.integers(3, 9)),
            random.choice(topics[label].split()),
        ]
        rows.append((str(label), " ".join(random.permutation(words))))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train")
    parser.add_argument("--valid")
    parser.add_argument("--model_dir", default="runs/text")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    if bool(args.train) != bool(args.valid):
        parser.error("give both --train and --valid, or neither")

    strategy = tfloop.make_strategy()
    train = read(args.train) if args.train else synthesize(600, seed=0)
    valid = read(args.valid) if args.valid else synthesize(150, seed=1)
    classes = sorted({label for label, _ in train + valid})
    vectorize = keras.layers.TextVectorization(max_tokens=20_000, output_sequence_length=64)
    vectorize.adapt([text for _, text in train])

    def arrays(rows):
        labels, texts = zip(*rows)
        return vectorize(list(texts)).numpy(), np.array([classes.index(label) for label in labels])

    with strategy.scope():
        model = keras.Sequential(
            [
                keras.layers.Embedding(vectorize.vocabulary_size(), 32),
                keras.layers.Conv1D(64, 3, padding="same", activation="relu"),
                keras.layers.GlobalMaxPooling1D(),
                keras.layers.Dense(len(classes)),
            ]
        )
        trainer = tfloop.Trainer(
            model,
            keras.optimizers.Adam(3e-3),
            tfloop.MultiClass(len(classes)),
            model_dir=args.model_dir,
            monitor="val_f1",
            patience=2,
        )
    history = trainer.fit(arrays(train), arrays(valid), epochs=args.epochs, batch_size=32)
    if trainer.is_chief:
        words = {"classes": classes, "vocabulary": vectorize.get_vocabulary()}
        (trainer.model_dir / "vocabulary.json").write_text(json.dumps(words))
        print(f"Best validation F1: {max(row['val_f1'] for row in history):.3f}")


if __name__ == "__main__":
    main()
