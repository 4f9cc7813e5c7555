"""The Square attack (Andriushchenko et al., 2020): a random search that needs no gradient."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import randomness, threat
from fgsm_jax.evaluation import attack, losses, square_l2
from fgsm_jax.evaluation.attack import Answer, Task

_FIRST_AREA = 0.8
AREA_HALVES_AFTER = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)


class State(NamedTuple):
    points: jax.Array
    margin: jax.Array


def sides(height: int, width: int) -> np.ndarray:
    """The side of the square in each stage of the schedule."""
    areas = (_FIRST_AREA / 2**stage * height * width for stage in range(len(AREA_HALVES_AFTER) + 1))
    return np.clip([round(math.sqrt(area)) for area in areas], 1, min(height, width))


@dataclasses.dataclass(frozen=True)
class Square(attack.Attack):
    """Changes a random square whenever that lowers the margin. Each norm has its own proposals."""

    proposals: int = 5000

    @property
    def name(self) -> str:
        return "square"

    @property
    def length(self) -> int:
        return self.proposals + 1

    def init(self, task: Task) -> State:
        start = square_l2.start if task.threat.norm == "l2" else _stripes
        return State(start(task), jnp.full(len(task.images), jnp.inf, task.images.dtype))

    def step(self, task: Task, state: State, count: jax.Array, answer: Answer) -> State:
        margin = losses.margin(answer.logits, task.labels)
        return attack.select(margin < state.margin, State(answer.points, margin), state)

    def stage(self, count: jax.Array) -> jax.Array:
        """How often the area of the squares has halved."""
        return (count[..., None] - 1 > np.array(AREA_HALVES_AFTER)).sum(axis=-1)

    def query(self, task: Task, state: State, count: jax.Array) -> jax.Array:
        propose = square_l2.proposal if task.threat.norm == "l2" else _repainted
        keys, schedule = randomness.fold_in(task.keys, count), sides(*task.images.shape[1:3])
        proposed = propose(task, state.points, keys, self.stage(count), schedule)
        # The first step scores the start itself.
        return attack.select(count > 0, proposed, state.points)


def _stripes(task: Task) -> jax.Array:
    shape = (1, *task.images.shape[2:])
    return _corner(task, jax.vmap(lambda key: jax.random.bernoulli(key, shape=shape))(task.keys))


def _repainted(
    task: Task, points: jax.Array, keys: jax.Array, stages: jax.Array, sides: np.ndarray
) -> jax.Array:
    batch, height, width, channels = task.images.shape
    draws = jax.vmap(lambda key: jax.random.uniform(key, (2 + channels,), jnp.float32))(keys)
    side = jnp.asarray(sides)[stages][:, None]

    def span(size: int, draw: jax.Array) -> jax.Array:
        offset = jnp.arange(size) - ((size - side) * draw[:, None]).astype(jnp.int32)
        return (offset >= 0) & (offset < side)

    # Whole rows of width * channels values vectorise; 3 channels do not.
    columns = jnp.repeat(span(width, draws[:, 1]), channels, axis=1)
    inside = span(height, draws[:, 0])[:, :, None] & columns[:, None, :]
    images, points = (each.reshape(batch, height, -1) for each in (task.images, points))
    painted = _corner(task._replace(images=images), jnp.tile(draws[:, None, 2:] < 0.5, width))
    return jnp.where(inside, painted, points).reshape(task.images.shape)


def _corner(task: Task, is_raised: jax.Array) -> jax.Array:
    return threat.clip(task.images + jnp.where(is_raised, task.threat.eps, -task.threat.eps))
