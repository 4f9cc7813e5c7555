"""Runs the authors' `autoattack` package on a JAX model."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from fgsm_jax import arrays, console, devices, threat
from fgsm_jax.bridge import exports, torch_model, weights
from fgsm_jax.errors import InputError, import_extra
from fgsm_jax.evaluation import torch_state
from fgsm_jax.models.network import Classifier

SOURCE = "the autoattack package, standard version"
_INSTALL = "pip install git+https://github.com/fra31/auto-attack"
_STANDARD = ("apgd-ce", "apgd-t", "fab-t", "square")
_MOST_TARGETS, _FEWEST_CLASSES = 9, 4


def twin(classifier: Classifier) -> torch.nn.Module:
    """A built-in model as the `torch.nn.Module` that its export loads as."""
    model = torch_model.build(exports.describe(classifier))
    tensors = weights.to_state_dict(classifier.variables)
    model.load_state_dict({key: torch.tensor(value) for key, value in tensors.items()})
    return model.eval()


def through_jax(logits_fn: threat.LogitsFn) -> Callable[[torch.Tensor], torch.Tensor]:
    """A JAX function of NHWC images as a differentiable PyTorch function of NCHW ones."""
    forward = jax.jit(
        lambda images: arrays.logits_in(logits_fn(images.transpose(0, 2, 3, 1)), len(images))
    )
    backward = jax.jit(lambda images, cotangent: jax.vjp(forward, images)[1](cotangent)[0])

    def call(function: Callable[..., jax.Array], *tensors: torch.Tensor) -> torch.Tensor:
        # The official attacks use every batch size; padding keeps JAX to a few.
        count = len(tensors[0])
        rows = np.arange(max(8, 1 << (count - 1).bit_length())) % count
        with devices.search_precision():
            result = function(*(tensor.detach().cpu().numpy()[rows] for tensor in tensors))
        return torch.tensor(np.asarray(result)[:count], device=tensors[0].device)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, images: torch.Tensor) -> torch.Tensor:
            context.save_for_backward(images)
            return call(forward, images)

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor) -> torch.Tensor:
            return call(backward, *context.saved_tensors, *cotangents)

    return Function.apply


def check_problem(image_shape: tuple[int, ...], num_classes: int, norm: str) -> None:
    """Refuses a problem on which one of the authors' attacks raises an exception."""
    if num_classes < _FEWEST_CLASSES:
        raise InputError(f"The official AutoAttack needs {_FEWEST_CLASSES} classes or more.")
    # Their L2 Square starts from tiles of a fifth of the height, which can overhang the image.
    height, width, _ = image_shape
    tile, offset = height // 5, height % 5 // 2
    overhangs = tile > 1 and min(height % tile, width % tile) < offset
    if norm == "l2" and (overhangs or not tile):
        raise InputError(
            f"The official L2 Square attack fails on {height}x{width} images. Use the suite "
            "autoattack, which supports every size."
        )


def attacks(seed: int) -> dict[str, Any]:
    """The four attacks in order, each a function of a model, images, labels and the threat."""
    package = import_extra("autoattack", _INSTALL)

    def run(name: str, logits_fn: threat.LogitsFn, *problem: Any) -> Any:
        if isinstance(logits_fn, torch.nn.Module):
            device = str(torch_state.example_tensor(logits_fn).device)
            return _attack(package, name, seed, _logits_of(logits_fn), device, *problem)
        if isinstance(logits_fn, Classifier) and logits_fn.network.architecture is not None:
            device = _own_device()
            try:
                model = twin(logits_fn).requires_grad_(False).to(device)
                return _attack(package, name, seed, model, device, *problem)
            except torch.OutOfMemoryError:
                # JAX may hold most of the GPU's memory already, and can then make the passes.
                console.say("PyTorch has too little GPU memory, so JAX runs the model for it.")
        return _attack(package, name, seed, through_jax(logits_fn), "cpu", *problem)

    return {name: functools.partial(run, name) for name in _STANDARD}


def _logits_of(module: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    like = torch_state.example_tensor(module)
    return lambda images: arrays.find_logits(module(images.to(like)), len(images), 2).float()


def _own_device() -> str:
    """This process's GPU. Under Slurm each task sees all of its node's, and JAX takes one."""
    if not torch.cuda.is_available():
        return "cpu"
    device = jax.local_devices()[0]
    return f"cuda:{device.local_hardware_id if device.platform == 'gpu' else 0}"


def _attack(
    package: Any,
    name: str,
    seed: int,
    model: Callable[[torch.Tensor], torch.Tensor],
    device: str,
    images: np.ndarray,
    labels: np.ndarray,
    ball: threat.Threat,
) -> tuple[np.ndarray, np.ndarray]:
    x = torch.tensor(images).permute(0, 3, 1, 2).contiguous().to(device)
    y = torch.tensor(labels, dtype=torch.long, device=device)
    classes = model(x[:1]).shape[1]
    adversary = package.AutoAttack(
        model,
        norm=ball.norm.capitalize(),
        eps=ball.eps,
        seed=seed,
        verbose=False,
        version="standard",
        device=device,
    )
    adversary.attacks_to_run = [name]
    targets = min(_MOST_TARGETS, classes - 1)
    adversary.apgd_targeted.n_target_classes = adversary.fab.n_target_classes = targets
    points = adversary.run_standard_evaluation(x, y, bs=len(x)).detach()
    with torch_state.use_full_precision():
        fooled = (points != x).flatten(1).any(1) & (model(points).argmax(1) != y)
    return points.permute(0, 2, 3, 1).cpu().numpy(), fooled.cpu().numpy()
