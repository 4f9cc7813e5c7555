"""The threat model: a ball of some norm and radius around each image, inside [0, 1]."""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fgsm_jax import arrays, randomness
from fgsm_jax.errors import InputError, unknown

LogitsFn = Callable[[jax.Array], jax.Array]
"""Maps images `[batch, height, width, channels]` in [0, 1] to logits `[batch, classes]`."""

DEFAULT_EPS = 8 / 255
"""The default radius under L-infinity. Other norms have none."""

_TINY = 1e-12


class Norm(NamedTuple):
    """What a norm has to define. Arrays have a row for each example.

    Attributes:
        title: Its name in text.
        largest_eps: From here up, a radius is taken for one on the 0 to 255 scale.
        length: The norm of each row, in NumPy or JAX.
        steepest: The direction of length 1 in which a function with this gradient rises most.
        project: Takes points, centres and a radius, and returns the nearest points in the balls.
        sample: Takes a `Draw` and an image's shape, and returns random points of the unit ball.
    """

    title: str
    largest_eps: float
    length: Callable[[Any], Any]
    steepest: Callable[[jax.Array], jax.Array]
    project: Callable[[jax.Array, jax.Array, Any], jax.Array]
    sample: Callable[[randomness.Draw, tuple[int, ...]], jax.Array]


def _linf_length(rows: Any) -> Any:
    return abs(rows).reshape(len(rows), -1).max(axis=1)


def _l2_length(rows: Any) -> Any:
    return (rows * rows).reshape(len(rows), -1).sum(axis=1) ** 0.5


def _l2_unit(rows: jax.Array) -> jax.Array:
    # Scaling first keeps the squares of a very small gradient from underflowing.
    scaled = rows / arrays.per_image(jnp.maximum(_linf_length(rows), 1e-30), rows)
    return scaled / arrays.per_image(_l2_length(scaled) + _TINY, rows)


def _l2_project(points: jax.Array, centres: jax.Array, radius: Any) -> jax.Array:
    change = points - centres
    shrink = jnp.minimum(radius / (_l2_length(change) + _TINY), 1)
    return centres + change * arrays.per_image(shrink, change)


def _l2_sample(draw: randomness.Draw, shape: tuple[int, ...]) -> jax.Array:
    """A random direction and a uniform length, as the usual L2 training scripts draw them."""
    numbers = draw((math.prod(shape) + 1,))
    return (numbers[:, :1] * _l2_unit(randomness.normal(numbers[:, 1:]))).reshape(-1, *shape)


NORMS = {
    "linf": Norm(
        title="L-infinity",
        largest_eps=1,
        length=_linf_length,
        steepest=lambda gradient: jnp.sign(gradient),
        project=lambda points, centres, radius: jnp.clip(
            points, centres - radius, centres + radius
        ),
        sample=lambda draw, shape: 2 * draw(shape) - 1,
    ),
    "l2": Norm("L2", 16, _l2_length, _l2_unit, _l2_project, _l2_sample),
}


@functools.partial(jax.tree_util.register_dataclass, data_fields=["eps"], meta_fields=["norm"])
@dataclasses.dataclass(frozen=True)
class Threat:
    """The images within `eps` of a clean one, by the norm `"linf"` or `"l2"`."""

    norm: str
    eps: Any

    @classmethod
    def parse(cls, norm: object, eps: object) -> "Threat":
        name = parse_norm(norm)
        return cls(name, parse_radius(eps, "eps", name))

    def length(self, change: Any) -> Any:
        """The norm of each example's change."""
        return NORMS[self.norm].length(change)

    def direction(self, gradient: jax.Array) -> jax.Array:
        """The steepest direction of length 1: the gradient's signs, or under L2 its unit vector."""
        return NORMS[self.norm].steepest(gradient)

    def sample(self, draw: randomness.Draw, shape: tuple[int, ...]) -> jax.Array:
        """A random change within eps for each example, from a function such as `step.uniform`."""
        return self.eps * NORMS[self.norm].sample(draw, shape)

    def project(self, points: jax.Array, around: jax.Array | None, clip: bool = True) -> jax.Array:
        """Moves points into the ball `around` each image, if one is given, and then into [0, 1]."""
        if around is not None:
            points = NORMS[self.norm].project(points, around, self.eps)
        return jnp.clip(points, 0.0, 1.0) if clip else points

    def ascend(
        self,
        points: jax.Array,
        gradient: jax.Array,
        size: Any,
        *,
        around: jax.Array | None,
        clip: bool = True,
    ) -> jax.Array:
        """One step of steepest ascent, followed by `project`. Eq. 3 of the paper.

        Args:
            points: Where the step begins.
            gradient: The gradient of the loss to raise.
            size: The length of the step, as one number or one for each example.
            around: The clean images, or None to leave the ball unenforced.
            clip: Whether to keep the result in [0, 1].
        """
        size = arrays.per_image(size, points) if jnp.ndim(size) == 1 else size
        return self.project(points + size * self.direction(gradient), around, clip)

    def __str__(self) -> str:
        radius = f"eps {format_radius(self.eps)}"
        return radius if self.norm == "linf" else f"{NORMS[self.norm].title} {radius}"


def parse_with_default(norm: object, eps: object) -> Threat:
    """As `Threat.parse`, but `eps=None` means `DEFAULT_EPS`, which only L-infinity has."""
    if eps is None and (name := parse_norm(norm)) != "linf":
        raise InputError(
            f"norm={name!r} needs an eps, such as eps=0.5. The default of 8/255 is for 'linf'."
        )
    return Threat.parse(norm, DEFAULT_EPS if eps is None else eps)


def parse_norm(value: object, name: str = "norm") -> str:
    """Reads `linf` or `l2`, also as other libraries write them: `Linf`, `inf`, `L2` or `2`."""
    word = f"l{str(value).lower().replace('_', '').removeprefix('l')}"
    if word not in NORMS:
        raise unknown(name, value, NORMS)
    return word


def parse_radius(value: object, name: str = "eps", norm: str | None = "linf") -> float:
    """Reads a distance on the [0, 1] pixel scale, given as `0.03` or `"8/255"`.

    Without a norm, any radius that some norm allows is accepted.
    """
    try:
        numerator, denominator = str(value).split("/") if "/" in str(value) else (str(value), "1")
        radius = float(Fraction(numerator) / Fraction(denominator))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(f"{name} must be a number such as 0.03 or 8/255, not {value!r}.") from None
    if radius < 0:
        raise InputError(f"{name} cannot be negative, and is {value}.")
    if radius >= max(each.largest_eps for key, each in NORMS.items() if norm in (key, None)):
        raise InputError(
            f"{name}={radius:g} is too large for pixels in the range [0, 1]. "
            f"Did you mean {radius:g}/255?"
        )
    return radius


def format_radius(radius: float) -> str:
    """Writes a radius the way papers do, as `8/255`, where that is exact."""
    levels = round(radius * 255, 2)
    # Round radii, such as 0.25 under L2, happen to be exact in levels too.
    is_levels = abs(levels / 255 - radius) < 1e-9 and abs(round(radius, 2) - radius) > 1e-9
    return f"{levels:g}/255" if is_levels else f"{radius:g}"


def clip(points: jax.Array) -> jax.Array:
    """The nearest valid images."""
    return jnp.clip(points, 0.0, 1.0)
