import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fgsm_jax
from fgsm_jax.training.schedules import Schedule
from tests import support


def optimizer(*presets, changes=None):
    """For a run of one step an epoch."""
    config = fgsm_jax.override(fgsm_jax.compose(*presets), changes or {})
    return fgsm_jax.make_trainer(
        config, fgsm_jax.load_data(config, support.random_data(128))
    ).optimizer


def descend(optimizer, weight, gradients):
    def step(carry, gradient):
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        weight = optax.apply_updates(carry[0], updates)
        return (weight, state), weight

    return jax.lax.scan(step, (weight, optimizer.init(weight)), gradients)[1]


def test_the_default_is_the_papers_schedule(float64):
    plain = optimizer(changes={"train.momentum": 0, "train.weight_decay": 0})
    rates = -np.diff(
        descend(plain, jnp.zeros(()), jnp.ones(fgsm_jax.compose().train.epochs)), prepend=0
    )
    np.testing.assert_allclose(rates, [0.1] * 100 + [0.01] * 5 + [0.001] * 5, rtol=1e-5)


def test_a_shorter_run_keeps_the_shape():
    factors = Schedule("step", 10, 11, (100 / 110, 105 / 110)).factor(jnp.array([99, 100, 105]))
    np.testing.assert_allclose(factors, [1, 0.1, 0.01], rtol=1e-5)


def test_weight_decay_passes_through_momentum():
    weights = descend(optimizer(), jnp.ones(()), jnp.zeros(2))
    np.testing.assert_allclose(weights, [0.99995, 0.999855], atol=2e-7)


@pytest.mark.parametrize("preset", ["short", "one_cycle"])
def test_cycles_follow_pytorchs_schedulers(preset, float64):
    torch = pytest.importorskip("torch")
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    sgd, schedulers = (
        torch.optim.SGD([weight], 0.1, 0.9, weight_decay=5e-4),
        torch.optim.lr_scheduler,
    )
    if preset == "short":
        steps, scheduler = 30, schedulers.CyclicLR(sgd, 0, 0.2, step_size_up=15)
    else:
        steps, scheduler = 100, schedulers.OneCycleLR(sgd, 0.1, total_steps=100)
    gradients, expected = np.random.default_rng(0).normal(size=steps), []
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        sgd.step()
        scheduler.step()
        expected.append(weight.item())
    np.testing.assert_allclose(
        descend(optimizer(preset), jnp.ones(()), gradients), expected, atol=1e-6
    )
