"""A model that attacks would make look too robust is corrected or refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import PGD, InputError, Transfer, evaluate
from fgsm_jax.evaluation import scheduler
from fgsm_jax.evaluation.square import Square
from fgsm_jax.experiment import workdir
from tests.support import linear_problem, tiny

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")

MODEL, IMAGES, LABELS, RADII = linear_problem(classes=5, scale=0.5)
EPS = float(np.median(RADII))
MASKED_MODELS = {
    "stop_gradient": lambda x: MODEL(jax.lax.stop_gradient(x)),
    "rounding": lambda x: MODEL(jnp.round(x * 4096) / 4096),
    "nan": lambda x: MODEL(x + jnp.sqrt(x - x)),
}


@pytest.fixture
def forbid_attacks(monkeypatch):
    monkeypatch.setattr(scheduler, "run", lambda *_: pytest.fail("an attack ran"))


@pytest.mark.usefixtures("forbid_attacks")
@pytest.mark.parametrize("suite", ["fgsm", "race", "autoattack"])
@pytest.mark.parametrize("model", MASKED_MODELS.values(), ids=MASKED_MODELS)
def test_useless_gradients_are_refused_before_any_attack(model, suite):
    with pytest.raises(InputError, match=r"BPDA.*square.*transfer.*allow_masked_gradients"):
        evaluate(model, IMAGES, LABELS, suite=suite)


def test_each_suggested_alternative_scores_a_masked_model():
    masked = MASKED_MODELS["rounding"]
    for model, suite in [
        (lambda x: MODEL(x + jax.lax.stop_gradient(jnp.round(x * 4096) / 4096 - x)), "cw-20-2"),
        (masked, Transfer(steps=20, loss="margin", source=MODEL)),
    ]:
        report = evaluate(model, IMAGES, LABELS, eps=EPS, suite=suite)
        np.testing.assert_array_equal(report.robust, RADII > EPS)
    assert evaluate(masked, IMAGES, LABELS, eps=EPS, suite=Square(100)).robust_accuracy < 1
    report = evaluate(masked, IMAGES, LABELS, suite="fgsm", allow_masked_gradients=True)
    assert report.settings["allow_masked_gradients"] and "masked_gradients" in report.warnings


@pytest.mark.usefixtures("forbid_attacks")
def test_a_transfer_source_needs_gradients():
    with pytest.raises(InputError, match="transfer source's input gradient"):
        evaluate(MODEL, IMAGES, LABELS, suite=Transfer(source=MASKED_MODELS["rounding"]))


def test_a_constant_model_is_rightly_robust():
    def predict_first_class(x):
        return jnp.zeros((len(x), 5)).at[:, 0].set(3.0)

    report = evaluate(predict_first_class, IMAGES, LABELS, suite="fgsm")
    np.testing.assert_array_equal(report.robust, LABELS == 0)


@pytest.mark.usefixtures("forbid_attacks")
@pytest.mark.parametrize(
    ("model", "suite", "message"),
    [
        (lambda x: MODEL(x) + np.random.default_rng().normal(size=5), "fgsm", "suite rand"),
        (lambda x: MODEL(x) - MODEL(x).mean(0), "fgsm", "other images in its batch"),
        (MODEL, "rand", "does not vary"),
        (lambda x: jax.nn.softmax(1e3 * MODEL(x)), "race", "saturated"),
        (lambda x: jax.nn.softmax(8 * MODEL(x).astype(jnp.float16)), "race", "saturated"),
        (lambda x: jax.nn.softmax(8 * MODEL(x).astype(jnp.float16)) * jnp.ones(5), "cw", "satur"),
    ],
)
def test_other_violations_are_refused(model, suite, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, IMAGES, LABELS, suite=suite)


def test_the_logarithm_of_probabilities_is_attacked():
    def compute_probabilities(x):
        return jax.nn.softmax(8 * MODEL(x))

    report = evaluate(compute_probabilities, IMAGES, LABELS, eps=EPS, suite="pgd-20-3")
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    assert report.settings["attacked_outputs"] == "log-probabilities"

    def compute_log_loss(probabilities, labels):
        return -jnp.log(jnp.take_along_axis(probabilities, labels[:, None], axis=1)[:, 0])

    suite = PGD(20, 3, loss=compute_log_loss)
    assert evaluate(compute_probabilities, IMAGES, LABELS, eps=EPS, suite=suite).robust.mean() < 0.7


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_apgd_ce_alone_is_followed_by_a_run_that_no_scale_weakens(scale):
    report = evaluate(lambda x: scale * MODEL(x), IMAGES, LABELS, eps=EPS, suite="apgd-ce")
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    assert list(report.accuracy_after) == ["apgd-ce", "apgd-margin"]


def test_a_short_pgd_reaches_eps():
    model, images, labels, radii = linear_problem()
    eps, suite = float(np.median(radii)), PGD(2, 1, random_start=False)
    report = evaluate(model, images, labels, eps=eps, suite=suite)
    np.testing.assert_array_equal(report.robust, radii > eps)


def test_l2_has_no_default_radius(tmp_path):
    for function in (evaluate, fgsm_jax.loss_surface):
        with pytest.raises(InputError, match="needs an eps"):
            function(MODEL, IMAGES, LABELS, norm="l2")
    config = tiny({"norm": "l2"})
    with pytest.raises(InputError, match="needs an eps"):
        fgsm_jax.train(config, tmp_path)
    with pytest.raises(InputError, match="needs an eps"):
        fgsm_jax.train(fgsm_jax.override(tiny({"eps": "8/255"}), {"norm": "l2"}), tmp_path)
    stated = fgsm_jax.override(config, {"eps": 0.5})
    assert "eps=0.5" in workdir.default("name", stated, base=config).name
    data = fgsm_jax.load_data(config := fgsm_jax.override(config, {"eps": 8 / 255}))
    assert fgsm_jax.make_trainer(config, data).threat == fgsm_jax.Threat("l2", 8 / 255)


def test_a_network_with_masked_gradients_is_refused_before_training(tmp_path):
    class Quantized(nn.Module):
        num_classes: int

        @nn.compact
        def __call__(self, images, train):
            return nn.Dense(self.num_classes)(jnp.round(images).reshape(len(images), -1))

    fields = {"model.name": Quantized, "eval.suites": "fgsm", "monitor.size": 0}
    with pytest.raises(InputError, match="input gradient is zero"):
        fgsm_jax.train(tiny(fields), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()
    run = fgsm_jax.train(tiny(fields | {"eval.allow_masked_gradients": True}), tmp_path)
    assert "masked_gradients" in run.results["reports"]["fgsm"]["warnings"]
    with pytest.raises(InputError, match="input gradient is zero"):
        fgsm_jax.train(tiny(fields), tmp_path)
