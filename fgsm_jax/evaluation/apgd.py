"""Auto-PGD (Croce and Hein, 2020), on the cross-entropy and on the targeted DLR loss."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, randomness, threat
from fgsm_jax.evaluation import attack, losses
from fgsm_jax.evaluation.attack import Answer, Task, select

SATURATING_MARGIN = 16.0
"""From about here, float32 rounds the label's probability to 1, and cross-entropy goes blind."""
_MOMENTUM = 0.25
_LEAST_SHARE_OF_RISES = 0.75


class Iterate(NamedTuple):
    points: jax.Array
    gradient: jax.Array
    loss: jax.Array


class State(NamedTuple):
    points: jax.Array
    previous: jax.Array
    best: Iterate
    size: jax.Array
    last_loss: jax.Array
    rises: jax.Array
    best_at_checkpoint: jax.Array
    halved_at_checkpoint: jax.Array


def window_lengths(steps: int) -> np.ndarray:
    """For each count of steps, the length of the window that ends there, or 0."""
    length, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    lengths, end = np.zeros(steps + 1, np.int32), length
    while end <= steps:
        lengths[end] = length
        length = max(length - shrink, shortest)
        end += length
    return lengths


@dataclasses.dataclass(frozen=True)
class APGD(attack.Attack):
    """Steepest-ascent steps with momentum, whose size halves when the loss stops rising."""

    targeted: bool = False
    steps: int = 100

    @property
    def name(self) -> str:
        return "apgd-t" if self.targeted else "apgd-ce"

    @property
    def length(self) -> int:
        return self.steps + 1

    @property
    def objective(self) -> losses.Loss:
        return losses.targeted_dlr if self.targeted else losses.cross_entropy

    def targets(self, labels: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        return rivals[:, : attack.MOST_TARGETS] if self.targeted else labels[:, None]

    def expects_gradient(self, task: Task, answer: Answer) -> Any:
        """A gradient lost to saturation is no sign of masking."""
        is_saturated = losses.margin(answer.logits, task.labels) > SATURATING_MARGIN
        return self.objective is not losses.cross_entropy or ~is_saturated

    def runs(self, num_classes: int) -> int:
        return min(attack.MOST_TARGETS, num_classes - 1) if self.targeted else 1

    def init(self, task: Task) -> State:
        """Starts on the surface of the ball."""
        unit_ball = threat.Threat(task.threat.norm, 1.0)
        noise = unit_ball.sample(
            randomness.drawing(task.keys, task.images.dtype), task.images.shape[1:]
        )
        noise /= arrays.per_image(unit_ball.length(noise), noise) + 1e-12
        return self.init_at(threat.clip(task.images + task.threat.eps * noise), task)

    def init_at(self, points: jax.Array, task: Task) -> State:
        zeros = jnp.zeros(len(points), points.dtype)
        return State(
            points=points,
            previous=points,
            best=Iterate(points, jnp.zeros_like(points), zeros),
            size=zeros + 2 * task.threat.eps,
            # The official code compares the first step's loss with 0, not with the start's.
            last_loss=zeros,
            rises=zeros,
            best_at_checkpoint=zeros,
            halved_at_checkpoint=zeros == 0,
        )

    def query(self, task: Task, state: State, count: jax.Array) -> jax.Array:
        return state.points

    def step(self, task: Task, state: State, count: jax.Array, answer: Answer) -> State:
        loss, gradient = answer.loss, answer.gradient
        at_start = count == 0
        here = Iterate(state.points, gradient, loss)
        best = select(at_start | (loss > state.best.loss), here, state.best)
        rises = state.rises + (~at_start & (loss > state.last_loss))

        window = jnp.asarray(window_lengths(self.steps))[count]
        at_checkpoint = window > 0
        stalled = ~state.halved_at_checkpoint & (best.loss <= state.best_at_checkpoint)
        halve = at_checkpoint & ((rises <= _LEAST_SHARE_OF_RISES * window) | stalled)
        size = jnp.where(halve, state.size / 2, state.size)
        points, gradient, _ = select(halve, best, here)

        ahead = task.threat.ascend(points, gradient, size, around=task.images)
        momentum = arrays.per_image(jnp.where(at_start, 0, _MOMENTUM), points)
        moved = points + (ahead - points) * (1 - momentum) + (points - state.previous) * momentum
        return State(
            points=task.threat.project(moved, task.images),
            previous=points,
            best=best,
            size=size,
            last_loss=jnp.where(at_start, 0, loss),
            rises=jnp.where(at_checkpoint, 0, rises),
            best_at_checkpoint=jnp.where(
                at_start | at_checkpoint, best.loss, state.best_at_checkpoint
            ),
            halved_at_checkpoint=jnp.where(at_checkpoint, halve, state.halved_at_checkpoint),
        )


@dataclasses.dataclass(frozen=True)
class MarginAPGD(APGD):
    """Untargeted APGD on the margin, which no scale of the logits weakens."""

    @property
    def name(self) -> str:
        return "apgd-margin"

    @property
    def objective(self) -> losses.Loss:
        return losses.negative_margin
