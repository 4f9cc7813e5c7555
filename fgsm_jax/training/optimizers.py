"""Optimisers, as parts: functions from a learning-rate schedule to an Optax transformation."""

from typing import Any

import jax
import optax

from fgsm_jax.training import muon, schedules


def sgd(
    learning_rate: optax.Schedule, *, momentum_schedule: optax.Schedule, weight_decay: float
) -> optax.GradientTransformation:
    """SGD as in PyTorch, where weight decay passes through the momentum."""
    return schedules.stepwise(
        lambda count: optax.chain(
            optax.add_decayed_weights(weight_decay),
            optax.sgd(learning_rate(count), momentum_schedule(count)),
        )
    )


def adamw(
    learning_rate: optax.Schedule, *, momentum_schedule: optax.Schedule, weight_decay: float
) -> optax.GradientTransformation:
    """AdamW. As is usual for transformers, biases and norms do not decay."""
    return schedules.stepwise(
        lambda count: optax.adamw(
            learning_rate(count),
            momentum_schedule(count),
            weight_decay=weight_decay,
            mask=_matrices,
        )
    )


def clipped(optimizer: Any, norm: float | None) -> optax.GradientTransformationExtraArgs:
    """Clips the gradient's global norm first, and leaves the layout of the state as it is."""
    inner = optax.with_extra_args_support(optimizer)
    clip = optax.identity() if norm is None else optax.clip_by_global_norm(norm)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        return inner.update(
            clip.update(updates, optax.EmptyState())[0], state, params, **extra_args
        )

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


OPTIMIZERS = {"sgd": sgd, "adamw": adamw, "muon": muon.muon}
PRESETS = {"muon": {"train.optimizer": "muon", "train.schedule": "cyclic", "train.peak": 0.0}}
