"""Two public robust models, with the official AutoAttack's verdicts on them.

cifar10_resnet2b is from alpha-beta-CROWN, and mnist_pgd from locuslab/fast_adversarial. A
folder holds each as NAME.npz, of PyTorch-layout arrays, and NAME.json.
"""

import json
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from fgsm_jax import threat
from fgsm_jax.data import cifar, sources

NAMES = ("cifar10_resnet2b", "mnist_pgd")
_MEAN, _STD = np.float32(cifar.RELEASES["cifar10"].normalization)[:, :, None, None]


class Reference(NamedTuple):
    weights: dict[str, np.ndarray]
    images: np.ndarray
    """The whole test set that is at hand, of which `verdicts` covers `rows`."""
    labels: np.ndarray
    rows: slice
    eps: float
    verdicts: dict[str, np.ndarray]
    """By attack: `[seeds, images]`, true where the model is still right."""

    def jax_model(self, images: jax.Array) -> jax.Array:
        def conv(x: jax.Array, name: str, stride: int, padding: int) -> jax.Array:
            kernel = self.weights[f"{name}.weight"].transpose(2, 3, 1, 0)
            layout, pads = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
            x = jax.lax.conv_general_dilated(
                x, kernel, (stride,) * 2, pads, dimension_numbers=layout
            )
            return x + self.weights[f"{name}.bias"]

        def flatten(x: jax.Array) -> jax.Array:
            return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

        if "conv1.weight" in self.weights:
            images = (images - _MEAN.ravel()) / _STD.ravel()
        return _forward(images, self.weights, conv, jax.nn.relu, flatten)

    def torch_model(self, device: str = "cpu") -> Any:
        import torch

        weights = {name: torch.tensor(value, device=device) for name, value in self.weights.items()}
        mean, std = (torch.tensor(values, device=device) for values in (_MEAN, _STD))

        def conv(x: Any, name: str, stride: int, padding: int) -> Any:
            return torch.conv2d(
                x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, padding
            )

        def model(images: Any) -> Any:
            x = (images - mean) / std if "conv1.weight" in weights else images
            return _forward(x, weights, conv, torch.relu, lambda x: x.flatten(1))

        return model


def load(name: str, folder: pathlib.Path, cifar_dir: pathlib.Path) -> Reference:
    record = json.loads((folder / f"{name}.json").read_text())
    if name == "mnist_pgd":
        with np.load(folder / "mnist_test_1000.npz") as test:
            images, labels = test["images"].reshape(-1, 28, 28, 1), test["labels"]
    else:
        images, labels = sources.load("cifar10", str(cifar_dir)).test
    verdicts = {
        attack: np.array([list(seed) for seed in seeds]) == "1"
        for attack, seeds in record["robust"].items()
    }
    verdicts["autoattack"] = np.logical_and.reduce(list(verdicts.values()))
    rows = slice(record["first"], record["first"] + record["count"])
    return Reference(
        dict(np.load(folder / f"{name}.npz")),
        images,
        labels,
        rows,
        threat.parse_radius(record["eps"]),
        verdicts,
    )


def _forward(x: Any, weights: Any, conv: Callable, relu: Callable, flatten: Callable) -> Any:
    def dense(x: Any, name: str) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def branch(x: Any, block: str, stride: int) -> Any:
        return conv(relu(conv(x, f"{block}.conv1", stride, 1)), f"{block}.conv2", 1, 1)

    if "conv1.weight" not in weights:
        return dense(
            relu(dense(flatten(relu(conv(relu(conv(x, "0", 2, 1)), "2", 2, 1))), "5")), "7"
        )
    x = relu(conv(x, "conv1", 2, 1))
    x = relu(branch(x, "layer1.0", 2) + conv(x, "layer1.0.shortcut.0", 2, 0))
    x = relu(branch(x, "layer1.1", 1) + x)
    return dense(relu(dense(flatten(x), "linear1")), "linear2")
