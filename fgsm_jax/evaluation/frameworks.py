"""Takes a model of either framework, and images as its users hold them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from fgsm_jax import arrays
from fgsm_jax.data import class_mapping
from fgsm_jax.errors import InputError
from fgsm_jax.evaluation import batches
from fgsm_jax.evaluation.jax_model import JaxModel
from fgsm_jax.evaluation.model import AttackedModel
from fgsm_jax.models.network import Classifier

_MOST_CHANNELS = 4


def is_pytorch(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def is_module(model: Any) -> bool:
    return is_pytorch(model) or isinstance(model, nnx.Module)


@contextlib.contextmanager
def open_model(
    model: Any, *args: Any, seed: int = 0, is_random: bool = False, **options: Any
) -> Iterator[AttackedModel]:
    """Prepares a model for attacks, and leaves it as it was. The arguments are `JaxModel`'s."""
    if not callable(model):
        raise InputError(f"The model must be a function from images to logits, not {model!r}.")
    options |= {"seed": seed, "is_random": is_random}
    if not is_pytorch(model):
        yield JaxModel(model, *args, **options)
        return
    from fgsm_jax.evaluation import torch_module, torch_state

    # A first array on the GPU would make JAX preallocate the memory that the module needs.
    with (
        jax.default_device(jax.local_devices(backend="cpu")[0]),
        torch_state.isolate_module(model, int(seed), is_random),
    ):
        yield torch_module.TorchModule(model, *args, **options)


def examples(model: Any, images: Any, labels: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    """Checked NHWC floats and classes, and whether the images came as NCHW.

    A PyTorch model takes either layout, and so does any model from a loader (`labels=None`).
    If the shape does not tell which it is, a tensor is NCHW.
    """
    is_tensor, takes_nchw = hasattr(images, "permute"), is_pytorch(model) or labels is None
    if labels is None:
        class_names = batches.get_class_names(images)
        images, labels = batches.collect_examples(images)
        if class_names and isinstance(model, Classifier) and (names := model.origin.class_names):
            labels = class_mapping.map_classes_to_logits(class_names, names, len(names))[labels]
    pixels = arrays.checked_images(batches.concatenate_items(images, 3, "images"))
    if pixels.ndim != 4:
        raise InputError(f"images of the shape {pixels.shape} need an axis for their channels.")
    first, last = (pixels.shape[axis] <= _MOST_CHANNELS for axis in (1, 3))
    is_nchw = takes_nchw and (first if first != last else is_tensor)
    pixels = np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)) if is_nchw else pixels
    if isinstance(labels, list | tuple) and len(labels) != len(pixels):
        labels = batches.concatenate_items(labels, 0, "labels")
    return (
        arrays.unit_floats(pixels),
        arrays.checked_labels(arrays.on_host(labels), len(pixels)),
        is_nchw,
    )
