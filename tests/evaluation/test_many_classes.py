"""`race` finds classes that a ranking by clean logit misses, and leaves flat regions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fgsm_jax import evaluate
from fgsm_jax.evaluation import scheduler

pytestmark = [
    pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning"),
    pytest.mark.usefixtures("one_device"),
]

IMAGE_SHAPE = (8, 8, 3)


def make_linear_problem(class_count, norm, seed, scales, biases=0.0):
    """Returns a model, images, its own labels, and each image's exact distance to the boundary."""
    rng = np.random.default_rng(seed)
    weights = (rng.normal(size=(class_count, 192)) * scales[:, None]).astype(np.float32)
    images = rng.uniform(0.4, 0.6, (128, *IMAGE_SHAPE)).astype(np.float32)
    logits = (images.reshape(128, -1) - 0.5).astype(float) @ weights.T + biases
    labels = logits.argmax(axis=1)
    slopes = np.linalg.norm(weights[labels, None] - weights, 1 if norm == "linf" else 2, axis=2)
    margins = logits.max(axis=1, keepdims=True) - logits
    distances = np.where(slopes > 0, margins / np.maximum(slopes, 1e-12), np.inf).min(axis=1)

    def compute_logits(x):
        return (x.reshape(len(x), -1) - 0.5) @ weights.T + np.float32(biases)

    return compute_logits, images, labels, distances


def make_steep_problem():
    is_steep = np.arange(100) >= 80
    return make_linear_problem(100, "linf", 0, np.where(is_steep, 8.0, 1.0), -20.0 * is_steep)


def test_race_finds_classes_with_a_low_logit_and_a_steep_slope():
    model, images, labels, distances = make_steep_problem()
    eps = float(np.quantile(distances, 0.75))
    report = evaluate(model, images, labels, eps=eps, suite="race")
    assert 32 <= report.robust.sum() <= 34 and (distances > eps).sum() == 32


@pytest.mark.slow
def test_apgd_t_keeps_the_standard_targets_after_race(monkeypatch):
    model, images, labels, _ = make_steep_problem()
    targets, build_tables = {}, scheduler.tables

    def record_targets(attack, *arguments):
        work, findings = build_tables(attack, *arguments)
        targets[attack.name] = set(work.targets[work.numbers[work.examples] == 0].tolist())
        return work, findings

    monkeypatch.setattr(scheduler, "tables", record_targets)
    evaluate(model, images[:1], labels[:1], eps=1e-6, suite=["race", "apgd-t"])
    assert targets["apgd-t"] == set(np.argsort(-model(images[:1])[0])[1:10].tolist())


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("seed", "class_count"), [*enumerate([1000, 2, 17, 32, 300])])
@pytest.mark.slow_after_first
def test_race_matches_the_closed_form_for_any_weight_norms(seed, class_count, norm):
    rng = np.random.default_rng([seed, 1])
    scales = np.exp(rng.normal(0, rng.uniform(0.2, 1.5), class_count))
    biases = -rng.uniform(1, 4) * scales
    model, images, labels, distances = make_linear_problem(class_count, norm, seed, scales, biases)
    eps = float(np.median(distances))
    assert eps < (0.4 if norm == "linf" else 1.2), "the closed form ignores the pixel range"
    report = evaluate(model, images, labels, eps=eps, norm=norm, suite="race")
    assert report.robust[distances > eps].all()
    assert report.robust.sum() <= (distances > eps).sum() + 2


@pytest.mark.slow
def test_race_leaves_a_region_of_zero_gradient():
    rng = np.random.default_rng(0)
    eps, weights = 8 / 255, rng.normal(size=(192, 16)).astype(np.float32)
    images = (0.5 + rng.uniform(-1e-3, 1e-3, (32, *IMAGE_SHAPE))).astype(np.float32)

    def compute_logits(x):
        # No unit is active at a clean image, and one alone can reach about 4.3.
        active = jax.nn.relu((x.reshape(len(x), -1) - 0.5) @ weights - 0.5).max(axis=1)
        return jnp.stack([jnp.full(len(x), 4.0), active], axis=1)

    assert not jax.grad(lambda x: compute_logits(x).sum())(images).any()
    assert eps * np.abs(weights).sum(axis=0).min() - 0.5 > 3.5
    labels = np.zeros(32, int)
    race, apgd = (evaluate(compute_logits, images, labels, suite=s) for s in ("race", "apgd"))
    assert race.robust.sum() <= min(apgd.robust.sum(), 2)
