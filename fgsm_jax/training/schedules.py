"""Learning-rate schedules, matching PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

NAMES = ("step", "constant", "cyclic", "one_cycle", "cosine")

# PyTorch's defaults, which the published one-cycle recipes inherit.
_ONE_CYCLE_FIRST, _ONE_CYCLE_LAST = 1 / 25, 1 / 25e4


class Schedule(NamedTuple):
    """The course of the learning rate. Every position in it is a fraction of the run.

    Attributes:
        name: One of `NAMES`.
        milestones: Where `step` divides the rate by 10.
        peak: Where `cyclic`, `one_cycle` and `cosine` reach the full rate.
    """

    name: str
    steps_per_epoch: int
    epochs: int
    milestones: Sequence[float] = ()
    peak: float = 0.5

    def height(self, step: jax.Array) -> jax.Array:
        """From 0 at a cycle's ends to 1 at its peak. Momentum mirrors this."""
        total = self.steps_per_epoch * self.epochs
        if self.name == "step":
            drops = sum(step >= round(fraction * total) for fraction in self.milestones)
            return jnp.power(0.1, drops)
        if self.name == "constant":
            return jnp.ones(())
        if self.name == "one_cycle":
            # It moves once an epoch: the peak of 100 epochs is at 29, and the end at 99.
            position, end = step // self.steps_per_epoch, self.epochs - 1
            top = max(self.peak * self.epochs - 1, 0)
        else:
            position, top, end = step, self.peak * total, total
        rise = jnp.minimum(position / top, 1) if top else jnp.ones(())
        fall = jnp.clip((end - position) / (end - top), 0, 1) if end > top else jnp.ones(())
        eased_rise, eased_fall = ((1 - jnp.cos(jnp.pi * part)) / 2 for part in (rise, fall))
        return {
            "cyclic": rise * fall,
            "cosine": rise * eased_fall,
            "one_cycle": eased_rise * eased_fall,
        }[self.name]

    def factor(self, step: jax.Array) -> jax.Array:
        """The share of the full learning rate at `step`."""
        height = self.height(step)
        if self.name != "one_cycle":
            return height
        rising = step // self.steps_per_epoch <= self.peak * self.epochs - 1
        floor = jnp.where(rising, _ONE_CYCLE_FIRST, _ONE_CYCLE_LAST)
        return floor + (1 - floor) * height


class ScheduledState(NamedTuple):
    step: jax.Array
    inner: Any


def stepwise(
    at: Callable[[jax.Array], optax.GradientTransformation],
) -> optax.GradientTransformation:
    """An optimiser whose settings are functions of the step count.

    `optax.inject_hyperparams` does the same with another layout of state, and this layout is part
    of the checkpoint format.
    """

    def init(params: Any) -> ScheduledState:
        return ScheduledState(jnp.int32(0), at(jnp.int32(0)).init(params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, ScheduledState]:
        updates, inner = at(state.step).update(updates, state.inner, params)
        return updates, ScheduledState(state.step + 1, inner)

    return optax.GradientTransformation(init, update)
