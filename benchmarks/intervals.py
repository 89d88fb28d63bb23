"""How often the 95% intervals of `compare` hold the true difference, on synthetic scores.

python benchmarks/intervals.py

A clip has three tags. A run's score is its skill times the label, plus noise that all runs share
for that clip, plus noise of its own. The skill varies from seed to seed by `luck`. The truth is the
mean difference over many such test sets and seeds.
"""

import numpy as np

from tfloop.analysis import comparison, evaluation
from tfloop.analysis.scores import Scores

CLIPS = 300
TAGS = ["a", "b", "c"]
SKILLS = (1.2, 1.5)  # Of side A and of side B.
METRICS = ("auc_roc", "auc_pr", "f1")
# Each case gives the numbers of seeds on the two sides, and the luck.
CASES = [((1, 1), 0), ((3, 3), 0.15), ((5, 5), 0.15), ((5, 5), 0), ((1, 5), 0.15)]


def draw_sides(seeds, luck, random):
    """Draws a test set, and returns the scores of each side's runs on it."""
    shape = (CLIPS, len(TAGS))
    truth = random.random(shape) < 0.3
    shared_noise = random.normal(0, 0.8, shape)

    def draw_run(mean_skill):
        skill = random.normal(mean_skill, luck)
        logits = skill * truth + shared_noise + random.normal(-0.8, 0.6, shape)
        return Scores("multilabel", TAGS, [""] * CLIPS, truth, 1 / (1 + np.exp(-logits)))

    sides = []
    for skill, run_count in zip(SKILLS, seeds):
        sides.append([draw_run(skill) for _ in range(run_count)])
    return sides


def true_differences(luck, test_sets, random):
    """Returns each metric's mean difference between the sides, over many test sets and seeds."""
    differences = {name: [] for name in METRICS}
    for _ in range(test_sets):
        a, b = draw_sides((1, 1), luck, random)
        metrics_a = evaluation.evaluate(a[0], resamples=0).metrics
        metrics_b = evaluation.evaluate(b[0], resamples=0).metrics
        for name in METRICS:
            differences[name].append(metrics_b[name] - metrics_a[name])
    return {name: np.mean(values) for name, values in differences.items()}


def coverage(seeds, luck, trials, resamples):
    """Returns, for each metric, the share of trials whose interval holds the true difference."""
    random = np.random.default_rng(0)
    truth = true_differences(luck, 5 * trials, random)
    hits = dict.fromkeys(METRICS, 0)
    for _ in range(trials):
        a, b = draw_sides(seeds, luck, random)
        differences = comparison.compare(a, b, resamples).metrics
        for name in METRICS:
            if differences[name].low <= truth[name] <= differences[name].high:
                hits[name] += 1
    return {name: count / trials for name, count in hits.items()}


def main():
    for seeds, luck in CASES:
        shares = coverage(seeds, luck, trials=2000, resamples=200)
        cells = " | ".join(f"{100 * share:.1f}" for share in shares.values())
        print(f"| {seeds[0]} and {seeds[1]} | {luck} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
