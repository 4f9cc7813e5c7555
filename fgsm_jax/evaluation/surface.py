"""The loss around an image. Catastrophic overfitting and masked gradients show as bumps in it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, devices, randomness, threat
from fgsm_jax.evaluation import frameworks, losses, preconditions
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.models import verification
from fgsm_jax.models.network import Classifier

MOST_IMAGES = 4
_STEPS = np.linspace(-1, 1, 21, dtype=np.float32)


class Surface(NamedTuple):
    """`loss` and `margin` are `[images, random axis, gradient axis]`, at `steps` times eps."""

    steps: np.ndarray
    loss: np.ndarray
    margin: np.ndarray
    labels: np.ndarray

    def figure(self) -> Any:
        """A Matplotlib figure with a panel for each image."""
        from fgsm_jax.evaluation import pictures  # Matplotlib is slow to import.

        return pictures.surfaces(*self)

    def _repr_png_(self) -> bytes:
        return self.figure()._repr_png_()


def loss_surface(
    classifier: Any,
    images: Any,
    labels: Any = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
) -> Surface:
    """The cross-entropy on a plane through each of the first four images.

    One axis is FGSM's direction, and the other a random direction of the same length. Each runs
    from -eps to eps. The arguments are those of `evaluate`.
    """
    devices.prepare()
    ball = threat.parse_with_default(norm, eps)
    images, labels, _ = frameworks.examples(classifier, images, labels)
    if isinstance(classifier, Classifier):
        classifier = verification.verified(classifier, images, labels)
    with frameworks.open_model(classifier, images, labels) as model:
        arrays.check_label_range(labels, model.num_classes)
        return _measure_surface(model, images[:MOST_IMAGES], labels[:MOST_IMAGES], ball)


def _measure_surface(
    model: AttackedModel, images: np.ndarray, labels: np.ndarray, ball: threat.Threat
) -> Surface:
    preconditions.convert_probabilities(model, model.logits(images))
    keys = jax.random.split(jax.random.key(0), len(images))
    noise = ball.sample(randomness.drawing(keys, np.float32), images.shape[1:])
    directions = ball.direction(jnp.asarray(model.gradients(images, labels))), ball.direction(noise)
    along, across = (
        ball.eps * _STEPS[:, None, None, None],
        ball.eps * _STEPS[:, None, None, None, None],
    )
    logits = np.concatenate(
        [
            model.logits(
                np.clip(image + along * uphill + across * aside, 0, 1).reshape(-1, *image.shape)
            )
            for image, uphill, aside in zip(images, *map(np.asarray, directions), strict=True)
        ]
    )
    each_points = jnp.repeat(labels, len(_STEPS) ** 2)
    loss, margin = (
        np.reshape(function(jnp.asarray(logits), each_points), (len(images), len(_STEPS), -1))
        for function in (losses.cross_entropy, losses.margin)
    )
    return Surface(_STEPS, np.asarray(loss), np.asarray(margin), labels)
