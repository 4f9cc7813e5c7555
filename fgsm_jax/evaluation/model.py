"""The model under attack, as the scheduler knows it: a forward pass and an input gradient."""

import abc
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from fgsm_jax import arrays, devices
from fgsm_jax.evaluation.losses import BUILT_IN, Loss, log_odds_of_error

_CIFAR_PIXELS = 32 * 32
_ROWS_ON_A_CPU, _ROWS_ON_AN_ACCELERATOR = 32, 512
_FEWEST_ROWS = 8
_SHRINK = 4
_STEPS_WORTH_A_SHAPE = 16
_STEPS_WORTH_A_WIDE_SHAPE = 128


def power_of_two(count: float) -> int:
    """The least that is not below `count`."""
    return 1 << max(math.ceil(count) - 1, 0).bit_length()


@dataclasses.dataclass(frozen=True)
class _LossOnProbabilities:
    """A user's loss, which gets the model's own outputs while their logarithm is attacked."""

    loss: Loss

    def __call__(self, logits: jax.Array, labels: jax.Array, targets: Any) -> jax.Array:
        return self.loss(jnp.exp(logits), labels, targets)


class AttackedModel(abc.ABC):
    """Runs a model on batches that are split over `mesh`, and counts its passes.

    Attributes:
        sizes: The three numbers of rows on a device that a batch may have, from the largest.
        may_widen: Whether a long attack may begin with a still larger batch.
        is_random: Whether the suite takes the model's output for a random draw.
        is_built_in: Whether it is one of our architectures: deterministic and differentiable.
        precision: The narrowest floating-point type of its weights and outputs.
        min_probability: If positive, the model returns probabilities. Their logarithms serve as
            logits, and smaller probabilities are raised to this value.
    """

    num_classes: int
    precision = "float32"
    may_widen = False
    is_built_in = False
    min_probability = 0.0

    def __init__(
        self,
        function: Any,
        images: np.ndarray,
        mesh: Mesh,
        *,
        on_cpu: bool,
        batch_size: int | None,
        is_random: bool,
    ) -> None:
        self.function, self.mesh, self.is_random, self.passes = function, mesh, is_random, 0
        scale = min(_CIFAR_PIXELS / (images.shape[1] * images.shape[2]), 4)
        suited = power_of_two(scale * (_ROWS_ON_A_CPU if on_cpu else _ROWS_ON_AN_ACCELERATOR) / 1.5)
        limit = max(batch_size // mesh.size, 1) if batch_size else max(suited, _FEWEST_ROWS)
        rows = min(limit, max(power_of_two(len(images) / mesh.size), _FEWEST_ROWS))
        self.sizes = [max(rows // _SHRINK**times, 1) for times in range(3)]
        self.batch_size, self.chunk = (size * mesh.size for size in self.sizes[:2])

    def first_size(self, examples: int, runs: int, steps: int) -> int:
        """The rows with which a device begins an attack on so many examples."""
        wide = self.sizes[0] * _SHRINK
        is_long = runs * steps >= _STEPS_WORTH_A_WIDE_SHAPE * wide
        if self.may_widen and is_long and examples >= wide - self.sizes[0]:
            return wide
        # Two small batches in turn beat one that is half idle.
        return self.size_for(-(-runs // 2), steps, self.sizes[0])

    def size_for(self, runs: int, steps: int, size: int) -> int:
        """The rows on a device for so many runs, or `size` if a new shape would save too little."""
        fitting = min((each for each in self.sizes if each >= runs), default=size)
        return fitting if (size - fitting) * steps >= _STEPS_WORTH_A_SHAPE * self.sizes[0] else size

    def put(self, rows: Any) -> Any:
        return jax.device_put(rows, NamedSharding(self.mesh, devices.SPLIT))

    def forward(self, points: jax.Array, exact: bool = False) -> jax.Array:
        """Logits, in the arithmetic of the search unless `exact` asks for that of verdicts."""
        self.passes += len(points)
        return self._forward(points, exact)

    def gradient(self, loss: Loss, points: jax.Array, labels: Any, targets: Any) -> Any:
        """The logits, each row's loss, and the gradient of that loss at its point."""
        self.passes += 2 * len(points)
        if self.min_probability and loss not in BUILT_IN:
            loss = _LossOnProbabilities(loss)
        return self._gradient(loss, points, labels, targets)

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Logits at full float32 precision, which decide every verdict."""
        size = self.batch_size if len(images) >= 16 * self.batch_size else self.chunk
        parts = [self.forward(self.put(images[rows]), True) for rows in _batches(len(images), size)]
        return np.concatenate([np.empty((0, self.num_classes), np.float32), *parts])[: len(images)]

    def is_right(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return arrays.is_right(self.logits(images), labels)

    def gradients(self, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Input gradients in the direction of the cross-entropy's."""
        parts = [
            self.gradient(log_odds_of_error, *self.put((images[rows], labels[rows], labels[rows])))[
                2
            ]
            for rows in _batches(len(images), self.chunk)
        ]
        return np.concatenate(parts)[: len(images)]

    def describe_devices(self) -> str:
        return devices.describe()

    def forget_traces(self) -> None:  # noqa: B027
        """Makes the next pass run the model's Python again."""

    @abc.abstractmethod
    def digest(self) -> str:
        """A hash of the weights."""

    def compute_exact_key(self) -> str | None:
        """Returns a hash of all that decides the logits and gradients, or None if there is none."""
        return None

    @abc.abstractmethod
    def _forward(self, points: jax.Array, exact: bool) -> jax.Array: ...

    @abc.abstractmethod
    def _gradient(self, loss: Loss, points: jax.Array, labels: Any, targets: Any) -> Any: ...


def _batches(count: int, size: int) -> np.ndarray:
    """The rows of each batch. The last is filled up from the start."""
    return np.resize(np.arange(count), (-(-count // size), size))
