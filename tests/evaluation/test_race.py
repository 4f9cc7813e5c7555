"""`race`, on models whose robustness is known in closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import reference_models
from fgsm_jax import evaluate
from fgsm_jax.evaluation import scheduler
from tests.evaluation.test_hosts import on_hosts
from tests.support import linear_problem

pytestmark = [
    pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning"),
    pytest.mark.usefixtures("one_device"),
]


@pytest.mark.parametrize("classes", [2, 10, 1000])
@pytest.mark.slow_after_first
def test_it_finds_every_break_within_its_budget(classes):
    model, images, labels, radii = linear_problem(128, classes)
    eps = float(np.median(radii))
    report = evaluate(model, images, labels, eps=eps, suite="race")
    np.testing.assert_array_equal(report.robust, radii > eps)
    # The ranking by distance takes 64 probes, and adds 15 lanes of 6 passes.
    ranking_passes = (64 + 15 * 6) * len(images) * (classes == 1000)
    assert report.passes - ranking_passes <= 400 * report.robust.sum()
    assert f"{report.passes:,} passes. It is not the standard AutoAttack" in repr(report)
    assert "square" not in report.accuracy_after


@pytest.mark.slow
def test_under_l2():
    model, images, labels, _ = linear_problem(64, 10)
    weights = jax.jacobian(lambda x: model(x[None])[0])(images[0]).reshape(10, -1)
    logits = np.asarray(model(images))
    normals = np.linalg.norm(weights[labels, None] - weights, axis=2)
    distances = (logits.max(axis=1, keepdims=True) - logits) / (normals + 1e-12)
    radii = np.sort(distances, axis=1)[:, 1]
    eps = float(np.median(radii))
    report = evaluate(model, images, labels, eps=eps, norm="l2", suite="race")
    np.testing.assert_array_equal(report.robust, radii > eps)


@pytest.mark.parametrize(
    "hide",
    [
        lambda x: jnp.round(x * 1000) / 1000,
        lambda x: jax.lax.stop_gradient(2 * x) - x,
        pytest.param(lambda x: x + 1e-5 * jnp.sin(1e6 * x), marks=pytest.mark.slow),
    ],
    ids=["zero", "reversed", "noisy"],
)
@pytest.mark.slow_after_first
def test_misleading_gradients_bring_in_autoattacks_own_attacks(hide):
    model, images, labels, radii = linear_problem(32, 4)
    eps = float(np.median(radii))
    options = {"eps": eps, "suite": "race", "allow_masked_gradients": True}
    report = evaluate(lambda x: model(hide(x)), images, labels, **options)
    assert report.accuracy_after["round 5"] > 0.6 and "square_beats_gradients" in report.warnings
    # Square never repaints the last row or column, which in so small an image is much.
    assert not report.robust[radii < 0.7 * eps].any() and report.robust[radii > 1.1 * eps].all()
    assert {"square", "apgd-t"} <= report.accuracy_after.keys()


@pytest.mark.slow
def test_hosts_and_a_resumption_make_the_same_runs(tmp_path, monkeypatch):
    model, images, labels, radii = linear_problem(40, 10)

    def race(*_, **options):
        eps = float(np.median(radii))
        return evaluate(
            lambda x: model(jnp.sin(x)), images, labels, eps=eps, suite="race", **options
        )

    expected, step, steps = race(), scheduler._Block._step, []

    def stopping(self):
        steps.append(self._attack.name)
        if len(steps) == 150:
            raise KeyboardInterrupt
        return step(self)

    monkeypatch.setattr(scheduler._Block, "_step", stopping)
    with pytest.raises(KeyboardInterrupt):
        race(progress_dir=tmp_path)
    resumed = race(progress_dir=tmp_path)
    assert steps[150] == steps[149] != "round 1"
    for report in (resumed, *on_hosts(2, race, monkeypatch)):
        assert report.accuracy_after == expected.accuracy_after
        # Only the lanes that were chosen have improved their points.
        kept = expected.robust
        np.testing.assert_allclose(report.adversarial[kept], expected.adversarial[kept], atol=1e-6)


@pytest.mark.slow
def test_it_breaks_what_the_official_suite_broke(shared, real_data):
    model = reference_models.load("cifar10_resnet2b", shared / "reference", real_data)
    images, labels = model.images[model.rows], model.labels[model.rows]
    report = evaluate(model.jax_model, images, labels, eps=model.eps, suite="race")
    assert report.robust.sum() <= model.verdicts["autoattack"].sum(axis=1).max()
    assert report.passes <= 400 * report.robust.sum()
