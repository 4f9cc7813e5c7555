"""A cheap look at robustness after each epoch, which catches catastrophic overfitting."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from fgsm_jax import arrays, devices, randomness, sampling
from fgsm_jax.data.dataset import Split
from fgsm_jax.evaluation import losses, pgd
from fgsm_jax.evaluation.attack import Task
from fgsm_jax.models.network import Classifier
from fgsm_jax.threat import Threat
from fgsm_jax.training import collapse

_PGD = pgd.PGD(steps=10, restarts=1)

METRICS = ("clean_accuracy", "fgsm_accuracy", "pgd_accuracy", "gradient_norm", "gradient_alignment")


class Monitor:
    """Measures a classifier on a fixed, fair sample, with the same random starts every time.

    Attributes:
        images: Which images these are, in words.
        learned: The accuracy on them that a model must have reached to be able to collapse.
    """

    def __init__(
        self, source: Split, role: str, size: int, mesh: Mesh, *, threat: Threat, batch_size: int
    ) -> None:
        sample = source.part(sampling.fair_rows(source.labels, size))
        self._mesh, self._threat, self._count = mesh, threat, len(sample.labels)
        self.images = f"{self._count} {role} images"
        self.learned = collapse.learned_accuracy(sample.labels)
        batch_size = min(batch_size, -(-self._count // mesh.size) * mesh.size)
        padded = np.arange(-(-self._count // batch_size) * batch_size) % self._count
        self._batches = [
            devices.place(
                (
                    arrays.unit_floats(sample.images[rows]),
                    sample.labels[rows],
                    rows.astype(np.int32),
                ),
                mesh,
                devices.SPLIT,
            )
            for rows in padded.reshape(-1, batch_size)
        ]

    def __call__(self, classifier: Classifier) -> dict[str, Any]:
        with devices.search_precision():
            parts = [self._measure(classifier, *batch) for batch in self._batches]
        return {
            name: float(np.concatenate([part[name] for part in parts])[: self._count].mean())
            for name in parts[0]
        }

    def _measure(self, classifier: Classifier, images: Any, labels: Any, rows: Any) -> Any:
        def probe(points: jax.Array, size: float) -> Any:
            return _probe(classifier, self._threat, points, images, labels, size, self._mesh)

        eps = self._threat.eps
        clean, clean_gradient, points = probe(images, eps)
        fgsm = probe(points, 0.0)[0]
        right, noisy_gradient, points = probe(_random_start(self._threat, images, rows), eps / 4)
        verdicts = [clean, right]
        for _ in range(_PGD.steps):
            right, _, points = probe(points, eps / 4)
            verdicts.append(right)
        return _summarize(verdicts, fgsm, clean_gradient, noisy_gradient, self._mesh)


@functools.partial(jax.jit, static_argnums=6)
def _probe(
    classifier: Classifier,
    threat: Threat,
    points: Any,
    images: Any,
    labels: Any,
    size: Any,
    mesh: Mesh,
) -> Any:
    """One step of the evaluation's PGD. Every measure uses this one compiled pass."""
    logits, pull = jax.vjp(classifier, points)
    log_odds, slope = losses.with_slope(_PGD.objective, logits, labels, None)
    gradient = jnp.nan_to_num(pull(slope)[0])
    moved = threat.ascend(points, gradient, size, around=images)
    # PGD follows the log-odds of an error, and the cross-entropy is the softplus of that.
    gradient *= arrays.per_image(jax.nn.sigmoid(log_odds), points)
    outputs = arrays.is_right(logits, labels), gradient, moved
    return jax.lax.with_sharding_constraint(outputs, NamedSharding(mesh, devices.SPLIT))


@jax.jit
def _random_start(threat: Threat, images: jax.Array, rows: jax.Array) -> jax.Array:
    keys = randomness.example_keys(jax.random.key(0), rows)
    return _PGD.init(Task(images, None, None, keys, threat))


@functools.partial(jax.jit, static_argnums=4)
def _summarize(verdicts: Any, fgsm: Any, clean: Any, noisy: Any, mesh: Mesh) -> Any:
    clean, noisy = clean.reshape(len(clean), -1), noisy.reshape(len(noisy), -1)
    values = {
        "clean_accuracy": verdicts[0],
        "fgsm_accuracy": fgsm,
        "pgd_accuracy": jnp.stack(verdicts).all(axis=0),
        "gradient_norm": jnp.linalg.norm(clean, axis=1),
        "gradient_alignment": optax.cosine_similarity(clean, noisy, epsilon=1e-18),
    }
    return jax.lax.with_sharding_constraint(values, NamedSharding(mesh, devices.WHOLE))
