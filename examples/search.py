"""Searches settings with Optuna (pip install optuna), and ends poor trials early.

python examples/search.py --flagfile=data/data.cfg --model_dir=runs/search

Each trial is a run in a folder of its own. The search sees only the validation data, so judge the
winner on a test set.
"""

import argparse

import optuna

import tfloop


class Pruning(tfloop.Callback):
    def __init__(self, trial):
        self.trial, self.pruned = trial, False

    def on_record(self, trainer, record):
        if record["event"] == "epoch":
            self.trial.report(record["val_loss"], record["epoch"])
            if self.trial.should_prune():
                self.pruned = True
                trainer.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flagfile", required=True)
    parser.add_argument("--model_dir", default="runs/search")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=20)
    given = parser.parse_args()

    def objective(trial):
        run = tfloop.Run.train(
            flagfile=given.flagfile,
            model_dir=f"{given.model_dir}/trial-{trial.number:03}",
            epochs=given.epochs,
            learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-1, log=True),
            weight_decay=trial.suggest_float("weight_decay", 1e-3, 0.3, log=True),
            callbacks=[pruning := Pruning(trial)],
        )
        if pruning.pruned:
            raise optuna.TrialPruned
        return min(epoch["val_loss"] for epoch in run.history)

    pruner = optuna.pruners.MedianPruner(max(given.trials // 4, 1), given.epochs // 4)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.optimize(objective, n_trials=given.trials)
    print(f"Trial {study.best_trial.number} was best, with val_loss {study.best_value:.4f}:")
    print(*(f"--{name}={value:.3g}" for name, value in study.best_params.items()))


if __name__ == "__main__":
    main()
