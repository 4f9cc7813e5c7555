"""The L2 threat, on a linear model whose robustness is known in closed form."""

import jax
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import InputError, Threat, evaluate, randomness
from fgsm_jax.evaluation import square_l2
from fgsm_jax.evaluation.square import Square
from fgsm_jax.main import main
from tests import support

MODEL, IMAGES, LABELS, _ = support.linear_problem()
LEAD = np.diff(MODEL(IMAGES))[:, 0]
RADII = np.abs(LEAD) / np.linalg.norm(
    jax.grad(lambda x: (lambda z: z[0, 1] - z[0, 0])(MODEL(x)))(IMAGES[:1])
)

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")


@pytest.mark.parametrize("suite", ["fgsm", "pgd-50-1", "apgd-ce", "fab-t", Square(3000)])
@pytest.mark.slow_after_first
def test_each_attack_matches_the_closed_form_and_stays_in_the_ball(suite):
    # A radius in the widest gap near the median, which a random search can resolve.
    middle = np.sort(RADII)[6:18]
    eps = float(middle[np.diff(middle).argmax() + 1] * 0.99)
    report = evaluate(MODEL, IMAGES, LABELS, eps=eps, norm="L2", suite=suite)
    lengths = np.linalg.norm((report.adversarial - IMAGES).reshape(24, -1), axis=1)
    assert lengths.max() <= eps + 1e-5 and report.to_dict()["norm"] == "l2"
    missed = report.robust & (eps > RADII)
    assert report.robust[eps < RADII].all() and missed.sum() <= 3 * isinstance(suite, Square)


def test_the_pattern_of_square():
    expected = [[0.1361, 0.6804, 0.1361], [-0.1291] * 3, [-0.1291, -0.6455, -0.1291]]
    np.testing.assert_allclose(square_l2.pattern(3), expected, atol=1e-4)


def test_samples_have_uniform_lengths_and_no_preferred_direction():
    draw = randomness.drawing(jax.random.split(jax.random.key(0), 4000))
    changes = np.array(Threat("l2", 2.0).sample(draw, (2, 2, 3))).reshape(4000, -1)
    lengths = np.linalg.norm(changes, axis=1)
    np.testing.assert_allclose(np.quantile(lengths, [0.25, 0.5, 1]), [0.5, 1, 2], atol=0.06)
    np.testing.assert_allclose(np.cov((changes / lengths[:, None]).T), np.eye(12) / 12, atol=0.01)


def test_radii_are_checked_against_their_norm():
    assert Threat.parse(2, "3") == Threat("l2", 3.0)
    for norm, eps in [("linf", 3), ("l2", 128), ("l1", 0.5)]:
        with pytest.raises(InputError):
            Threat.parse(norm, eps)


@pytest.mark.slow
def test_an_l2_run_is_monitored_evaluated_and_exported_in_l2(elsewhere, capsys):
    changes = {"eps": 1.0, "eval.suites": "pgd-10-1", "eval.size": 64, "train.epochs": 4}
    run = fgsm_jax.train(support.tiny(changes, ["digits", "l2", "fast"]), "run")
    assert "L2 eps 1" in repr(run) and run.results["reports"]["pgd-10-1"]["norm"] == "l2"
    fgsm_jax.export("run", "export")
    again = fgsm_jax.evaluate_run("export", {"eval.suites": "pgd-10-1", "eval.size": 64})
    assert (again["norm"], again["robust_accuracy"]) == ("l2", run.robust_accuracy)
    assert main(["evaluate", "run", "--norm=linf"]) == 2
    assert main(["evaluate", "run", "--norm=linf", "--eps=8/255"]) == 0
    assert "at eps 8/255" in capsys.readouterr().out
