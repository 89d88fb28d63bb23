"""How often the 95% intervals of `compare` hold the true difference, on synthetic scores.

python benchmarks/intervals.py

A clip has three tags. A run's score is its skill times the label, plus noise that all runs share
for that clip, plus noise of its own. The skill varies from seed to seed by `luck`. The truth is the
mean difference over many such test sets and seeds.
"""

import numpy as np

from tfloop.analysis import comparison, evaluation
from tfloop.analysis.scores import Scores

CLIPS, SKILLS = 300, (1.2, 1.5)


def sides(seeds, luck, random):
    truth, shared = random.random((CLIPS, 3)) < 0.3, random.normal(0, 0.8, (CLIPS, 3))

    def run(skill):
        logits = random.normal(skill, luck) * truth + shared + random.normal(-0.8, 0.6, truth.shape)
        return Scores("multilabel", list("abc"), [""] * CLIPS, truth, 1 / (1 + np.exp(-logits)))

    return [[run(skill) for _ in range(count)] for skill, count in zip(SKILLS, seeds)]


def coverage(seeds, luck, trials, resamples):
    random, names = np.random.default_rng(0), ("auc_roc", "auc_pr", "f1")
    pairs = (sides((1, 1), luck, random) for _ in range(5 * trials))
    figures = [[evaluation.evaluate(run, resamples=0).metrics for (run,) in pair] for pair in pairs]
    truth = {name: np.mean([b[name] - a[name] for a, b in figures]) for name in names}
    found = [
        comparison.compare(*sides(seeds, luck, random), resamples).metrics for _ in range(trials)
    ]
    return {n: np.mean([f[n].low <= truth[n] <= f[n].high for f in found]) for n in names}


if __name__ == "__main__":
    for seeds, luck in [((1, 1), 0), ((3, 3), 0.15), ((5, 5), 0.15), ((5, 5), 0), ((1, 5), 0.15)]:
        shares = " | ".join(f"{100 * s:.1f}" for s in coverage(seeds, luck, 2000, 200).values())
        print(f"| {seeds[0]} and {seeds[1]} | {luck} | {shares} |", flush=True)
