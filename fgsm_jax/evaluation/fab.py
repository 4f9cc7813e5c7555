"""The targeted Fast Adaptive Boundary attack (Croce and Hein, 2020)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, threat
from fgsm_jax.evaluation import attack, losses
from fgsm_jax.evaluation.attack import Answer, Move, Task

_MOST_PULL_TO_IMAGE = 0.1
_OVERSHOOT = 1.05
_STEP_BACK = 0.9


def to_plane(points: jax.Array, normal: jax.Array, residual: jax.Array, norm: str) -> jax.Array:
    """The shortest move inside [0, 1] that lowers `normal . points` by `residual`.

    Every coordinate moves at its own speed for one common time, or as far as it has room. The
    speeds are equal under L-infinity, and follow the normal under L2. The reach of a time is
    concave and piecewise linear, so Newton's method finds it exactly in a few rounds, with no sort.
    All arrays but `residual` are `[batch, pixels]`.
    """
    direction = jnp.where(residual[:, None] >= 0, -1, 1) * jnp.sign(normal)
    room = jnp.where(direction > 0, 1 - points, points)
    weight = jnp.abs(normal)
    speed, longest = (1.0, 1.0) if norm == "linf" else (jnp.where(weight > 1e-8, weight, 0), 1e9)

    def refine(times: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        time = times[1]
        free = room > speed * time[:, None]
        slope = jnp.where(free, speed * weight, 0).sum(axis=1)
        left = jnp.abs(residual) - jnp.where(free, 0, weight * room).sum(axis=1)
        return time, jnp.clip(jnp.where(slope > 0, left / slope, longest), time, longest)

    zeros = jnp.zeros_like(residual)
    _, time = jax.lax.while_loop(lambda t: (t[1] > t[0]).any(), refine, (zeros - 1, zeros))
    return direction * jnp.minimum(speed * time[:, None], room)


@dataclasses.dataclass(frozen=True)
class FAB(attack.Attack):
    """Steps onto the linearised boundary with the target. Its iterates may leave the ball."""

    steps: int = 100
    has_random_start = False

    @property
    def name(self) -> str:
        return "fab-t"

    @property
    def length(self) -> int:
        return self.steps

    def runs(self, num_classes: int) -> int:
        return min(attack.MOST_TARGETS, num_classes - 1)

    def targets(self, labels: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        return rivals[:, : attack.MOST_TARGETS]

    def moves(self) -> list[Move]:
        return [Move(losses.toward_target, self.step), Move(None, self._step_back)]

    def is_eligible(self, task: Task, count: jax.Array, answer: Answer) -> jax.Array:
        return task.threat.length(answer.points - task.images) <= task.threat.eps

    def init(self, task: Task) -> jax.Array:
        return task.images

    def step(self, task: Task, state: jax.Array, count: jax.Array, answer: Answer) -> jax.Array:
        lead, normal = answer.loss, answer.gradient
        here, image, normal = (x.reshape(len(x), -1) for x in (state, task.images, normal))
        ball = task.threat
        from_here = to_plane(here, normal, lead, ball.norm)
        from_image = to_plane(
            image, normal, lead + (normal * (image - here)).sum(axis=1), ball.norm
        )
        near, far = (jnp.maximum(ball.length(move), 1e-8) for move in (from_here, from_image))
        pull = jnp.minimum(near / (near + far), _MOST_PULL_TO_IMAGE)[:, None]
        mixed = (here + _OVERSHOOT * from_here) * (1 - pull) + (
            image + _OVERSHOOT * from_image
        ) * pull
        return threat.clip(jnp.where(jnp.isnan(mixed), image, mixed)).reshape(state.shape)

    def _step_back(
        self, task: Task, state: jax.Array, count: jax.Array, answer: Answer
    ) -> jax.Array:
        back = task.images + _STEP_BACK * (state - task.images)
        return attack.select(arrays.is_right(answer.logits, task.labels), state, back)
