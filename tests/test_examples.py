"""The examples run, on the data that they synthesize or on files."""

import contextlib
import io
import re
import runpy
import sys

import numpy as np
import pytest
import support

pytestmark = pytest.mark.slow


def run(name, *argv):
    script = str(support.ROOT / "examples" / f"{name}.py")
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setattr(sys, "argv", [script, *argv])
        runpy.run_path(script, run_name="__main__")
    return output.getvalue()


def test_own_model_and_pipeline(tmp_path):
    run("own_model", f"--model_dir={tmp_path}", "--cpu_replicas=2")
    last = support.rows_of(tmp_path)[-1]
    assert (last["examples"], last["val_examples"]) == (300, 100) and last["val_auc_roc"] > 0.95


def test_linear_model(tmp_path):
    def fitted(*argv):
        return [float(word) for word in run("linear_model", *argv).rpartition(":")[2].split()]

    assert fitted() == pytest.approx([2, -3, 0.5, 1], abs=0.01)
    x = np.random.default_rng(0).normal(size=(900, 2))
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x @ [4, 1] - 2)
    assert fitted(f"--x={tmp_path}/x.npy", f"--y={tmp_path}/y.npy") == pytest.approx(
        [4, 1, -2], abs=0.01
    )


def test_text_classifier(tmp_path):
    assert float(run("text_classifier", f"--model_dir={tmp_path}").split()[-1]) > 0.95
    assert (tmp_path / "best" / "weights.npz").exists()


def test_transliteration(tmp_path):
    text = run("transliteration", f"--model_dir={tmp_path}", "--epochs=8", "--keep_every=4")
    assert re.search(r"lr 0.1000 \| ms/batch +[\d.]+ \| loss [\d.]+ \| ppl", text)
    assert float(re.search(r"words right: ([\d.]+)", text)[1]) >= 0.95
    assert support.rows_of(tmp_path)[-1]["val_bleu"] > 0.95
    assert len(list(tmp_path.glob("checkpoints/epoch-*"))) == 2
    assert (tmp_path / "vocabularies.json").exists()


def test_distillation():
    alone, taught = map(float, re.findall(r"accuracy ([\d.]+)", run("distillation"))[-2:])
    assert taught > alone + 0.05


def test_search_with_pruning(tmp_path):
    path = support.tone_records(tmp_path / "a.tfrecord", 24)
    flags = [f"--train_files={path}", "--valid_fraction=0.25", "--nojit_compile"]
    (tmp_path / "a.cfg").write_text("\n".join([*flags, f"--model={support.TINY}:stateless"]))
    given = (
        f"--flagfile={tmp_path}/a.cfg",
        f"--model_dir={tmp_path}/runs",
        "--trials=4",
        "--epochs=4",
    )
    assert "--learning_rate=" in run("search", *given).splitlines()[-1]
    lengths = [len(support.rows_of(folder)) for folder in sorted(tmp_path.glob("runs/trial-*"))]
    assert len(lengths) == 4 and min(lengths) < max(lengths) == 4
