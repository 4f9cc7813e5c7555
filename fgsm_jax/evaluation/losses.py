"""What attacks raise. A loss takes logits, labels and target classes, with a row for each run."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Loss = Callable[[jax.Array, jax.Array, Any], jax.Array]

FEWEST_DLR_CLASSES = 4


def margin(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The lead of the label's logit over the highest other one."""
    return _pick(logits, labels) - _without(logits, labels).max(axis=1)


def lead(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """The label's lead over the target. Where the target is the label, it is the margin."""
    over_target = _pick(logits, labels) - _pick(logits, targets)
    return jnp.where(targets == labels, margin(logits, labels), over_target)


def cross_entropy(logits: jax.Array, labels: jax.Array, targets: Any = None) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def log_odds_of_error(logits: jax.Array, labels: jax.Array, targets: Any = None) -> jax.Array:
    """Cross-entropy is the softplus of this, so their gradients have the same signs.

    But this one's cannot round to zero when the model is very confident.
    """
    return jax.nn.logsumexp(_without(logits, labels), axis=1) - _pick(logits, labels)


def negative_margin(logits: jax.Array, labels: jax.Array, targets: Any = None) -> jax.Array:
    """Carlini and Wagner's loss, whose gradient's signs do not depend on the logits' scale."""
    return -margin(logits, labels)


def toward_target(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    """The target's lead over the label, or without a target the log-odds of an error."""
    return jnp.where(
        targets == labels, log_odds_of_error(logits, labels), -lead(logits, labels, targets)
    )


def dlr(logits: jax.Array, labels: jax.Array, targets: Any = None) -> jax.Array:
    """The difference of logits ratio: the margin in units that no scaling of the logits changes."""
    if logits.shape[1] < 3:
        return -margin(logits, labels)
    top = jax.lax.top_k(logits, 3)[0]
    return -margin(logits, labels) / (top[:, 0] - top[:, 2] + 1e-12)


def targeted_dlr(logits: jax.Array, labels: jax.Array, targets: jax.Array) -> jax.Array:
    if logits.shape[1] < FEWEST_DLR_CLASSES:
        return -lead(logits, labels, targets)
    top = jax.lax.top_k(logits, FEWEST_DLR_CLASSES)[0]
    return -lead(logits, labels, targets) / (top[:, 0] - (top[:, 2] + top[:, 3]) / 2 + 1e-12)


BUILT_IN: tuple[Loss, ...] = (
    cross_entropy,
    log_odds_of_error,
    negative_margin,
    toward_target,
    dlr,
    targeted_dlr,
)


def with_slope(
    loss: Loss, logits: jax.Array, labels: jax.Array, targets: Any
) -> tuple[jax.Array, jax.Array]:
    """Each run's loss, and its gradient with respect to the logits."""
    values, pull = jax.vjp(lambda z: loss(z, labels, targets), logits)
    return jnp.broadcast_to(values, labels.shape).astype(logits.dtype), pull(jnp.ones_like(values))[
        0
    ]


def _pick(logits: jax.Array, classes: jax.Array) -> jax.Array:
    return jnp.take_along_axis(logits, classes[:, None], axis=1)[:, 0]


def _without(logits: jax.Array, classes: jax.Array) -> jax.Array:
    """The logits with each example's given class at minus infinity."""
    return jnp.where(jnp.arange(logits.shape[1]) == classes[:, None], -jnp.inf, logits)
