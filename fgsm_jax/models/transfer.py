"""Fits a trained network to another data set, for fine-tuning."""

import dataclasses

import jax
import numpy as np

from fgsm_jax import console, randomness
from fgsm_jax.errors import InputError
from fgsm_jax.models import layers, network
from fgsm_jax.models.network import Classifier


def adapted(given: Classifier, shape: tuple[int, ...], num_classes: int, seed: int) -> Classifier:
    """The same weights for images of another size, with a new head if the old does not fit.

    A colour network takes grey images through the sum of its first kernel over the colours.
    """
    old, spec = given.network, given.network.architecture
    if (old.image_shape, old.num_classes) == (shape, num_classes):
        return given
    takes_shape = shape[2] in (1, old.image_shape[2]) and spec and spec.name != "cvt"
    if spec is None or not (takes_shape or shape == old.image_shape):
        raise InputError(
            f"The model in model.init_from takes {old.image_shape} images of {old.num_classes} "
            f"classes, and cannot be adapted to {shape} images of {num_classes}."
        )
    module = network.build(dataclasses.replace(spec, num_classes=num_classes))
    new, params = (
        dataclasses.replace(old, module=module, image_shape=shape),
        {**given.variables["params"]},
    )
    if shape[2] != old.image_shape[2]:
        mean, std = float(np.mean(old.mean)), float(np.mean(old.std))
        kernel = (
            np.asarray(params["conv1"]["kernel"]) * (std / np.array(old.std, np.float32))[:, None]
        )
        params["conv1"] = {"kernel": kernel.sum(axis=2, keepdims=True)}
        new = dataclasses.replace(new, mean=(mean,), std=(std,))
    head = new.shapes["params"]["linear"]["kernel"].shape
    if num_classes != old.num_classes or (spec.head == "flat" and shape[:2] != old.image_shape[:2]):
        console.say(f"The network gets a new head, for {num_classes} classes.")
        kernel = layers.fan_in_uniform(
            randomness.stream(jax.random.key(seed), "head"), head, np.float32
        )
        params["linear"] = {"kernel": kernel, "bias": np.zeros(num_classes, np.float32)}
    return Classifier(new, {**given.variables, "params": params}, given.origin)
