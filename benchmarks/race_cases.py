"""The models and radii on which `race` is compared with the official AutoAttack."""

import importlib.resources
import pathlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch

import fgsm_jax
from benchmarks import reference_models
from fgsm_jax import arrays
from fgsm_jax.bridge import official

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Case(NamedTuple):
    model: str
    eps: str
    count: int
    norm: str = "linf"
    levels: int | None = None
    """The model first rounds its input to this many steps, which hides its gradients."""


CASES = {
    "resnet2b-2": Case("cifar10_resnet2b", "2/255", 500),
    "resnet2b-4": Case("cifar10_resnet2b", "4/255", 500),
    "resnet2b-8": Case("cifar10_resnet2b", "8/255", 500),
    "resnet2b-l2": Case("cifar10_resnet2b", "0.5", 500, "l2"),
    "resnet2b-rounded": Case("cifar10_resnet2b", "4/255", 200, levels=255),
    "mnist-0.1": Case("mnist_pgd", "0.1", 200),
    "mnist-0.2": Case("mnist_pgd", "0.2", 200),
    "mnist-0.3": Case("mnist_pgd", "0.3", 200),
    "mnist-0.315": Case("mnist_pgd", "0.315", 200),
    "mnist-0.33": Case("mnist_pgd", "0.33", 200),
    "mnist-l2": Case("mnist_pgd", "2", 200, "l2"),
    "resnet18": Case("resnet18", "1/255", 256),
    "smoothing": Case("smoothing", "8/255", 300),
    "nuat": Case("nuat", "8/255", 300),
    "collapsed": Case("collapsed", "8/255", 300),
    "collapsed-0.5": Case("collapsed", "0.5/255", 300),
    "cifar100": Case("cifar100", "4/255", 500),
}

_SMALL = {"model.width": 16, "model.blocks": (1, 1, 1, 1), "eval.suites": (), "eval.size": 100}
_QUICK = _SMALL | {"train.epochs": 4, "monitor.size": 0}
_COLLAPSING = _SMALL | {
    "eps": "12/255",
    "data.train_size": 20_000,
    "train.batch_size": 32,
    "train.learning_rate": 0.05,
    "train.epochs": 13,
}
_RECIPES = {
    "smoothing": (("str2", "fast", "muon", "label_smoothing"), _QUICK),
    "nuat": (("str2", "smooth", "nuat", "muon"), _QUICK),
    "collapsed": (("fgsm",), _COLLAPSING),
    "cifar100": (("str2", "fast", "muon"), _QUICK | {"train.epochs": 15, "eps": "4/255"}),
}


class Problem(NamedTuple):
    jax_model: Any
    torch_model: torch.nn.Module
    images: np.ndarray
    labels: np.ndarray


class _Function(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function
        # A module is attacked on the device of its tensors, and a plain function shows none.
        self.register_buffer("here", torch.zeros(1, device=DEVICE))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.function(images.contiguous(memory_format=torch.channels_last))


def load(case: Case, data_dir: pathlib.Path, references: pathlib.Path) -> Problem:
    """Both forms of the model, and the first test images. A model of ours is trained if need be."""
    if case.model in reference_models.NAMES:
        found = reference_models.load(case.model, references, data_dir)
        ours, theirs, test = (
            found.jax_model,
            found.torch_model(DEVICE),
            (found.images, found.labels),
        )
    else:
        ours, test = _classifier(case.model, data_dir)
        theirs = (
            official.twin(ours).requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)
        )
    if case.levels:
        ours, theirs = _rounded(ours, jnp, case.levels), _rounded(theirs, torch, case.levels)
    images, labels = (each[: case.count] for each in test)
    return Problem(ours, _Function(theirs).eval(), arrays.unit_floats(images), labels)


def _rounded(model: Any, library: Any, levels: int) -> Any:
    return lambda images: model(library.round(images * levels) / levels)


def _classifier(name: str, data_dir: pathlib.Path) -> tuple[fgsm_jax.Classifier, Any]:
    presets, fields = _RECIPES.get(name, ((), {}))
    data = {"data.name": data_dir / "cifar100-subset.npz"} if name == "cifar100" else {}
    config = fgsm_jax.override(fgsm_jax.compose(*presets), {"data.dir": data_dir} | data | fields)
    test = fgsm_jax.load_data(config).test
    if name == "resnet18":
        path = importlib.resources.files("pyautoattack") / "examples/model_test.pt"
        return fgsm_jax.import_checkpoint(path, images=test.images[:128]), test
    workdir = pathlib.Path("runs/race", name)
    if not (workdir / "results.json").exists():
        fgsm_jax.train(config, workdir)
    return fgsm_jax.load(workdir), test
