"""The code that a GPU or TPU runs: XLA's own convolutions, compiled loops and bfloat16."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import fgsm_jax
from fgsm_jax import Step, devices
from fgsm_jax.methods import ATTACKS, LOSSES, STARTS, elle
from tests import support

# One sign or ReLU that rounding flips can change an example's loss a lot. Many average that out.
BATCH = 512
METHODS = [
    *("fast+gradnorm", "mask+weightnorm", "pgd10", "gradalign", "alp", "nfgsm+aaer"),
    *("nuat", "pgi", "liet", "elle", "elle_adaptive", "trades", "awp+cutmix", "idbh", "l2+cutout"),
]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """Weights that have learned, since at random ones every penalty is near zero."""
    fields = {"model.blocks": "1,1", "data.train_size": None, "train.epochs": 3, "monitor.size": 0}
    config = support.tiny(fields, ["digits", "fast", "short"])
    return fgsm_jax.train(config, tmp_path_factory.mktemp("learned")).classifier


def terms(presets, precision, classifier):
    """Each loss term's value and gradient, half way through a run."""
    fields = {"train.precision": precision, "train.batch_size": BATCH, "train.epochs": 2}
    fields |= {"data.name": "digits"}
    config = fgsm_jax.compose(*presets.split("+"))
    config = fgsm_jax.override(config, fields | {"eps": "16/255" if config.norm == "linf" else 0.5})
    data = fgsm_jax.load_data(config)
    trainer = fgsm_jax.make_trainer(config, data, classifier.network)
    state = jax.jit(trainer.init)(0, classifier.variables)
    state = state._replace(step=np.int32(trainer.steps_per_epoch + 1))
    if "loss elle_adaptive" in state.shared:
        state.shared["loss elle_adaptive"] = elle.History(*jnp.array([4000.0, 0, 0, 0]))
    batch = fgsm_jax.Batch(*data.train.part(slice(BATCH)), np.arange(BATCH, dtype=np.int32))
    # The cross-entropy would hide a fault in a small penalty.
    own = {name: loss for name, loss in trainer.method.losses.items() if name != "cross_entropy"}
    trainer = dataclasses.replace(
        trainer,
        method=trainer.method._replace(losses=own or trainer.method.losses),
        optimizer=support.keeps_gradient(),
    )
    after, loss = support.stepper(trainer)(
        state._replace(optimizer=state.variables["params"]), batch
    )
    assert {leaf.dtype for leaf in jax.tree.leaves((after.variables, loss))} == {np.dtype("f4")}
    return float(loss), np.array(ravel_pytree(after.optimizer)[0])


def agrees(found, expected):
    """The loss to 5%, and the gradient to 45% of its norm: a cosine of 0.9."""
    error = np.linalg.norm(found[1] - expected[1])
    return abs(found[0] / expected[0] - 1) < 0.05 and error <= 0.45 * np.linalg.norm(expected[1])


def test_every_part_is_covered():
    methods = [fgsm_jax.compose(*presets.split("+")).method for presets in METHODS]
    assert {method.start for method in methods} == set(STARTS)
    assert {method.attack for method in methods} == set(ATTACKS) - {"none"}
    assert {loss for method in methods for loss in method.losses} == set(LOSSES)


@pytest.mark.slow
@pytest.mark.parametrize("presets", METHODS)
def test_bfloat16_on_the_accelerator_path_agrees_with_float32(presets, learned, monkeypatch):
    expected = terms(presets, "float32", learned)
    monkeypatch.setenv(devices.REHEARSAL, "1")
    assert agrees(terms(presets, "bfloat16", learned), expected)


@pytest.mark.slow
def test_that_tolerance_notices_a_penalty_drowned_by_rounding(learned, as_accelerator, monkeypatch):
    expected = terms("elle", "float32", learned)
    assert agrees(terms("elle", "bfloat16", learned), expected)
    logits = Step.logits
    monkeypatch.setattr(Step, "logits", lambda self, x, train=True, **_: logits(self, x, train))
    assert not agrees(terms("elle", "bfloat16", learned), expected)


def test_the_first_step_of_trades_follows_its_small_nudge(learned, as_accelerator):
    attacked = []
    for precision in ("float32", "bfloat16"):
        fields = {"train.precision": precision, "method.steps": 1}
        config = support.tiny(fields, ["digits", "trades"])
        data = fgsm_jax.load_data(config)
        trainer = fgsm_jax.make_trainer(config, data, learned.network)
        batch = fgsm_jax.Batch(*data.train.part(slice(32)), np.arange(32, dtype=np.int32))
        attacked.append(support.images_of(trainer)(trainer.init(0, learned.variables), batch)[2])
    assert np.isclose(*attacked).mean() > 0.99


def test_bfloat16_reaches_the_convolutions_and_not_the_images(as_accelerator):
    model = {"model.name": "preact_resnet", "model.width": 8, "model.blocks": "1,1"}
    trainer, state, batch = support.setup(
        "smooth", changes={**model, "train.precision": "bfloat16"}
    )
    program = support.stepper(trainer).lower(state, batch).as_text().splitlines()
    convolutions = [line for line in program if "stablehlo.convolution" in line]
    assert convolutions and all("xf32>" not in line for line in convolutions)
    clean, _, adversarial = support.images_of(trainer)(state, batch)
    assert adversarial.dtype == np.float32
    assert np.abs(adversarial - clean).max() <= support.EPS + 1e-6


@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
def test_a_whole_run_on_the_accelerator_path_matches_the_cpu_path(
    trained, tmp_path, as_accelerator
):
    run = fgsm_jax.train(
        fgsm_jax.override(trained.config, {"train.precision": "float32"}), tmp_path
    )
    # Later epochs amplify the gradient signs that rounding flips.
    losses = [[row["loss"] for row in each.history[:2]] for each in (run, trained)]
    np.testing.assert_allclose(*losses, rtol=5e-4)


@pytest.mark.filterwarnings("ignore::fgsm_jax.RobustnessWarning")
@pytest.mark.slow
def test_attacks_on_the_accelerator_path_give_the_same_verdicts(learned, monkeypatch):
    test = fgsm_jax.load_data(fgsm_jax.compose("digits")).test.part(slice(100))
    expected = fgsm_jax.evaluate(learned, *test, eps=0.1, suite="pgd-10-1").robust
    monkeypatch.setenv(devices.REHEARSAL, "1")
    jax.clear_caches()
    found = fgsm_jax.evaluate(learned, *test, eps=0.1, suite="pgd-10-1").robust
    assert 20 < expected.sum() < 90 and (found != expected).sum() <= 1
