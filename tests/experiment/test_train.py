import asyncio
import json
import os
import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import fgsm_jax
from fgsm_jax import InputError, RunError, train
from fgsm_jax.experiment import record, run, workdir
from fgsm_jax.training import checkpoints, engine, monitor
from tests import support
from tests.support import Small, tiny

QUICK = {"model.name": Small, "monitor.size": 0}


def stop_after(monkeypatch, step):
    """Sends Ctrl-C as the run reaches `step`."""
    advance = engine.Engine.advance

    def stopping(self, state, at, count):
        if at < step <= at + count:
            os.kill(os.getpid(), signal.SIGINT)
        return advance(self, state, at, count)

    monkeypatch.setattr(engine.Engine, "advance", stopping)
    monkeypatch.setattr(engine, "_MOST_STEPS_PER_CALL", 2)


def untimed(history):
    return [{name: row[name] for name in row if name != "train_seconds"} for row in history]


def test_a_run_learns_and_writes_its_files(trained):
    folder = trained.workdir
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2, 3, 4]
    assert lines[-1]["loss"] < lines[0]["loss"] and trained.clean_accuracy > 0.3
    (events,) = folder.glob("events.out.tfevents.*")
    values = [
        value
        for event in LegacyEventFileLoader(str(events)).Load()
        for value in event.summary.value
    ]
    losses = [value.simple_value for value in values if value.tag == "loss"]
    assert losses == pytest.approx([line["loss"] for line in lines])
    assert Image.open(folder / "curves.png").width > 1000

    stored, results = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "results")
    )
    assert stored["config"]["method"]["attack_mode"] == "train"
    assert stored["devices"] == fgsm_jax.devices.describe()
    assert (results["count"], results["eps"], results["images"]) == (
        32,
        8 / 255,
        "the first 32 test images",
    )
    assert results["checkpoint"] == "the last checkpoint, of epoch 4"
    report = results["reports"]["fgsm"]
    assert report["interval"][0] < results["robust_accuracy"]["fgsm"] < report["interval"][1]
    assert (report["settings"]["seed"], report["settings"]["model_precision"]) == (0, "float32")


def test_a_finished_run_is_reprinted_and_new_eval_fields_only_evaluate(trained, copy, monkeypatch):
    monkeypatch.setattr(run, "Engine", None)
    assert train(fgsm_jax.override(trained.config, {"eval.size": 8}), copy).results["count"] == 8
    monkeypatch.setattr(run.assessment.cascade, "evaluate", None)

    async def cell():
        return train(trained.config, copy)

    assert asyncio.run(cell()).results == trained.results


def test_a_workdir_of_another_run_is_left_untouched(trained, copy, tmp_path):
    before = support.snapshot(copy)
    with pytest.raises(InputError, match="eps is 8/255 there and 4/255 here"):
        train(fgsm_jax.override(trained.config, {"eps": "4/255"}), copy)
    with pytest.raises(InputError, match="training data differ"):
        train(trained.config, copy, data=support.random_data(512, (8, 8, 1), classes=10))
    assert support.snapshot(copy) == before
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(InputError, match="something else"):
        train(trained.config, tmp_path)


def test_a_workdir_in_use_or_from_a_later_release_is_refused(trained, copy):
    path = fgsm_jax.files.absolute(copy)
    with (
        workdir.claim(path, record.read(path), resume=False),
        pytest.raises(InputError, match="Another process"),
    ):
        train(trained.config, copy)
    (copy / "config.json").write_text('{"format_version": 99}')
    for opener in (fgsm_jax.load, lambda folder: train(trained.config, folder)):
        with pytest.raises(InputError, match="format version 99"):
            opener(copy)


def more_digits():
    arrays = support.digits_arrays(1)
    return arrays["x_train"], arrays["y_train"]


def remembers(step, offsets):
    """A start from outside the package, with state for each example."""
    return step.clean + offsets, 0.5 * offsets + 0.01 * step.noise()


@pytest.mark.parametrize(
    ("presets", "changes"),
    [
        (["mask"], {"data.augment": True, "monitor.size": 32}),
        (["pgi", "ema"], {}),
        (["awp", "muon", "l2"], {"data.augment": "idbh,cutmix,cutout"}),
        (
            [],
            {
                "data.extra": more_digits,
                "train.optimizer": "optax:lion",
                "train.learning_rate": 1e-3,
            },
        ),
        (["liet", "elle_adaptive"], {"train.learning_rate": 0.001}),
        (
            [],
            {"method.start": fgsm_jax.Stateful(lambda shape, _: jnp.zeros(shape), remembers, True)},
        ),
    ],
    ids=["mask", "pgi", "recipe", "extra", "liet", "plug-in"],
)
@pytest.mark.slow_after_first
def test_an_interrupted_run_resumes_bit_for_bit(presets, changes, tmp_path, monkeypatch):
    config = tiny(QUICK | {"train.epochs": 4} | changes, ["digits", *presets])
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="step 10"):
        stop_after(patch, 9)
        train(config, "runs/a")
    half_written = tmp_path / "runs/a/checkpoints/12.orbax-checkpoint-tmp"
    (half_written / "arrays").mkdir(parents=True)

    monkeypatch.setattr(engine, "_MOST_STEPS_PER_CALL", 2)
    monkeypatch.chdir(tmp_path / "runs")
    resumed, straight = train(config, "../runs/a"), train(config, "b")
    chex.assert_trees_all_equal(resumed.classifier.variables, straight.classifier.variables)
    assert untimed(resumed.history) == untimed(straight.history)
    assert resumed.results == straight.results


def test_a_damaged_newest_checkpoint_falls_back_on_the_one_before(trained, copy, capsys):
    for path in (copy / "checkpoints/64/arrays").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:40])
    assert fgsm_jax.load(copy).digest() != trained.classifier.digest()
    assert "1 of its 4 epochs" in capsys.readouterr().err
    again = train(trained.config, copy)
    assert "64 is damaged" in capsys.readouterr().err
    assert again.classifier.digest() == trained.classifier.digest()
    assert untimed(again.history) == untimed(trained.history)


def explodes(step):
    return jnp.where(step.clock.epoch == 1, jnp.nan, 0.0) * step.logits(step.adversarial).sum()


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(RunError, match=r"not finite.*step 4, is kept"):
        train(tiny(QUICK | {"method.losses": explodes, "train.checkpoint_seconds": 0}), tmp_path)
    chex.assert_tree_all_finite(fgsm_jax.load(tmp_path).variables)


def test_a_full_disk_and_a_full_device_are_explained(tmp_path, monkeypatch):
    def fail(error):
        def raiser(*_, **__):
            raise error

        return raiser

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"Lower train\.batch_size"):
        patch.setattr(engine.Engine, "advance", lambda *_: jnp.zeros(2**50).block_until_ready())
        train(tiny(QUICK), tmp_path)
    # That run left nothing to lose, so its workdir takes a smaller batch.
    monkeypatch.setattr(
        checkpoints.ocp.CheckpointManager, "save", fail(OSError(28, "No space left on device"))
    )
    with pytest.raises(RunError, match="disk is full"):
        train(tiny(QUICK | {"train.batch_size": 16}), tmp_path)


@pytest.mark.parametrize("stops", [False, True])
def test_a_collapse_is_flagged_and_the_best_weights_are_kept(stops, tmp_path, monkeypatch, capsys):
    scores, seen = [(0.45, 0.40), (0.48, 0.42), (0.7, 0.01), (0.8, 0.0)], []

    def scripted(self, classifier):
        fgsm, pgd = scores[len(seen)]
        seen.append(classifier.digest())
        return {"clean_accuracy": 0.8, "fgsm_accuracy": fgsm, "pgd_accuracy": pgd}

    monkeypatch.setattr(monitor.Monitor, "__call__", scripted)
    config = tiny({"model.name": Small, "train.epochs": 4, "monitor.stop_on_collapse": stops})
    results = train(config, tmp_path).results
    assert "catastrophic overfitting at epoch 3" in capsys.readouterr().err
    assert (results["collapse_epoch"], results["best_epoch"], results["epochs"]) == (
        3,
        2,
        4 - stops,
    )
    assert fgsm_jax.load(tmp_path).digest() == seen[-1]
    assert fgsm_jax.load(tmp_path, checkpoint="best").digest() == seen[1]


def test_the_monitor_never_sees_the_test_set_and_streaming_changes_nothing(tmp_path):
    x, y, x_test, y_test = support.random_data(128)
    config = tiny({"model.name": Small, "data.augment": True})
    resident = train(config, tmp_path / "a", data=(x, y, x_test, y_test))
    config.data.stream = True
    streamed = train(config, tmp_path / "b", data=((x, y), (255 - x_test, y_test[::-1])))
    assert untimed(resident.history) == untimed(streamed.history)
    assert resident.classifier.digest() == streamed.classifier.digest()


def test_a_plug_in_that_reads_a_changed_value_is_another_run(tmp_path):
    def penalty(weight):
        return lambda step: weight * step.logits(step.adversarial).mean()

    first = train(tiny(QUICK | {"method.losses": penalty(0.1)}), tmp_path)
    assert train(tiny(QUICK | {"method.losses": penalty(0.1)}), tmp_path).results == first.results
    with pytest.raises(InputError, match=r"plug-in in method\.losses"):
        train(tiny(QUICK | {"method.losses": penalty(0.2)}), tmp_path)


def test_a_model_that_cannot_be_imported_is_passed_to_load(tmp_path):
    def local(num_classes):
        return Small(num_classes)

    digest = train(tiny(QUICK | {"model.name": local}), tmp_path).classifier.digest()
    with pytest.raises(InputError, match="model="):
        fgsm_jax.load(tmp_path)
    assert fgsm_jax.load(tmp_path, model=local).digest() == digest


def test_fine_tuning_starts_from_the_given_weights(trained, tmp_path):
    exported = fgsm_jax.export(trained.workdir, tmp_path / "export")
    changes = {
        "model.init_from": exported,
        "model.width": 64,
        "train.learning_rate": 0,
        "monitor.size": 0,
    }
    tuned = train(tiny(changes), tmp_path / "tuned").classifier
    chex.assert_trees_all_equal(tuned.variables["params"], trained.classifier.variables["params"])
    described = json.loads((exported / "model.json").read_text())
    (exported / "model.json").write_text(json.dumps(described | {"mean": [0.0]}))
    with pytest.raises(InputError, match="initial weights differ"):
        train(tiny(changes), tmp_path / "tuned")


def test_a_long_run_on_a_cpu_warns_after_naming_the_devices(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "_loop", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tiny({"train.epochs": 10_000}), tmp_path)
    lines = capsys.readouterr().err.splitlines()
    assert "cpu backend, 4 devices" in lines[0] and "no GPU or TPU" in lines[-1]


def test_cifar_100_trains_alike_from_an_npz_and_from_folders(real_data, tmp_path):
    arrays = dict(np.load(real_data / "cifar100-subset.npz"))
    for split, each in (("train", 4), ("test", 1)):
        x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
        order = np.stack(
            [np.flatnonzero(y == label)[:each] for label in range(100)], axis=1
        ).ravel()
        arrays[f"x_{split}"], arrays[f"y_{split}"] = x[order], y[order]
        for position, row in enumerate(order):
            (folder := tmp_path / f"folders/{split}/{y[row]:02}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(x[row]).save(folder / f"{position:03}.png")
    np.savez(tmp_path / "set.npz", **arrays)
    runs = [
        train(
            tiny(QUICK | {"data.name": tmp_path / name, "data.dir": tmp_path}, ()),
            tmp_path / f"run-{name}",
        )
        for name in ("set.npz", "folders")
    ]
    assert runs[0].results | {"data": ""} == runs[1].results | {"data": ""}
    assert jax.tree.leaves(runs[0].classifier.variables)[-1].shape[-1] == 100
    assert runs[0].classifier.digest() == runs[1].classifier.digest()
