"""`evaluate` on models whose robustness is known in closed form."""

import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fgsm_jax
from fgsm_jax import PGD, InputError, evaluate
from fgsm_jax.evaluation.apgd import APGD
from fgsm_jax.evaluation.attack import Attack
from fgsm_jax.evaluation.fab import FAB
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.evaluation.report import wilson_interval
from fgsm_jax.evaluation.square import Square
from tests.support import EPS, linear_problem

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")

SHORT_AUTOATTACK = [APGD(steps=20), APGD(True, steps=20), FAB(10), Square(200)]
GREY = np.full((10, 6, 6, 1), 0.5, np.float32)
GREY[:, 0, 0, 0] = np.arange(10) / 10
ZEROS = np.zeros(10, int)


def tripwire(images):
    """Class 0, until the last pixel rises."""
    return jnp.stack([0.51 + 0 * images[:, -1, -1, 0], images[:, -1, -1, 0]], axis=1)


@dataclasses.dataclass(frozen=True)
class Scripted(Attack):
    """Trips the wire for `victims` at its middle step only, and only from the clean image."""

    victims: tuple
    name: str = "scripted"
    length: int = 5

    def init(self, task):
        return task.images

    def is_victim(self, task):
        return jnp.isin(jnp.round(10 * task.images[:, 0, 0, 0]), jnp.array(self.victims))

    def query(self, task, state, count):
        return state.at[:, -1, -1, 0].add(task.threat.eps * (self.is_victim(task) & (count == 2)))

    def step(self, task, state, count, answer):
        return state


@dataclasses.dataclass(frozen=True)
class HalfEachRestart(Scripted):
    def runs(self, num_classes):
        return 2

    def targets(self, labels, rivals):
        return rivals

    def is_victim(self, task):
        # With three classes, the first run's target is 1 and the second's is 2.
        return (task.images[:, 0, 0, 0] < 0.45) == (task.targets == 1)


def test_any_iterate_of_any_restart_breaks_an_example():
    def three_classes(images):
        return jnp.pad(tripwire(images), ((0, 0), (0, 1)))

    report = evaluate(three_classes, GREY, ZEROS, suite=HalfEachRestart(()), batch_size=4)
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)


def test_the_result_is_the_worst_case_of_each_example():
    report = evaluate(
        tripwire, GREY, ZEROS, suite=[Scripted((0, 1, 2), "a"), Scripted((2, 3), "b")]
    )
    assert report.accuracy_after == {"a": 0.7, "b": 0.6}
    assert report.robust.tolist() == [False] * 4 + [True] * 6


def test_an_example_retires_only_on_a_confirmed_point(monkeypatch):
    # The first claims are refuted, as if low precision had made them. The attack must go on.
    model, images, labels, radii = linear_problem()
    is_right, refuted = AttackedModel.is_right, []

    def doubting(self, points, labels):
        refuted.append(len(points))
        return is_right(self, points, labels) | (len(refuted) == 1)

    monkeypatch.setattr(AttackedModel, "is_right", doubting)
    report = evaluate(model, images, labels, eps=0.1, suite="pgd-10-1")
    np.testing.assert_array_equal(report.robust, radii > 0.1)
    # The second attempt ran to its end, and so reached the corner of the ball.
    changes = np.abs(report.adversarial - images)
    assert refuted[1] == refuted[0] == (radii <= 0.1).sum() and np.median(changes) > 0.099


@pytest.mark.parametrize("suite", ["fgsm", "pgd-50-10", "apgd-ce", "fab-t"])
def test_two_linear_classes_match_the_closed_form(suite):
    model, images, labels, radii = linear_problem()
    report = evaluate(model, images, labels, eps=0.02, suite=suite)
    assert 0.1 < report.robust_accuracy < 0.9
    np.testing.assert_array_equal(report.robust, radii > 0.02)
    assert not report.warnings


@pytest.mark.parametrize(("classes", "targets"), [(2, 1), (3, 2), (8, 7), (100, 9)])
@pytest.mark.slow_after_first
def test_autoattack_with_any_number_of_classes(classes, targets):
    model, images, labels, radii = linear_problem(classes=classes)
    eps = float(np.median(radii))
    report = evaluate(model, images, labels, eps=eps, suite=SHORT_AUTOATTACK)
    np.testing.assert_array_equal(report.robust, radii > eps)
    assert [attack["runs"] for attack in report.settings["attacks"]] == [1, targets, targets, 1]
    assert set(report.warnings) == ({"non_standard"} if classes < 4 else set())


@pytest.mark.parametrize(("classes", "suite"), [(8, SHORT_AUTOATTACK), (2, "pgd-10-1")])
def test_saturated_logits_weaken_no_suite(classes, suite):
    model, images, labels, radii = linear_problem(classes=classes, scale=1000)
    eps = float(np.median(radii))
    np.testing.assert_array_equal(
        evaluate(model, images, labels, eps=eps, suite=suite).robust, radii > eps
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_after_first
def test_every_attack_stays_in_the_ball_and_its_images_rescore(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 12), *rng.integers(2, 9, 2), rng.integers(1, 5))
    images = rng.choice(np.float32([0, 1, 0.5, 0.01]), shape)
    weights, eps = rng.normal(size=(images[0].size, 5)).astype(np.float32), rng.uniform(0.05, 0.9)

    def model(x):
        # Normalising inside the model leaves eps in pixels.
        return jnp.sin(((x - 0.5) / 0.25).reshape(len(x), -1) @ weights / 10)

    labels = np.argmax(model(images), 1)
    attacks = [PGD(5, 2), *SHORT_AUTOATTACK]
    for attack in attacks[seed % 2 :: 2]:
        report = evaluate(model, images, labels, eps=eps, suite=attack)
        report.save(tmp_path)
        saved = np.load(tmp_path / "adversarial.npz")["adversarial"]
        assert report.robust_accuracy < 1
        assert saved.min() >= 0 and saved.max() <= 1 and np.abs(saved - images).max() <= eps + 1e-6
        np.testing.assert_array_equal(np.argmax(model(saved), 1) == labels, report.robust)
        rounded = np.argmax(model(np.round(saved * 255) / 255), 1) == labels
        assert (
            json.loads((tmp_path / "report.json").read_text())["rounded_accuracy"] == rounded.mean()
        )


def test_eps_is_in_pixels_for_a_model_that_normalises(trained):
    images, labels = fgsm_jax.load_data(trained.config).test
    report = evaluate(trained.classifier, images, labels, eps="8/255", suite="fgsm")
    assert trained.classifier.network.std[0] < 0.5
    assert np.abs(report.adversarial - images / 255).max() == pytest.approx(EPS, abs=1e-6)
    with pytest.raises(InputError, match=r"\(360, 8, 8, 1\)"):
        evaluate(trained.classifier, images.transpose(0, 3, 1, 2), labels)


def test_a_last_partial_batch_counts_and_padding_does_not():
    report = evaluate(tripwire, GREY, [0] * 8 + [1] * 2, eps=0.001, suite="fgsm", batch_size=4)
    assert (report.count, report.clean_accuracy, report.robust_accuracy) == (10, 0.8, 0.8)


@pytest.mark.slow
def test_verdicts_depend_on_the_seed_and_not_on_devices_or_batches(monkeypatch):
    model, images, labels, _ = linear_problem(13, classes=8)

    def verdicts(**options):
        suite = [PGD(1, 2, step_size=0), Square(3)]
        return evaluate(model, images, labels, eps=0.12, suite=suite, **options).robust.tolist()

    expected = verdicts()
    assert verdicts(batch_size=4) == expected != verdicts(seed=1)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    assert verdicts(batch_size=5) == expected


def test_a_ball_of_no_size_and_a_model_that_is_always_wrong():
    model, images, labels, _ = linear_problem()
    report = evaluate(model, images, labels, eps=0)
    np.testing.assert_array_equal(report.adversarial, images)
    assert report.robust_accuracy == report.clean_accuracy == 1
    assert evaluate(model, images, 1 - labels).robust_accuracy == 0


def test_a_function_is_traced_again_when_what_it_reads_has_changed():
    model, images, labels, _ = linear_problem()
    sign = 1

    def reads_a_variable(x):
        return sign * model(x)

    assert evaluate(reads_a_variable, images, labels, eps=0).clean_accuracy == 1
    sign = -1
    assert evaluate(reads_a_variable, images, labels, eps=0).clean_accuracy == 0


def test_pgd_follows_a_users_loss():
    model, images, labels, _ = linear_problem()
    helpful = PGD(5, 1, random_start=False, loss=lambda z, y: z[jnp.arange(len(y)), y])
    assert evaluate(model, images, labels, eps=0.1, suite=helpful).robust_accuracy == 1


def test_the_interval_of_47_percent_of_1000():
    assert wilson_interval(0.47, 1000) == pytest.approx((0.4393, 0.5010), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"suite": "auto_attack"}, "'autoattack'"),
        ({"labels": np.full(24, 2)}, "0-1"),
        ({"images": np.full((24, 6, 6, 3), 200.0)}, "divided by 255"),
        ({"classifier": lambda x: x.sum((1, 2, 3))}, "shape"),
    ],
)
def test_bad_input(change, message):
    model, images, labels, _ = linear_problem()
    with pytest.raises(InputError, match=message):
        evaluate(**{"classifier": model, "images": images, "labels": labels, **change})


@pytest.mark.parametrize("suite", ["fgsm", "pgd-10-2", "apgd-ce"])
def test_a_robust_example_carries_the_strongest_point_there_is(suite):
    model, images, labels, radii = linear_problem()
    report = evaluate(model, images, labels, eps=0.02, suite=suite)
    uphill = jax.grad(lambda x: ((1 - 2 * labels) * jnp.diff(model(x))[:, 0]).sum())(images)
    corner = images + 0.02 * np.sign(uphill)
    np.testing.assert_allclose(report.adversarial[radii > 0.02], corner[radii > 0.02], atol=1e-6)
    np.testing.assert_array_equal(report.adversarial_predictions == labels, radii > 0.02)


@pytest.mark.parametrize("attack", [FAB(5), Square(20)])
@pytest.mark.slow_after_first
def test_no_attacked_example_comes_back_unchanged(attack):
    model, images, labels, _ = linear_problem(classes=4)
    report = evaluate(model, images, labels, eps=0.005, suite=attack)
    assert report.robust.any() and (report.adversarial != images).any((1, 2, 3)).all()
    captions = [axes.get_xlabel() for axes in report.figure(24).axes[24:48]]
    assert sorted(captions) == sorted(f"predicted {c}" for c in model(report.adversarial).argmax(1))


def test_the_batch_size_is_only_an_upper_limit():
    model, images, labels, _ = linear_problem(20)
    for limit, most in [(200_000, 64), (7, 7)]:
        sizes = []

        def watched(x, sizes=sizes):
            sizes.append(len(x) * jax.local_device_count())
            return model(x)

        evaluate(watched, images, labels, suite="pgd-2-2", batch_size=limit)
        # The check for randomness needs two rows on a device.
        assert max(sizes) <= max(most, 2 * jax.local_device_count())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z, features: (z, features),
        lambda z, features: [z, {"features": features}],
        lambda z, features: {"features": features, "logits": z},
        lambda z, features: types.SimpleNamespace(logits=z),
    ],
)
def test_logits_are_found_among_other_outputs(wrap):
    model, images, labels, radii = linear_problem()
    report = evaluate(
        lambda x: wrap(model(x), x.reshape(len(x), -1)), images, labels, eps=0.02, suite="fgsm"
    )
    np.testing.assert_array_equal(report.robust, radii > 0.02)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x.reshape(len(x), -1), x[:, 0, 0]), "returns the logits alone"),
        (lambda x: {"scores": x[:, 0, 0]}, "scores"),
        (lambda x: x @ np.ones((5, 2)), r"test_evaluate\.py, line \d+: TypeError"),
        (lambda x, train: x, "train"),
        (lambda x: np.asarray(x), "JAX function"),
    ],
)
def test_a_model_that_cannot_be_read_is_explained(model, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, *linear_problem()[1:3])


def test_pgd_takes_its_loss_by_name():
    model, images, labels, radii = linear_problem(classes=8)
    report = evaluate(model, images, labels, eps=0.01, suite=PGD(20, 5, loss="cw"))
    np.testing.assert_array_equal(report.robust, radii > 0.01)
    assert report.settings["attacks"][0]["loss"] == "margin"
    for faulty in ({"loss": "hinge"}, {"steps": "10"}, {"steps": 2.5}):
        with pytest.raises(InputError, match="PGD"):
            PGD(**faulty)
