"""`PerWorker` data on real workers, against a plain one-device loop."""

import collections
import json
import math

import numpy as np
import per_worker_jobs as jobs
import pytest
import support
from loop.test_update import plain_loop, sigmoid_losses
from metrics.test_metrics import areas, assert_figures
from support import assert_same_weights

import tfloop


def run_workers(count, folder, *names):
    argv = [jobs.__file__, str(folder), *names]
    with support.started(argv, support.tf_configs(count)) as workers:
        support.ended(workers, *[0] * count)
    return {
        name: [json.loads((folder / f"{name}-{i}.json").read_text()) for i in range(count)]
        for name in names
    }


def global_batches(shards, rows):
    """Returns the steps of a plain loop: each takes the next `rows` of every shard."""
    longest = max(len(shard[0]) for shard in shards)
    return [
        [np.concatenate([part[start : start + rows] for part in parts]) for parts in zip(*shards)]
        for start in range(0, longest, rows)
    ]


UNEQUAL = [jobs.shard_of(jobs.UNEQUAL, worker) for worker in range(4)]
EQUAL = [(*support.tagged(10, seed=worker), np.ones(10, "float32")) for worker in range(4)]


@pytest.fixture(scope="module")
def four_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    for worker, (x, y, _) in enumerate(EQUAL):
        records = [support.example(number=10 * worker + i, x=x[i], y=y[i]) for i in range(10)]
        support.write_records(folder / f"{worker}.tfrecord", records)
    names = (
        "records",
        "unequal",
        "accumulated",
        "synchronized",
        "statistics",
        "ragged",
        "refusals",
    )
    return run_workers(4, folder, *names)


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    run_workers(2, folder, "resumed", "slow_input", "slow_model")
    return folder


@pytest.mark.slow
def test_each_of_four_workers_decodes_a_quarter_of_the_records(four_workers):
    expected = plain_loop(jobs.model(), jobs.optimizer(), global_batches(EQUAL, 4), epochs=2)
    for worker, result in enumerate(four_workers["records"]):
        own_records = range(10 * worker, 10 * worker + 10)
        assert collections.Counter(result["decoded"]) == dict.fromkeys(own_records, 2)
        assert_same_weights(result["weights"], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "model", "rows"),
    [
        ("unequal", jobs.model, 4),
        ("accumulated", jobs.model, 16),
        ("synchronized", jobs.synchronized_model, 4),
        ("ragged", jobs.model, 4),
    ],
)
def test_unequal_and_empty_shards_give_the_exact_mean(job, model, rows, four_workers):
    expected = plain_loop(model(), jobs.optimizer(), global_batches(UNEQUAL, rows), epochs=2)
    for result in four_workers[job]:
        assert_same_weights(result["weights"], expected, 1e-5)
        assert [row["examples"] for row in result["history"]] == [34, 34]
        assert result["steps"] == 2 * math.ceil(22 / rows)
        assert result["history"][-1]["skipped_steps"] == 0


@pytest.mark.slow
def test_workers_without_data_leave_the_statistics_of_batch_normalization_alone(four_workers):
    model = jobs.unsynchronized_model()
    expected = plain_loop(model, jobs.optimizer(), global_batches([UNEQUAL[2]], 4), epochs=2)
    result = four_workers["statistics"][0]
    assert_same_weights(result["weights"], expected, 1e-5)
    x, y, weight = UNEQUAL[2]
    loss = np.mean(sigmoid_losses(y, model(x), weight))
    assert result["history"][-1]["val_loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_validation_is_exact_over_all_shards(four_workers):
    shards = [jobs.shard_of(jobs.UNEQUAL[::-1], worker) for worker in range(4)]
    x, y, weight = map(np.concatenate, zip(*shards))
    for result in four_workers["unequal"]:
        model = jobs.model()
        model.set_weights([np.array(weight) for weight in result["weights"]])
        z = model(x).numpy()
        loss = np.mean(np.mean(np.logaddexp(0, z) - y * z, 1) * weight)
        expected = {**areas(y, z), "loss": loss, "examples": 34}
        assert_figures(result["history"][-1], {f"val_{k}": v for k, v in expected.items()})


@pytest.mark.slow
def test_all_workers_refuse_data_that_is_empty_or_never_ends(four_workers):
    for empty, endless in four_workers["refusals"]:
        assert "gave no batch" in empty
        assert "never ends. Give steps_per_epoch" in endless


@pytest.mark.slow
@pytest.mark.parametrize("epochs_are", ["passes", "steps"])
def test_a_run_resumes_exactly_on_the_same_workers(epochs_are, two_workers):
    support.assert_same_run(*(two_workers / f"{run}-{epochs_are}" for run in ("broken", "whole")))


@pytest.mark.slow
def test_on_another_number_of_workers_the_epoch_starts_again(two_workers, caplog):
    history = jobs.fit_shuffled(two_workers / "unfinished")
    assert "divided among 2 worker(s), and is now among 1. Epoch 2 starts again" in caplog.text
    assert [row["examples"] for row in history] == [31, 22, 22]


@pytest.mark.slow
@pytest.mark.parametrize(("job", "cause"), [("slow_input", "input"), ("slow_model", "steps")])
def test_the_worker_that_holds_the_others_back_is_named(job, cause, two_workers):
    straggler = json.loads((two_workers / job / "time.json").read_text())["straggler"]
    assert straggler.startswith("Worker 1, on ")
    assert straggler.endswith(f"more than they did on {cause}.")


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_worker_that_is_alone_divides_its_batches_among_its_replicas(replicas):
    asked = []

    def batches(epoch, context):
        asked.append((epoch, context.num_input_pipelines, context.num_replicas_in_sync))
        return support.batched(UNEQUAL[0], 4)

    trainer = support.trainer(jobs.model, tfloop.MultiLabel(3), replicas, jobs.optimizer)
    trainer.fit(tfloop.data.PerWorker(batches), epochs=2)
    expected = plain_loop(jobs.model(), jobs.optimizer(), global_batches(UNEQUAL[:1], 4), epochs=2)
    assert_same_weights(trainer.model.get_weights(), expected, 1e-5)
    assert set(asked) == {(1, 1, replicas), (2, 1, replicas)}


def test_wrong_uses_are_named():
    trainer = support.trainer(jobs.model, tfloop.MultiLabel(3))
    with pytest.raises(tfloop.InputError, match=r"takes a function \(epoch, context\)"):
        tfloop.data.PerWorker(support.batched(UNEQUAL[0], 4))
    with pytest.raises(tfloop.InputError, match="must return a Dataset"):
        trainer.fit(tfloop.data.PerWorker(lambda epoch, context: UNEQUAL[0]))
    with pytest.raises(tfloop.InputError, match="input order"):
        trainer.predict(jobs.in_memory([4]))
