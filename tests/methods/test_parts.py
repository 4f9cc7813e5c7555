import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import fgsm_jax
from fgsm_jax.models.network import Network
from tests import support
from tests.support import EPS


def test_fgsm_matches_the_closed_form_and_follows_a_users_loss():
    # With two classes, grad_x L = p_other * (w_other - w_label), and p_other > 0.
    rng = np.random.default_rng(0)
    weights, images = rng.normal(scale=0.1, size=(2, 8, 8, 3)), rng.uniform(size=(4, 8, 8, 3))
    labels = np.array([0, 1, 1, 0])
    uphill = np.sign(weights[1 - labels] - weights[labels])

    def attack(**options):
        def model(x):
            return jnp.einsum("bhwc,khwc->bk", x, weights)

        return fgsm_jax.fgsm(model, jnp.asarray(images), labels, eps="8/255", **options)

    def negated(logits, labels):
        return -optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    np.testing.assert_allclose(attack(), np.clip(images + EPS * uphill, 0, 1), atol=1e-6)
    np.testing.assert_allclose(
        attack(loss=negated), np.clip(images - EPS * uphill, 0, 1), atol=1e-6
    )


def test_a_random_start_stays_an_image_on_black_and_white():
    trainer, state, batch = support.setup("fast")
    extremes = np.broadcast_to(np.uint8([0, 255] * 4)[:, None, None, None], batch.images.shape)
    clean, *moved = support.images_of(trainer)(state, batch._replace(images=extremes))
    for images in moved:
        assert images.min() == 0 and images.max() == 1
        assert 0.9 * EPS < np.abs(images - clean).max() <= EPS + 1e-6


@pytest.mark.parametrize("preset", ["mask", "mask_fixed", "fast", "fast_fixed"])
def test_a_pattern_depends_on_the_image_and_unless_fixed_the_epoch(preset):
    trainer, state, batch = support.setup(preset)
    batch = batch._replace(images=np.full_like(batch.images, 128))
    on_one = support.images_of(trainer)
    first = on_one(state, batch)[1]
    reordered = support.images_of(trainer, 4)(state, batch._replace(indices=batch.indices[::-1]))[1]
    np.testing.assert_array_equal(np.asarray(reordered)[::-1], first)
    assert not np.array_equal(first[0], first[1])
    later = on_one(state._replace(step=state.step + 5), batch)[1]
    assert np.array_equal(later, first) == preset.endswith("fixed")


def test_a_mask_zeroes_whole_pixels_and_a_fixed_one_moves_with_its_image():
    rng = np.random.default_rng(0)
    ids = np.arange(1, 241, dtype=np.uint8).reshape(15, 16, 1).repeat(3, 2)
    data = (np.stack([ids] * 8), rng.permutation(8) % 4) * 2
    changes = {"data.augment": True, "method.mask_fill": "black"}
    trainer, state, batch = support.setup("mask_fixed", changes=changes, data=data)
    images = support.images_of(trainer)
    views = [np.asarray(images(state._replace(step=state.step + n), batch)) for n in range(4)]
    assert not np.array_equal(views[0][0], views[1][0])
    for example in range(8):
        clean, start, _ = np.stack(views, axis=1)[:, :, example]
        assert not set(clean[start == 0]) & set(clean[start > 0])
    assert (views[0][1] == 0).mean() == pytest.approx(0.5, abs=0.05)
    assert ((views[0][1] == 0).all(-1) == (views[0][1] == 0).any(-1)).all()


def test_masked_pixels_take_the_mean_colour_of_the_training_images():
    images = np.random.default_rng(0).integers(0, (60, 120, 250), (8, 16, 16, 3), np.uint8)
    trainer, state, batch = support.setup("mask", data=(images, np.arange(8) % 4) * 2)
    clean, start, _ = map(np.asarray, support.images_of(trainer)(state, batch))
    masked = start[(start != clean).any(-1)]
    assert len(masked) == pytest.approx(0.3 * 8 * 16 * 16, rel=0.15)
    np.testing.assert_allclose(masked - images.mean(axis=(0, 1, 2)) / 255, 0, atol=1e-3)


def test_training_on_the_unmasked_image_is_an_option():
    trainer, state, batch = support.setup("mask", changes={"method.train_on_masked": False})
    clean, start, adversarial = support.images_of(trainer)(state, batch)
    assert np.abs(adversarial - clean).max() <= EPS + 1e-6 < 0.4 < np.abs(adversarial - start).max()


def penalty_alone(name, changes=None):
    fields = {"method.cross_entropy_at": "nowhere", **(changes or {})}
    trainer, state, batch = support.setup(name, changes=fields)
    flat, unravel = ravel_pytree(state.variables["params"])

    def value_and_gradient(state, batch):
        def penalty(flat):
            moved = state._replace(variables={**state.variables, "params": unravel(flat)})
            return trainer.method.run(trainer.open_step(moved, batch), {})[0]

        return jax.value_and_grad(penalty)(state.optimizer)

    run = support.mapped(value_and_gradient)
    return flat, lambda weights: run(state._replace(optimizer=weights), batch)


def test_gradnorm_matches_finite_differences(float64):
    weights, penalty = penalty_alone("gradnorm")
    direction = 1e-5 * np.random.default_rng(0).normal(size=weights.shape)
    slope = (penalty(weights + direction)[0] - penalty(weights - direction)[0]) / 2
    assert abs(slope) > 1e-8
    assert float(penalty(weights)[1] @ direction) == pytest.approx(float(slope), rel=1e-5)


@pytest.mark.parametrize("name", ["gradalign", "gradnorm"])
def test_a_gradient_penalty_is_finite_also_where_the_input_gradient_is_zero(name):
    weights, penalty = penalty_alone(name)
    assert 0 < np.abs(penalty(weights)[1]).max() < np.inf
    value, gradient = penalty(0 * weights)
    assert value == 0 and np.isfinite(gradient).all()


def test_weightnorms_one_convolution_is_the_difference_of_two():
    trainer, state, batch = support.setup("weightnorm")
    network, x = trainer.network, batch.images / np.float32(255)
    delta = np.random.default_rng(0).uniform(-EPS, EPS, x.shape).astype(np.float32)

    def features(images):
        normalized = (images - np.float32(network.mean)) / np.float32(network.std)
        return network.module.apply(state.variables, normalized, method="first_layer")

    actual = network.first_layer_change(state.variables, delta)
    np.testing.assert_allclose(actual, features(x + delta) - features(x), atol=1e-5)


@pytest.mark.parametrize(
    ("presets", "passes"),
    [
        ("fgsm", 2),
        ("gradnorm+alp+weightnorm", 2),
        ("gradalign+gradnorm", 3),
        ("pgi+aaer", 2),
        ("mask+alp", 3),
    ],
)
def test_a_pass_that_several_parts_need_is_made_once(presets, passes, monkeypatch):
    trainer, state, batch = support.setup(*presets.split("+"))
    calls, original = [], Network.train
    monkeypatch.setattr(Network, "train", lambda *args: calls.append(1) or original(*args))
    jax.eval_shape(support.stepper(trainer), state, batch)
    assert len(calls) == passes


def test_a_part_that_returns_the_wrong_shape_is_named():
    trainer, state, batch = support.setup()
    method = trainer.method._replace(start=lambda step: step.clean[0])
    with pytest.raises(fgsm_jax.InputError, match=r"start must return the shape \(8, 8, 8, 3\)"):
        support.stepper(dataclasses.replace(trainer, method=method))(state, batch)
