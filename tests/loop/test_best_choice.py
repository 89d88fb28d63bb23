"""Which validation is the best, and when patience runs out."""

import math

from tfloop.loop.best_choice import BestChoice
from tfloop.loop.config import TrainerConfig
from tfloop.run_dir.position import Progress


def judged(values, **options):
    """Returns for each validation whether it was a new best, and whether patience had run out."""
    progress = Progress()
    choice = BestChoice(progress, TrainerConfig(**options), warns=False)
    outcomes = []
    for value in values:
        progress.step += 1
        progress.epoch = progress.step
        is_best = choice.judge({"val_loss": value, "val_f1": value})
        outcomes.append((is_best, choice.out_of_patience))
    return outcomes


def test_a_small_gain_is_a_new_best_but_does_not_renew_patience():
    outcomes = judged([1.0, 0.99, 0.98], patience=2, min_delta=0.1)
    assert outcomes == [(True, False), (True, False), (True, True)]


def test_the_newest_weights_are_the_best_until_they_may_stay():
    outcomes = judged([0.1, 0.5, math.nan, 0.9, 1.0, 0.8], best_from_epoch=4, patience=2)
    assert [is_best for is_best, _ in outcomes] == [True, True, False, True, False, True]
    assert not any(out_of_patience for _, out_of_patience in outcomes)


def test_small_gains_add_up():
    outcomes = judged([0.5, 0.56, 0.62, 0.61], monitor="f1", patience=2, min_delta=0.1)
    assert outcomes == [(True, False), (True, False), (True, False), (False, False)]


def test_a_value_that_is_not_finite_is_never_the_best():
    outcomes = judged([math.nan, -math.inf, 3.0])
    assert outcomes == [(False, False), (False, False), (True, False)]
