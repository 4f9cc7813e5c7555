"""NuAT (Sriramanan et al., 2021): the nuclear norm of the change in the batch's logits."""

import jax
import jax.numpy as jnp

from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Weight


def attack(step: Step, *, step_size: float, nuat_weight: float) -> jax.Array:
    """One step up the cross-entropy, joined on odd steps by the nuclear norm."""
    clean = jax.lax.stop_gradient(step.logits(step.clean))
    odd = step.clock.step_in_epoch % 2

    def objective(logits: jax.Array) -> jax.Array:
        return step.cross_entropy(logits) + odd * _penalty(step, clean - logits, nuat_weight)

    gradient = jax.grad(lambda x: objective(step.frozen_logits(train=False)(x)).sum())(step.start)
    return step.threat.ascend(step.start, gradient, step_size, around=step.clean)


def loss(step: Step, *, weight: Weight = 4.0) -> jax.Array:
    """The nuclear norm, whose weight rises through the run.

    Args:
        weight: The weight of NuAT's nuclear norm at the end of the run. It rises linearly from 0.
    """
    return _penalty(step, step.logits(step.clean) - step.logits(step.adversarial), weight)


def _penalty(step: Step, change: jax.Array, final_weight: float) -> jax.Array:
    matrix = step.whole_batch(change)
    nuclear_norm = jnp.linalg.svd(matrix, compute_uv=False).sum()
    return final_weight * step.clock.epoch / step.clock.epochs * nuclear_norm / len(matrix)


ATTACKS = {"nuat": attack}
LOSSES = {"nuat": loss}
PRESETS = {
    "nuat": preset(
        start="signs", noise=0.5, attack="nuat", losses=("nuat",), cross_entropy_at="clean"
    )
}
