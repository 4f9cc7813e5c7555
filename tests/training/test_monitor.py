import jax
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import devices
from fgsm_jax.training import collapse, monitor


def history(*pairs, clean=0.8):
    rows = []
    for epoch, (fgsm, pgd) in enumerate(pairs, start=1):
        rows.append(
            {"epoch": epoch, "clean_accuracy": clean, "fgsm_accuracy": fgsm, "pgd_accuracy": pgd}
        )
        rows[-1]["collapsed"] = collapse.is_collapsed(
            rows, collapse.learned_accuracy(np.arange(256) % 10)
        )
    return rows


def test_a_fall_is_a_collapse_even_if_fgsm_falls_too_unless_all_is_lost():
    assert collapse.first_epoch(history((0.3, 0.28), (0.07, 0.01))) == 2
    assert collapse.first_epoch(history((0.3, 0.28), (0.01, 0.01), clean=0.01)) is None


def test_collapse_is_a_gap_between_one_step_and_ten():
    collapsing = history((0.45, 0.40), (0.48, 0.42), (0.70, 0.01))
    assert (collapse.first_epoch(collapsing), collapse.best_epoch(collapsing)) == (3, 2)
    assert collapse.first_epoch(history((0.45, 0.40), (0.48, 0.42), (0.52, 0.39))) is None
    assert collapse.first_epoch(history((0.26, 0.0))) == 1


def test_the_monitor_agrees_with_a_direct_computation(trained):
    sample = fgsm_jax.load_data(trained.config).test.part(slice(50))
    x, y, model = sample.images / np.float32(255), sample.labels, trained.classifier
    values = monitor.Monitor(
        sample, "test", 50, devices.mesh_of(), threat=fgsm_jax.Threat("linf", 0.1), batch_size=32
    )(model)
    gradient = jax.grad(lambda x: -jax.nn.log_softmax(model(x))[np.arange(50), y].sum())(x)
    attacked = np.clip(x + 0.1 * np.sign(gradient), 0, 1)
    norms = np.linalg.norm(gradient.reshape(50, -1), axis=1)
    assert values["clean_accuracy"] == (np.array(model(x)).argmax(1) == y).mean()
    assert values["fgsm_accuracy"] == (np.array(model(attacked)).argmax(1) == y).mean()
    assert values["gradient_norm"] == pytest.approx(norms.mean(), rel=1e-4)
    assert values["pgd_accuracy"] <= values["fgsm_accuracy"] < values["clean_accuracy"]
    assert 0 < values["gradient_alignment"] < 1


def test_only_a_model_that_had_learned_can_collapse():
    rising = history((0.11, 0.11), (0.15, 0.15), (0.12, 0.11), (0.12, 0.01), (0.4, 0.37), clean=0.5)
    assert collapse.first_epoch(rising) is None
    two_classes = [{"clean_accuracy": 0.5, "fgsm_accuracy": 0.5, "pgd_accuracy": 0.05}]
    assert not collapse.is_collapsed(two_classes, collapse.learned_accuracy(np.arange(256) % 2))


def test_a_collapse_lasts_until_pgd_accuracy_is_half_way_back():
    rows = history((0.45, 0.4), (0.7, 0.0), (0.3, 0.15), (0.4, 0.35))
    assert [collapse.onset(rows[:epoch]) for epoch in (1, 2, 3, 4)] == [None, 2, 2, None]
    assert (collapse.recovery_epoch(rows[:3]), collapse.recovery_epoch(rows)) == (None, 4)
