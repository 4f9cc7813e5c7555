"""Adversarial weight perturbation (Wu et al., 2020): the losses see the worst nearby weights."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp

from fgsm_jax import kinds
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Weight


def awp(
    step: Step, *, gamma: Weight = 0.01, warm_up_epochs: Annotated[int, kinds.whole(0)] = 0
) -> Any:
    """Moves each kernel and matrix up the loss by a share of its own norm.

    Args:
        gamma: The size of AWP's perturbation, relative to each layer's norm. Its authors use
            0.005 with TRADES.
        warm_up_epochs: The number of epochs before AWP begins. Its authors use 10 with TRADES.
    """
    size = gamma * (step.clock.epoch >= warm_up_epochs)

    def change(weights: jax.Array, gradient: jax.Array) -> jax.Array:
        if weights.ndim < 2:  # Biases and batch norms stay as they are.
            return jnp.zeros_like(weights)
        return size * jnp.linalg.norm(weights) * gradient / (jnp.linalg.norm(gradient) + 1e-18)

    return jax.tree.map(change, step.weights, step.weight_gradient())


def none(step: Step) -> None:
    """Leaves the weights as they are."""


WEIGHT_PERTURBATIONS = {"none": none, "awp": awp}
PRESETS = {"awp": preset(weights="awp")}
