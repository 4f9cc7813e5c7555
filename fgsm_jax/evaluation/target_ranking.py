"""Chooses the wrong classes that targeted attacks aim at."""

import numpy as np

from fgsm_jax import hosts
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.threat import Threat

MAX_TARGETS_BY_LOGIT = 15
MAX_TARGETS = 30
"""A model with more wrong classes than this has its targets ranked by estimated distance."""


def rank_by_logit(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each example's wrong classes in descending order of clean logit."""
    order = np.argsort(-logits, axis=1, kind="stable")
    return order[order != labels[:, None]].reshape(len(labels), -1).astype(np.int32)


def get_probe_count(num_classes: int) -> int:
    """Returns the forward passes per image of `rank_by_distance`."""
    return 0 if num_classes - 1 <= MAX_TARGETS else 32 if num_classes <= 128 else 64


def rank_by_distance(
    model: AttackedModel,
    images: np.ndarray,
    labels: np.ndarray,
    logits: np.ndarray,
    indices: np.ndarray,
    threat: Threat,
    seed: int,
) -> np.ndarray:
    """Returns up to `MAX_TARGETS` wrong classes for each example: by logit, then by distance.

    The distance to a class is estimated as its clean margin, divided by the root mean square of
    that margin's change under random sign perturbations. So a class with a low logit and a steep
    slope ranks high. The estimate is linear, and on a network can miss a class with a high logit.

    Args:
        indices: The examples that this host attacks. The rows of other hosts are gathered.
    """
    by_logit, probe_count = rank_by_logit(logits, labels), get_probe_count(model.num_classes)
    if not probe_count:
        return by_logit
    targets = np.zeros((len(images), MAX_TARGETS), np.int32)
    group_size = max(16 * model.batch_size // probe_count, 1)
    for first in range(0, len(indices), group_size):
        group = indices[first : first + group_size]
        probes = [_sample_probes(images[i], probe_count, threat, (seed, i)) for i in group]
        probe_logits = model.logits(np.concatenate(probes)).reshape(len(group), probe_count, -1)
        for index, perturbed in zip(group, probe_logits, strict=True):
            classes = by_logit[index]
            distances = _estimate_distances(logits[index], perturbed, labels[index])[classes]
            targets[index] = _merge_rankings(classes[np.argsort(distances, kind="stable")], classes)
    return hosts.gather(targets).max(axis=0)


def _sample_probes(
    image: np.ndarray, count: int, threat: Threat, seed: tuple[int, int]
) -> np.ndarray:
    bits = np.random.default_rng(seed).integers(0, 2, (count, *image.shape), np.int8)
    signs = 2 * bits.astype(np.float32) - 1
    return np.clip(image + np.float32(threat.eps / threat.length(signs[:1])[0]) * signs, 0, 1)


def _estimate_distances(clean: np.ndarray, perturbed: np.ndarray, label: int) -> np.ndarray:
    with np.errstate(invalid="ignore", divide="ignore"):
        margins = clean[label].astype(float) - clean
        changes = perturbed[:, [label]].astype(float) - perturbed - margins
        return margins / np.sqrt(np.square(changes).mean(axis=0))


def _merge_rankings(by_distance: np.ndarray, by_logit: np.ndarray) -> list[int]:
    merged = [*by_logit[:MAX_TARGETS_BY_LOGIT], *by_distance[:MAX_TARGETS]]
    return list(dict.fromkeys(merged))[:MAX_TARGETS]
