"""A network as JSON, which is how workdirs and exports store all but its weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from fgsm_jax import files
from fgsm_jax.models import network
from fgsm_jax.models.architecture import Architecture
from fgsm_jax.models.network import Classifier, Network

_OPTIONAL_FIELDS = (
    "bottleneck",
    "stem_size",
    "stem_pool",
    "padding",
    "head",
    "shortcut_size",
    "standardize",
)


def describe(model: Network) -> dict[str, Any]:
    """The `architecture` of a plug-in model is None."""
    architecture = model.architecture
    return {
        "architecture": dataclasses.asdict(architecture) if architecture else None,
        "num_classes": model.num_classes,
        "image_shape": model.image_shape,
        "mean": model.mean,
        "std": model.std,
        "precision": model.precision,
    }


def digest(classifier: Classifier) -> str:
    """A hash of the weights and the description. Fields left at their defaults do not change it."""
    described = describe(classifier.network)
    for name in _OPTIONAL_FIELDS if described["architecture"] else ():
        if described["architecture"][name] == getattr(Architecture, name):
            del described["architecture"][name]
    return files.digest(classifier.digest(), described, None)


def rebuild(description: Mapping[str, Any], module: nn.Module | None = None) -> Network:
    if module is None:
        fields = description["architecture"]
        module = network.build(Architecture(**{**fields, "blocks": tuple(fields["blocks"])}))
    shape, mean, std = (tuple(description[name]) for name in ("image_shape", "mean", "std"))
    return Network(module, shape, mean, std, description["precision"])
