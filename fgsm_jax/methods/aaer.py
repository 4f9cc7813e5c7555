"""AAER (Lin et al., 2023): penalises examples whose loss the attack lowered."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import kinds
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Weight, derived

# c1, c2 and c3 at eps 8/255 and 16/255, by whether the start is N-FGSM's wide one.
_WEIGHTS = {False: ((1, 2.5, 1.5), (1, 7, 3.25)), True: ((1, 1.5, 0.15), (1, 8.5, 1.5))}


def _authors_weights(config: Any) -> tuple[float, ...]:
    levels = 255 * config.eps if config.norm == "linf" else 8
    ends = zip(*_WEIGHTS[config.method.start == "uniform" and config.method.noise > 1], strict=True)
    return tuple(round(float(np.interp(levels, (8, 16), pair)), 6) for pair in ends)


def loss(
    step: Step,
    *,
    weights: tuple[Weight, Weight, Weight] = derived(_authors_weights),
    warm_up_epochs: Annotated[int, kinds.whole(0)] = 0,
) -> jax.Array:
    """c1 * share * (c2 * fall in loss + c3 * excess change in logits), over abnormal examples.

    As in its authors' code the fall is a constant, so c2 changes only the logged loss.

    Args:
        weights: AAER's three weights c1, c2 and c3. None means its authors' values for the start
            in use, interpolated between eps 8/255 and 16/255.
        warm_up_epochs: The number of epochs over which AAER's term rises from 0. Its authors use
            20 in long runs.
    """
    overall, fall_weight, change_weight = weights
    before = jax.lax.stop_gradient(step.logits(step.start))
    after = step.logits(step.adversarial)
    fall = jax.lax.stop_gradient(step.cross_entropy(before) - step.cross_entropy(after))
    change = jnp.square(after - before).sum(axis=1)
    abnormal = (fall > 0).astype(change.dtype)
    share = step.batch_mean(abnormal)

    def mean_over(group: jax.Array, values: jax.Array) -> jax.Array:
        size = step.batch_mean(group)
        return step.batch_mean(group * values) / jnp.where(size > 0, size, 1)

    excess = mean_over(abnormal, change) - jax.lax.stop_gradient(mean_over(1 - abnormal, change))
    term = fall_weight * mean_over(abnormal, fall) + change_weight * jax.nn.relu(excess)
    ramp = jnp.minimum(step.clock.epoch / warm_up_epochs, 1) if warm_up_epochs else 1
    return jnp.where(share < 1, ramp * overall * share * term, 0)


LOSSES = {"aaer": loss}
PRESETS = {"aaer": preset(losses=("aaer",))}
