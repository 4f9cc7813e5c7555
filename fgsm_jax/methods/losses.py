"""The paper's losses. Each returns a scalar, or a value for each example."""

from typing import Any

import jax
import jax.numpy as jnp

from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Weight, derived


def cross_entropy(step: Step, *, at: str = "adversarial") -> jax.Array:
    """The loss of eq. 1, at the `adversarial` or the `clean` images."""
    return step.cross_entropy(step.logits(getattr(step, at)))


def _gradalign_weight(config: Any) -> float:
    authors = 0.02 * 10 ** (255 * config.eps / 8) if config.norm == "linf" else 0.2
    # A heavier term can kill every unit, which leaves no gradients to misalign. The limit runs
    # through the authors' highest weight, and the 0.5 at which a network of width 8 still learns.
    return round(min(authors, 2 * _relative_width(config) ** (2 / 3)), 6)


def _weightnorm_weight(config: Any) -> float:
    # The pull on each weight goes as lambda eps / width. Batch norm hides the layer's scale from
    # the loss, so a stronger pull than the paper's shrinks it until the updates are noise.
    excess = max(255 * config.eps / 8, 1) if config.norm == "linf" else 1
    return round(9 * _relative_width(config) / excess, 6)


def _relative_width(config: Any) -> float:
    """The network's width as a share of PreActResNet-18's, for which the weights were published."""
    return min(config.model.width / 64, 1)


def gradalign(step: Step, *, weight: Weight = derived(_gradalign_weight)) -> jax.Array:
    """Eq. 5: one minus the cosine of the input gradients at the image and at a noisy copy.

    As in its authors' code, only the noisy gradient is differentiated, and examples with a
    zero gradient are left out.

    Args:
        weight: The weight of GradAlign's term. None means 0.02 × 10^(255 eps / 8), which is 0.2 at
            8/255 and 2 at 16/255, as its authors use. It stops rising at 2, and sooner with a
            `model.width` under 64: at 0.5 for a width of 8. Under L2 it means 0.2.
    """
    clean = _rows(jax.lax.stop_gradient(step.input_gradient(step.clean)))
    noisy = _rows(
        step.input_gradient(step.clean + step.threat.sample(step.uniform, step.clean.shape[1:]))
    )
    norms = _norms(clean), _norms(noisy)
    counted = (norms[0] > 0) & (norms[1] > 0)
    clean, noisy = (
        rows / jnp.where(counted, norm, 1)[:, None]
        for rows, norm in zip((clean, noisy), norms, strict=True)
    )
    misalignment = jnp.where(counted, 1 - (clean * noisy).sum(axis=1), 0)
    share = step.batch_mean(counted.astype(misalignment.dtype))
    return weight * misalignment / jnp.where(share > 0, share, 1)


def gradnorm(step: Step, *, weight: Weight = 0.3) -> jax.Array:
    """Eq. 8: the L2 norm of each example's input gradient at the clean image.

    The weight gradient differentiates through it: `jax.grad` of `jax.grad`.

    Args:
        weight: The weight of GradNorm's term (beta in eq. 8). The paper gives no value, so this
            one comes from a small sweep.
    """
    return weight * _norms(_rows(step.input_gradient(step.clean)))


def weightnorm(step: Step, *, weight: Weight = derived(_weightnorm_weight)) -> jax.Array:
    """Eq. 9 on the first layer: the mean absolute change that the perturbation makes there.

    Args:
        weight: The weight of WeightNorm's term (lambda in eq. 9). None means the paper's 9, lowered
            in proportion for a `model.width` under 64 and for an L-infinity eps over 8/255.
    """
    return weight * jnp.abs(step.first_layer_change(step.adversarial - step.clean)).mean()


def alp(step: Step, *, weight: Weight = 1.0) -> jax.Array:
    """Eq. 9 on the logits: adversarial logit pairing.

    Args:
        weight: The weight of the logit-pairing term, for which the paper gives no value.
    """
    return weight * jnp.abs(step.logits(step.adversarial) - step.logits(step.clean)).mean()


def _rows(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1)


def _norms(rows: jax.Array) -> jax.Array:
    """L2 norms whose gradient at zero is zero rather than NaN."""
    squares = (rows * rows).sum(axis=1)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


LOSSES = {"gradalign": gradalign, "gradnorm": gradnorm, "weightnorm": weightnorm, "alp": alp}
PRESETS = {name: preset(losses=(name,)) for name in LOSSES}
