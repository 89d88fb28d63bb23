"""What a terminal and a log show of a run, and where its time went."""

import contextlib
import io
import json
import re
import time

import pytest
import support
import tensorflow as tf
from loop.test_trainer import Terminal
from support import dense, tagged

import tfloop


def shown(stream, *callbacks, train=None, valid=None, epochs=1, **options):
    """Trains for epochs of five steps, and returns all that was printed."""
    trainer = support.trainer(
        lambda: dense(3), tfloop.MultiLabel(3), verbose=1, callbacks=callbacks, **options
    )
    with contextlib.redirect_stdout(stream):
        trainer.fit(train or tagged(40), valid or tagged(40), epochs=epochs, batch_size=8)
    return stream.getvalue()


def drawn_lines(text):
    """Returns each line that a terminal would have shown at some time."""
    return re.split(r"[\r\n]+", re.sub(r"\x1b\[\d*m|\x08", "", text))


class SlowSteps(tfloop.Callback):
    def before_steps(self, trainer):
        time.sleep(0.06)  # Longer than Progbar waits between two drawings.
        return 1


def test_the_bar_moves_after_every_block_without_reading_a_metric(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    lines = drawn_lines(shown(Terminal(), SlowSteps(), log_interval=3))
    bars = [line for line in lines if "━" in line][:5]
    assert [bar.split()[0] for bar in bars] == ["1/5", "2/5", "3/5", "4/5", "5/5"]
    figures = [bar.partition(" - ")[2].strip() for bar in bars]
    assert figures[:2] == ["", ""]
    assert figures[2] == figures[3] != ""


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_every_line_fits_the_terminal_and_the_monitored_figure_is_first(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = drawn_lines(shown(Terminal(), log_interval=2, monitor="val_auc_pr"))
    assert max(map(len, lines)) < columns
    firsts = {line.split(" - ")[1].split(":")[0] for line in lines if " - " in line}
    assert firsts <= {"auc_pr", "val_auc_pr"}
    assert columns < 80 or len(firsts) == 2
    summary = "\n".join(lines).partition("epoch 1/1 done")[2]
    assert summary.split()[:3] == ["step", "5", "val_auc_pr"]
    for name in ("loss", "auc_roc", "f1", "val_loss", "val_auc_pr_micro", "val_examples"):
        assert re.search(rf" {name} \d", summary)


def test_a_log_has_one_line_for_an_epoch(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = shown(io.StringIO(), epochs=2).splitlines()
    assert [line.split("  ")[0] for line in lines[:2]] == ["epoch 1/2 done", "epoch 2/2 done"]
    assert all(" loss " in line and " val_auc_roc " in line for line in lines[:2])


def test_a_warning_does_not_land_in_the_bars_line(caplog):
    terminal = Terminal()
    caplog.handler.stream = terminal
    x, y = tagged(40)
    y[:, 0] = 0
    (line,) = (line for line in shown(terminal, valid=(x, y)).split("\n") if "Left out" in line)
    assert "━" not in line


def slow_batches(seconds):
    def batches():
        for _ in range(8):
            time.sleep(seconds)
            yield tagged(8)

    form = (tf.TensorSpec([None, 6]), tf.TensorSpec([None, 3]))
    return tf.data.Dataset.from_generator(batches, output_signature=form)


def test_the_time_is_booked_where_it_was_spent_and_adds_up_over_jobs(tmp_path):
    class SlowValidation(tfloop.Callback):
        def on_validation(self, trainer):
            time.sleep(0.5)

    def job(epochs):
        began = time.monotonic()
        keywords = {"train": slow_batches(0.05), "epochs": epochs, "model_dir": tmp_path}
        text = shown(io.StringIO(), SlowValidation(), **keywords)
        seconds = json.loads((tmp_path / "time.json").read_text())["seconds"]
        return text.splitlines()[-1], seconds, time.monotonic() - began

    line, seconds, elapsed = job(epochs=3)
    assert min(seconds.values()) >= 0
    assert seconds["validation"] >= 1.5
    assert seconds["input"] >= 0.4
    assert seconds["waiting"] == 0
    assert sum(seconds.values()) <= elapsed
    for words, name in (("start-up", "startup"), ("input", "input"), ("saving", "saving")):
        assert f"  {words} {seconds[name] / sum(seconds.values()):.0%}" in line
    assert job(epochs=4)[1]["validation"] >= seconds["validation"] + 0.5
    assert "Where the time went" in tfloop.Run(tmp_path).report().read_text()
