"""Muon (Jordan et al., 2024), in the form that airbench uses for convolutional networks."""

import math
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from fgsm_jax import kinds
from fgsm_jax.parts import Share, Weight
from fgsm_jax.training import schedules

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def muon(
    learning_rate: optax.Schedule,
    *,
    rate: Weight = 0.025,
    momentum: Share = 0.8,
    steps: Annotated[int, kinds.whole(1, 20)] = 3,
    rate_factor: optax.Schedule,
    momentum_schedule: optax.Schedule,
    weight_decay: float,
    is_pretrained: bool,
) -> optax.GradientTransformation:
    """Orthogonalised updates for convolution kernels, and Nesterov SGD for all else.

    Before each update a kernel is rescaled to a norm of sqrt(output channels), which takes the
    place of weight decay. So the network needs a normalisation layer after its convolutions.
    Rescaling would change what pretrained weights compute, so their kernels keep their own norms.

    Args:
        rate: Muon's highest learning rate, which is about the share of a kernel's norm that one
            step moves it. It follows the same schedule as `train.learning_rate`.
        momentum: Muon's Nesterov momentum.
        steps: The number of Newton-Schulz iterations that orthogonalise an update.
    """

    def for_kernels(count: jax.Array) -> optax.GradientTransformation:
        def update(direction: jax.Array, kernel: jax.Array) -> jax.Array:
            norm, unit_norm = jnp.linalg.norm(kernel), math.sqrt(kernel.shape[-1])
            rescaled = kernel * unit_norm / (norm + 1e-12)
            change = rate * rate_factor(count) * _orthogonal(direction, steps)
            if is_pretrained:
                moved = rescaled - change
                return moved * norm / (jnp.linalg.norm(moved) + 1e-12) - kernel
            return rescaled - kernel - change

        stepping = optax.stateless_with_tree_map(update)  # type: ignore[arg-type]
        return optax.chain(optax.trace(momentum, nesterov=True), stepping)

    def at(count: jax.Array) -> optax.GradientTransformation:
        others = optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.sgd(learning_rate(count), momentum_schedule(count), nesterov=True),
        )
        return optax.partition({"kernel": for_kernels(count), "other": others}, _roles)

    return schedules.stepwise(at)


def _roles(params: Any) -> Any:
    return jax.tree.map(lambda leaf: "kernel" if leaf.ndim == 4 else "other", params)


def _orthogonal(kernel: jax.Array, steps: int) -> jax.Array:
    """Pushes the singular values of a kernel, as a matrix of its filters, toward 1."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    is_tall = matrix.shape[0] > matrix.shape[1]
    # The iteration gives the same on the transpose, and is cheaper with the short side first.
    x = (matrix.T if is_tall else matrix) / (jnp.linalg.norm(matrix) + 1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.T if is_tall else x).reshape(kernel.shape)
