"""A result belongs to the weights, images and attacks that it is shown for."""

import json
import os
import pathlib
import shutil

import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, override, train
from fgsm_jax.evaluation import cascade, suites
from fgsm_jax.evaluation.apgd import APGD
from fgsm_jax.main import main
from fgsm_jax.training import monitor
from tests import support
from tests.support import Small, read_json, tiny

pytestmark = [
    pytest.mark.usefixtures("elsewhere"),
    pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning"),
]

QUICK = {"model.name": Small, "monitor.size": 0}
VALIDATION = "--config.eval.split=validation"


def evaluated(model, *flags):
    assert main(["evaluate", str(model), "--out=out", *flags]) == 0
    return read_json("out/evaluation.json")[0]


def refusal(capsys, *words):
    assert main(list(map(str, words))) == 2
    return capsys.readouterr().err.partition("Error: ")[2]


def test_training_images_are_never_scored_as_validation_images(trained, capsys):
    more = "--config.data.validation_size=360"
    assert "held out" in refusal(capsys, "evaluate", trained.workdir, VALIDATION, more)

    fields = {"data.train_size": None, "data.validation_size": 100, "train.epochs": 1}
    run = train(tiny(fields | {"eval.split": "validation", "monitor.size": 0}), "held")
    for model in ("held", fgsm_jax.export("held", "export")):
        flags = VALIDATION, "--suite=", "--config.eval.size=32"
        own = evaluated(model, *flags, "--config.data.validation_size=100")
        assert own["images_digest"] == run.results["images_digest"]
        assert "held out" in refusal(capsys, "evaluate", model, VALIDATION, more)

    tuning = fields | {"eval.split": "validation", "model.init_from": "export"}
    with pytest.raises(InputError, match="held out"):
        train(tiny(tuning | {"data.validation_size": 360}), "tuned")


def test_a_run_is_evaluated_on_its_own_data_from_any_folder(tmp_path, capsys):
    np.savez("data.npz", **support.digits_arrays())
    run = train(tiny(QUICK | {"data.name": "data.npz"}), "run")
    os.mkdir("other"), os.chdir("other")
    easier = support.digits_arrays()
    easier |= {"x_test": easier["x_train"], "y_test": easier["y_train"]}
    np.savez("data.npz", **easier)

    assert evaluated("../run")["images_digest"] == run.results["images_digest"]
    named = evaluated("../run", "--config.data.name=data.npz")
    assert named["images_digest"] != run.results["images_digest"]
    (tmp_path / "data.npz").unlink()
    assert "not the data set" in refusal(capsys, "evaluate", "../run")


@pytest.fixture
def collapsing(monkeypatch):
    """Trains a run whose monitor gives these PGD accuracies."""

    def run(*accuracies, **fields):
        scores = iter(accuracies)
        values = {"clean_accuracy": 0.8, "fgsm_accuracy": 0.6}
        monkeypatch.setattr(
            monitor.Monitor, "__call__", lambda *_: values | {"pgd_accuracy": next(scores)}
        )
        return train(tiny({"train.epochs": len(accuracies), **fields}), "run")

    return run


def test_evaluate_and_export_take_the_checkpoint_that_was_reported(collapsing):
    last = collapsing(0.5, 0.4)
    best = train(override(last.config, {"eval.checkpoint": "best"}), "run")
    assert best.classifier.digest() != last.classifier.digest()
    assert evaluated("run")["checkpoint"] == "the best checkpoint, of epoch 1"
    assert fgsm_jax.load(fgsm_jax.export("run", "export")).digest() == best.classifier.digest()


def test_the_warning_of_a_collapse_follows_the_weights(collapsing, capsys):
    run = collapsing(0.5, 0.01)
    assert "catastrophic overfitting" in repr(run)
    for model in ("run", fgsm_jax.export("run", "export")):
        assert "from epoch 2" in evaluated(model, "--suite=fgsm")["warnings"]["collapsed"]
    test = fgsm_jax.load_data(run.config).test
    assert "collapsed" in fgsm_jax.evaluate(fgsm_jax.load("export"), *test, eps=0).warnings
    assert "collapsed" not in evaluated("run", "--config.eval.checkpoint=best")["warnings"]


def test_a_recovery_is_said_and_ends_the_warning(collapsing, capsys):
    run = collapsing(0.5, 0.01, 0.45)
    assert "recovered at epoch 3" in capsys.readouterr().err
    assert "recovered at epoch 3" in repr(run) and "catastrophic" not in repr(run)


def test_an_export_is_no_workdir(trained):
    folder = fgsm_jax.export(trained.workdir, "export")
    before = support.snapshot(folder)
    with pytest.raises(InputError, match="is an export"):
        train(tiny({"model.init_from": folder}), folder)
    assert support.snapshot(folder) == before


def test_evaluations_add_up(trained, copy):
    both = train(override(trained.config, {"eval.suites": "pgd-2-1"}), copy)
    assert both.robust_accuracy["fgsm"] == trained.robust_accuracy["fgsm"]
    assert set(read_json(copy / "results.json")["robust_accuracy"]) == {"fgsm", "pgd-2-1"}
    assert set(train(override(trained.config, {"eval.size": 8}), copy).robust_accuracy) == {"fgsm"}
    assert train(trained.config, copy).robust_accuracy == both.robust_accuracy


def test_a_second_evaluate_leaves_no_stale_plot(copy):
    assert main(["evaluate", str(copy), "--eps=0.01,0.02"]) == 0
    assert (copy / "accuracy_against_eps.png").exists()
    assert main(["evaluate", str(copy), "--eps=0.03"]) == 0
    assert not (copy / "accuracy_against_eps.png").exists()
    assert len(list(copy.glob("evaluations/fgsm-*/report.json"))) == 4


@pytest.mark.parametrize("change", ["nothing", "settings"])
def test_a_changed_attack_is_run_afresh(change, trained, copy, monkeypatch):
    calls, evaluate = [], cascade.evaluate
    monkeypatch.setattr(cascade, "evaluate", lambda *a, **k: calls.append(1) or evaluate(*a, **k))
    if change == "settings":
        monkeypatch.setitem(suites._NAMED, "fgsm", [APGD(steps=2)])
    train(trained.config, copy)
    assert len(calls) == (change != "nothing")


@pytest.mark.parametrize("pattern", ["metrics.jsonl", "results.json", "evaluations/*/report.json"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_cut_file_of_a_finished_run_is_rebuilt(pattern, share, trained, copy):
    (path,) = pathlib.Path(copy).glob(pattern)
    whole = path.read_text()
    path.write_text(whole[: int(share * len(whole))])
    train(trained.config, copy)
    assert path.read_text() == whole


def test_results_are_not_trained_over_when_their_checkpoints_are_gone(trained, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(InputError, match="checkpoints are gone"):
        train(trained.config, copy)
    assert json.loads((copy / "results.json").read_text()) == trained.results


def test_a_run_that_has_learned_nothing_says_so(trained):
    idle = train(tiny({"train.learning_rate": 0, "monitor.size": 0, "eval.size": None}), "run")
    assert "has learned nothing" in repr(idle) and "learned nothing" not in repr(trained)
