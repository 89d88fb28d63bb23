"""A character-level transformer for transliteration, from two parallel text files.

    python examples/transliteration.py --source=latin.txt --target=cyrillic.txt --model_dir=runs/tr

Line N of one file is a word, and line N of the other its spelling. Without files, the words are
synthetic. Training runs until Ctrl-C unless --epochs is given; the same command continues it.
"""

import argparse
import collections
import json
import math
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import tfloop

PAD, START, END, UNKNOWN = range(4)
WIDTH, HEADS, LONGEST, BATCH = 64, 4, 64, 32


def synthesize(count):
    random = np.random.default_rng(0)
    consonants = dict(
        zip(["b", "d", "k", "l", "m", "n", "p", "r", "s", "t", "sh", "ch", "zh"], "бдклмнпрстшчж")
    )
    vowels = dict(zip(["a", "e", "i", "o", "u", "ya"], "аеиоуя"))
    syllables = [(c + v, consonants[c] + vowels[v]) for c in consonants for v in vowels]
    words = [random.integers(len(syllables), size=random.integers(2, 4)) for _ in range(count)]
    return [tuple("".join(syllables[s][side] for s in word) for side in (0, 1)) for word in words]


def read(source, target):
    sides = [Path(path).read_text(encoding="utf-8-sig").splitlines() for path in (source, target)]
    if len(sides[0]) != len(sides[1]):
        sys.exit(f"{source} has {len(sides[0])} lines, but {target} has {len(sides[1])}.")
    pairs = [(a.strip(), b.strip()) for a, b in zip(*sides)]
    return [pair for pair in pairs if all(0 < len(word) < LONGEST for word in pair)]


def encode(words, vocabulary, before=(), after=()):
    numbers = {character: i for i, character in enumerate(vocabulary)}
    rows = [[*before, *(numbers.get(c, UNKNOWN) for c in word), *after] for word in words]
    return keras.utils.pad_sequences(rows, padding="post", value=PAD)


class Embed(layers.Layer):
    """Characters with their positions."""

    def __init__(self, characters):
        super().__init__()
        self.characters = layers.Embedding(
            characters, WIDTH, embeddings_initializer="random_normal"
        )
        angles = np.arange(LONGEST)[:, None] / 100 ** np.linspace(0, 1, WIDTH // 2)
        self.positions = np.concatenate([np.sin(angles), np.cos(angles)], 1).astype("float32")

    def call(self, tokens):
        return 16 * self.characters(tokens) + tf.constant(self.positions)[: tf.shape(tokens)[1]]


def build_model(source_size, target_size):
    def attend(x, memory=None, **masks):
        query = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(HEADS, WIDTH // HEADS)
        return x + attention(query, query if memory is None else memory, **masks)

    def feed_forward(x):
        hidden = layers.Dense(2 * WIDTH, activation="relu")(layers.LayerNormalization()(x))
        return x + layers.Dense(WIDTH)(hidden)

    source, target = (keras.Input([None], dtype="int32") for _ in range(2))
    real = ops.expand_dims(ops.not_equal(source, PAD), 1)
    memory = feed_forward(attend(Embed(source_size)(source), attention_mask=real))
    # Padding comes last, so the causal mask hides it from every real character too.
    x = attend(Embed(target_size)(target), use_causal_mask=True)
    x = feed_forward(attend(x, layers.LayerNormalization()(memory), attention_mask=real))
    return keras.Model((source, target), layers.Dense(target_size)(layers.LayerNormalization()(x)))


class Speller:
    """Greedy decoding, with whatever weights the model holds."""

    def __init__(self, model, vocabularies):
        self.vocabularies = vocabularies
        words = tf.TensorSpec([None, None], tf.int32)
        self.next = tf.function(lambda a, b: model((a, b))[:, -1], input_signature=[words, words])

    def __call__(self, words):
        source = encode(words, self.vocabularies[0], after=[END])
        target = np.full((len(words), 1), START, "int32")
        while (
            target.shape[1] < min(LONGEST, 3 * source.shape[1]) and not (target == END).any(1).all()
        ):
            target = np.c_[target, np.argmax(self.next(source, target), 1).astype("int32")]
        rows = [row[1 : [*row, END].index(END)] for row in target.tolist()]
        return ["".join(self.vocabularies[1][token] for token in row) for row in rows]


def bleu(guesses, truths):
    """Corpus BLEU over characters, up to 4-grams."""
    log_precision = 0.0
    for n in range(1, 5):
        grams = [
            [
                collections.Counter(word[i : i + n] for i in range(len(word) - n + 1))
                for word in side
            ]
            for side in (guesses, truths)
        ]
        matches = sum((guess & truth).total() for guess, truth in zip(*grams))
        if not matches:
            return 0.0
        log_precision += math.log(matches / sum(guess.total() for guess in grams[0])) / 4
    brevity = min(0, 1 - sum(map(len, truths)) / sum(map(len, guesses)))
    return math.exp(log_precision + brevity)


class Bleu(tfloop.Callback):
    """A figure from the host. It is logged everywhere, and --monitor=val_bleu selects by it."""

    def __init__(self, spell, pairs):
        self.spell, (self.words, self.truths) = spell, zip(*pairs)

    def on_validation(self, trainer):
        return {"bleu": bleu(self.spell(self.words), self.truths)}


class LogLine(tfloop.Callback):
    def on_record(self, trainer, record):
        line = (
            "epoch {epoch:3} | step {step:5} | lr {learning_rate:.4f} | ms/batch {ms_per_step:5.1f}"
            " | loss {loss:.3f} | ppl {perplexity:.2f}"
        )
        if record["event"] == "epoch":
            line += " | valid loss {val_loss:.3f} | valid bleu {val_bleu:.3f}"
        if trainer.is_chief:
            print(line.format(**record), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source")
    parser.add_argument("--target")
    parser.add_argument("--model_dir", type=Path, default=Path("runs/transliteration"))
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--learning_rate", type=float, default=0.2)
    parser.add_argument("--decay_epochs", type=int, default=3, help="epochs between halvings")
    parser.add_argument(
        "--keep_every", type=int, default=5, help="keep every Nth epoch's checkpoint"
    )
    parser.add_argument("--monitor", default="val_loss")
    args = parser.parse_args()
    if bool(args.source) != bool(args.target):
        parser.error("give both --source and --target, or neither")

    strategy = tfloop.make_strategy()
    keras.utils.set_random_seed(0)
    pairs = list(dict(read(args.source, args.target) if args.source else synthesize(4000)).items())
    pairs = [pairs[i] for i in np.random.default_rng(0).permutation(len(pairs))]
    held = min(max(len(pairs) // 10, 1), 1000)
    test, valid, train = pairs[:held], pairs[held : 2 * held], pairs[2 * held :]

    saved = args.model_dir / "vocabularies.json"
    vocabularies = [["", "", "", "?", *sorted(set("".join(side)))] for side in zip(*train)]
    if saved.exists():
        vocabularies = json.loads(saved.read_text())

    def arrays(pairs):
        words, spellings = zip(*pairs)
        target = encode(spellings, vocabularies[1], [START], [END])
        return (encode(words, vocabularies[0], after=[END]), target[:, :-1]), target[:, 1:]

    steps = args.decay_epochs * math.ceil(len(train) / BATCH)
    with strategy.scope():
        model = build_model(*map(len, vocabularies))
        spell = Speller(model, vocabularies)
        trainer = tfloop.Trainer(
            model,
            keras.optimizers.SGD(tfloop.schedules.step_decay(args.learning_rate, steps, 0.5), 0.9),
            tfloop.TokenPrediction(PAD),
            model_dir=args.model_dir,
            clip_norm=0.5,
            keep_every_epochs=args.keep_every,
            monitor=args.monitor,
            callbacks=[Bleu(spell, valid), LogLine()],
            verbose=0,
        )
    if trainer.is_chief and not saved.exists():
        args.model_dir.mkdir(parents=True, exist_ok=True)
        saved.write_text(json.dumps(vocabularies))
    try:
        trainer.fit(arrays(train), arrays(valid), epochs=args.epochs, batch_size=BATCH)
    except tfloop.Interrupted as stop:
        print(stop)

    tfloop.load_model(args.model_dir, model=model)
    words, truths = zip(*test)
    right = np.mean([guess == truth for guess, truth in zip(spell(words), truths)])
    print(f"Held-out words right: {right:.3f} of {len(test)}")


if __name__ == "__main__":
    main()
