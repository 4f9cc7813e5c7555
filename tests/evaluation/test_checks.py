import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fgsm_jax import PGD, RobustnessWarning, evaluate
from fgsm_jax.evaluation.apgd import APGD
from fgsm_jax.evaluation.square import Square
from tests.support import linear_problem

MODEL, IMAGES, LABELS, _ = linear_problem(classes=5)


def warned(model, labels=LABELS, **options):
    with pytest.warns(RobustnessWarning):
        return evaluate(model, IMAGES, labels, allow_masked_gradients=True, **options)


@pytest.mark.parametrize(
    "masked",
    [lambda x: MODEL(jax.lax.stop_gradient(x)), lambda x: MODEL(jnp.round(x * 255) / 255)],
    ids=["stop_gradient", "rounding"],
)
def test_masked_gradients_are_found_and_saved(masked):
    report = warned(masked, suite=[APGD(True, steps=5), Square(300)])
    assert set(report.to_dict()["warnings"]) == {
        "masked_gradients",
        "zero_gradients",
        "square_beats_gradients",
    }


@pytest.mark.parametrize(
    ("model", "check"),
    [
        (lambda x: jax.nn.softmax(MODEL(x)), "softmax_outputs"),
        (lambda x: MODEL(x) + np.random.default_rng().normal(size=5), "random_model"),
        (lambda x: MODEL(x) - MODEL(x).mean(0), "batch_dependence"),
    ],
)
def test_each_kind_of_unsuitable_model_has_its_warning(model, check):
    assert set(warned(model, eps=0).warnings) == {check}


def test_nan_logits_are_never_right():
    report = warned(lambda x: MODEL(x) * jnp.nan, labels=0 * LABELS, suite="fgsm")
    assert (report.clean_accuracy, report.robust_accuracy, report.non_finite) == (0, 0, 24)


@pytest.mark.parametrize("suite", ["pgd-5-1", "fab-t"])
def test_a_nan_gradient_never_reaches_an_image(suite):
    report = warned(lambda x: MODEL(x + jnp.sqrt(x - x)), suite=suite)
    assert "nan_gradients" in report.warnings
    assert np.isfinite(report.adversarial).all()


def test_steps_that_cannot_search_the_ball():
    short = PGD(steps=2, restarts=1, step_size="1/255", random_start=False)
    assert set(warned(MODEL, suite=short).warnings) == {"short_attack"}
    assert set(warned(MODEL, suite=PGD(20, 1, 0.1)).warnings) == {"overshooting_attack"}
    assert (PGD().steps, PGD().restarts, PGD().size(8 / 255)) == (50, 10, 2 / 255)


@pytest.mark.parametrize("classes", [10, 200])
@pytest.mark.parametrize("scale", [1e-6, 1e-2, 1e6])
@pytest.mark.slow_after_first
def test_scale_does_not_weaken_pgd(classes, scale):
    model, images, labels, radii = linear_problem(64, classes, scale=scale)
    eps = float(np.quantile(radii, 0.75))
    np.testing.assert_array_equal(
        evaluate(model, images, labels, eps=eps, suite="pgd-20-10").robust, radii > eps
    )


def test_fgsm_alone_is_repeated_on_the_margin_of_flat_logits():
    report = evaluate(lambda x: 1e-6 * MODEL(x), IMAGES, LABELS, eps=0.01, suite="fgsm")
    assert report.accuracy_after["fgsm-margin"] < report.accuracy_after["fgsm"]


def test_apgd_ce_alone_notices_masked_gradients():
    report = warned(lambda x: MODEL(jax.lax.stop_gradient(x)), suite=APGD(steps=3))
    assert "zero_gradients" in report.warnings


@pytest.mark.parametrize("batch_size", [None, 1])
def test_noise_from_a_fixed_key_is_found(batch_size):
    key = jax.random.key(0)

    def noisy(x):
        return MODEL(x + 0.01 * jax.random.normal(key, x.shape))

    assert set(warned(noisy, eps=0, batch_size=batch_size).warnings) == {"random_model"}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_softmax_in_half_precision_is_found(dtype):
    report = warned(lambda x: jax.nn.softmax(MODEL(x).astype(dtype)), eps=0)
    assert set(report.warnings) == {"softmax_outputs"}
