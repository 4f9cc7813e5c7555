"""PyTorch, NNX and randomised models, and the evaluations that reviewers ask for."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import fgsm_jax
from fgsm_jax import InputError, Transfer, evaluate
from fgsm_jax.evaluation.randomized import AveragedAPGD
from fgsm_jax.main import main
from tests.support import linear_problem

pytestmark = pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")

MODEL, IMAGES, LABELS, RADII = linear_problem(classes=5)
EPS = float(np.median(RADII))
WEIGHTS = np.array(jax.jacobian(lambda x: MODEL(x[None])[0])(IMAGES[0]))
BIAS = np.array(MODEL(0 * IMAGES)[0])
SHORT_RAND = [AveragedAPGD(steps=8), AveragedAPGD(steps=8, on_dlr=True)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def module(torch):
    convolution = torch.nn.Conv2d(3, 5, 6)
    convolution.weight.data = torch.tensor(WEIGHTS).permute(0, 3, 1, 2).contiguous()
    convolution.bias.data = torch.tensor(BIAS)
    return torch.nn.Sequential(
        convolution, torch.nn.BatchNorm2d(5, 1e-12), torch.nn.Flatten()
    ).eval()


@pytest.mark.parametrize("suite", ["race", "cw-20-2", "apgd-t"])
@pytest.mark.slow_after_first
def test_a_module_takes_tensors_and_gives_images_in_their_layout(torch, module, suite, tmp_path):
    x, y = torch.tensor(IMAGES).permute(0, 3, 1, 2).requires_grad_(), torch.tensor(LABELS)
    with torch.inference_mode():
        report = evaluate(module, x, y, eps=EPS, suite=suite)
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    rescored = module(torch.tensor(report.adversarial)).argmax(1) == y
    np.testing.assert_array_equal(rescored, report.robust)
    assert all(each.grad is None and each.requires_grad for each in module.parameters())
    report.save(tmp_path)


def test_a_module_takes_nhwc_arrays_in_any_precision(module):
    report = evaluate(module.double(), IMAGES, LABELS, eps=EPS, suite="cw-20-2")
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    assert report.adversarial.shape == IMAGES.shape
    assert report.settings["verdict_precision"] == "float64"


def test_a_module_in_training_mode_is_refused_before_it_changes(module):
    with pytest.raises(InputError, match=r"layer 1 is in training mode. Call model.eval\(\)"):
        evaluate(module.train(), IMAGES, LABELS)
    assert module[1].num_batches_tracked == 0


def test_a_module_without_gradients_is_refused_and_one_that_fails_is_explained(torch, module):
    class Detached(torch.nn.Module):
        def forward(self, images):
            return {"logits": module(images.mul_(1).detach())}

    with pytest.raises(InputError, match="input gradient is zero"):
        evaluate(Detached().eval(), IMAGES, LABELS, suite="fgsm")
    with pytest.raises(InputError, match=r"shape \(2, 1, 6, 6\)"):
        evaluate(module, IMAGES[..., :1], LABELS)


class Dense(nnx.Module):
    def __init__(self, rate):
        self.dropout = nnx.Dropout(rate, rngs=nnx.Rngs(0))
        self.weights = nnx.Param(jnp.asarray(WEIGHTS.reshape(5, -1).T))

    def __call__(self, images):
        return self.dropout(images.reshape(len(images), -1) - 0.5) @ self.weights[...] + MODEL(
            0 * images + 0.5
        )


def test_an_nnx_module():
    model = Dense(0.01)
    with pytest.raises(InputError, match="dropout is in training mode"):
        evaluate(model, IMAGES, LABELS)
    assert not evaluate(model, IMAGES, LABELS, eps=0, suite="rand").warnings
    model.eval()
    report = evaluate(model, IMAGES, LABELS, eps=EPS, suite="cw-20-2")
    np.testing.assert_array_equal(report.robust, RADII > EPS)


def test_rand_averages_away_noise_that_blinds_one_gradient():
    model, images, labels, radii = linear_problem(64)
    eps, typical = (
        float(np.median(radii)),
        np.abs(jax.grad(lambda x: jnp.diff(model(x)).sum())(images)).mean(),
    )

    def noisy(x, key):
        # The logits are nearly exact, but each gradient is mostly noise.
        noise = (
            2 * typical * jax.random.normal(key, x.shape) * (x - jax.lax.stop_gradient(x) + 1e-5)
        )
        return model(x).at[:, 0].add(noise.sum((1, 2, 3)))

    class OneDraw(AveragedAPGD):
        draws = 1

    report = evaluate(noisy, images, labels, eps=eps, suite=SHORT_RAND)
    assert not report.robust[radii < 0.85 * eps].any() and report.robust[radii > 1.02 * eps].all()
    assert report.mean_accuracy == pytest.approx(report.robust_accuracy, abs=0.02)
    blind = evaluate(noisy, images, labels, eps=eps, suite=OneDraw(steps=8))
    assert blind.robust_accuracy > report.robust_accuracy + 0.05
    with pytest.raises(InputError, match="suite rand"):
        evaluate(noisy, images, labels)


def test_rand_judges_by_single_draws_and_also_gives_the_mean():
    def coin(images, key):
        is_wrong = jax.random.uniform(key, (len(images),)) < 0.2
        return jax.nn.one_hot(is_wrong.astype(int), 2) * 3 + 0 * images[:, :1, 0, 0]

    images, labels = np.zeros((1000, 2, 2, 1)), np.zeros(1000, int)
    report = evaluate(coin, images, labels, suite=SHORT_RAND, allow_masked_gradients=True)
    # As in the official code, a survivor passes the clean draw and one for each attack.
    assert report.robust_accuracy == pytest.approx(0.8**3, abs=0.05)
    assert report.mean_accuracy == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("source_in_pytorch", [False, True])
def test_a_transfer_attack_needs_no_gradient_of_its_target(source_in_pytorch, request):
    source = request.getfixturevalue("module") if source_in_pytorch else MODEL
    attack = Transfer(20, 2, loss="margin", source=source)
    report = evaluate(
        lambda x: MODEL(jax.lax.stop_gradient(x)), IMAGES, LABELS, eps=EPS, suite=attack
    )
    np.testing.assert_array_equal(report.robust, RADII > EPS)
    assert not report.warnings


def test_fooling_the_source_alone_breaks_nothing():
    report = evaluate(
        MODEL, IMAGES, LABELS, eps=RADII.min() / 2, suite=Transfer(source=lambda x: -MODEL(x))
    )
    assert report.robust.all()
    with pytest.raises(InputError, match="has 2 classes"):
        evaluate(MODEL, IMAGES, LABELS, suite=Transfer(source=linear_problem()[0]))


def test_accuracy_by_class():
    report = evaluate(MODEL, IMAGES, LABELS, eps=EPS, suite="cw-20-2")
    expected = {label: (RADII > EPS)[label == LABELS].mean() for label in set(LABELS)}
    assert {label: row["robust_accuracy"] for label, row in report.by_class.items()} == expected
    assert f"with {min(expected.values()):.2%} of" in repr(report)


def test_the_loss_surface_of_two_linear_classes():
    model, images, labels, radii = linear_problem()
    surface = fgsm_jax.loss_surface(model, images, labels, eps=0.02)
    clean = np.abs(np.diff(model(images)))[:4]
    margins = clean * (1 - 0.02 * surface.steps / radii[:4, None])
    np.testing.assert_allclose(surface.margin[:, 10], margins, atol=1e-4)
    np.testing.assert_allclose(surface.loss[:, 10], -scipy.special.log_expit(margins), atol=1e-4)


@pytest.mark.slow
def test_the_command_takes_code_and_a_source_and_draws_the_surface(
    torch, trained, elsewhere, monkeypatch
):
    fgsm_jax.export(trained.classifier, "export")
    pathlib.Path("my_models.py").write_text(
        "import runpy\n"
        "def build():\n"
        "    return runpy.run_path('export/model.py')['load']('export')\n"
    )
    monkeypatch.syspath_prepend(".")
    flags = ["--config.data.name=digits", "--config.eval.size=64", "--eps=0.1", "--out=out"]

    def accuracies(*words):
        assert main(["evaluate", *words, *flags]) == 0
        return json.loads(pathlib.Path("out/evaluation.json").read_text())[0]["robust_accuracy"]

    # Each attack has random starts of its own, so it is compared with itself on the JAX model.
    images, labels = fgsm_jax.load_data(trained.config).test.part(slice(64))
    attacks = {"pgd-50-1": "pgd-50-1", "transfer": Transfer(source=trained.classifier)}
    expected = {
        name: evaluate(trained.classifier, images, labels, eps=0.1, suite=suite).robust_accuracy
        for name, suite in attacks.items()
    }
    found = accuracies(
        "my_models:build", "--suite=pgd-50-1", "--transfer-from=export", "--loss-surface"
    )
    assert found == pytest.approx(expected, abs=0.02)
    assert max(expected.values()) < trained.clean_accuracy / 2
    assert pathlib.Path("out/loss_surface.png").exists()
    assert main(["evaluate", "my_models:missing", *flags]) == 2
