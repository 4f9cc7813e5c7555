"""Attacks that make training images."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fgsm_jax import compilation
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.threat import LogitsFn, Threat

LossFn = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps logits and labels to each example's loss, which an attack raises."""


def fgsm(
    logits_fn: LogitsFn,
    images: jax.Array,
    labels: jax.Array,
    *,
    eps: float | str,
    loss: LossFn = optax.softmax_cross_entropy_with_integer_labels,
    norm: str = "linf",
) -> jax.Array:
    """Moves every pixel by `eps` in the direction that raises the loss.

    Eq. 2 of the paper, clipped so that the result is still an image.

    Args:
        logits_fn: Any function from a batch of images to logits.
        images: Floats in [0, 1].
        labels: Integer classes.
        eps: The radius on the pixel scale, such as `8 / 255`.
        loss: What to raise.
        norm: With `"l2"`, the step follows the gradient's direction and not its signs.

    Returns:
        The adversarial images, through which no gradient flows.
    """
    # A mean would only shrink the gradient toward underflow; we need its sign.
    gradient = jax.grad(lambda x: loss(logits_fn(x), labels).sum())(images)
    ball = Threat(norm, eps) if isinstance(eps, jax.Array) else Threat.parse(norm, eps)
    return jax.lax.stop_gradient(ball.ascend(images, gradient, ball.eps, around=None))


def single_step(
    step: Step,
    *,
    step_size: float,
    attack_mode: str,
    start: Any,
    train_on_masked: bool,
    project: bool,
    clip: bool,
) -> jax.Array:
    """Eqs. 2, 4 and 6: one step along the gradient at the start.

    A masked image lies far outside the ball. So the step is either added to it with no projection,
    or added to the clean image.
    """
    gradient = step.input_gradient(step.start, attack_mode == "train")
    is_masked = start == "mask"
    base = step.clean if is_masked and not train_on_masked else step.start
    around = step.clean if project and not (is_masked and train_on_masked) else None
    return step.threat.ascend(base, gradient, step_size, around=around, clip=clip)


def pgd(step: Step, *, step_size: float, steps: int, attack_mode: str) -> jax.Array:
    """Eq. 3: several projected steps up the cross-entropy."""
    logits_fn = step.frozen_logits(attack_mode == "train")
    return climb(step, lambda x: step.cross_entropy(logits_fn(x)), step.start, step_size, steps)


def none(step: Step) -> jax.Array:
    """Trains on the start itself."""
    return step.start


def climb(
    step: Step, loss: Callable[[jax.Array], jax.Array], start: jax.Array, size: float, steps: int
) -> jax.Array:
    """Projected ascent on any function from images to each example's loss."""
    gradient = jax.grad(lambda points: loss(points).sum())

    def advance(points: jax.Array) -> jax.Array:
        return step.threat.ascend(points, gradient(points), size, around=step.clean)

    return compilation.repeat(advance, steps, start)


ATTACKS = {"fgsm": single_step, "pgd": pgd, "none": none}
PRESETS = {
    "fgsm": preset(attack="fgsm"),
    "pgd10": preset(start="uniform", attack="pgd", steps=10, step_ratio=0.25),
}
