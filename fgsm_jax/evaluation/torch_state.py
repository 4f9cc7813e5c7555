"""Sets PyTorch's global state and a module's mode for an evaluation, and restores them."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fgsm_jax.errors import InputError

_MIN_TORCH = "2.9"


def example_tensor(module: torch.nn.Module) -> torch.Tensor:
    """An empty tensor of the module's own type, on its device."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((each for each in tensors if each.is_floating_point()), torch.empty(0)).new_empty(0)


@contextlib.contextmanager
def isolate_module(module: torch.nn.Module, seed: int, is_random: bool) -> Iterator[None]:
    """Runs `module` in eval mode, seeded and without autocast, and leaves it as it was.

    With `is_random` the module keeps its mode, since dropout may be its source of randomness.
    """
    if torch.torch_version.TorchVersion(torch.__version__) < _MIN_TORCH:
        raise InputError(
            f"Evaluating a module needs the precision settings of PyTorch {_MIN_TORCH} or later, "
            f"and this is {torch.__version__}."
        )
    _check_mode(module, is_random)
    device = example_tensor(module).device
    with (
        _restore_tensors(module),
        contextlib.nullcontext() if is_random else _use_eval_mode(module),
        _seed_generators(seed, device),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextlib.contextmanager
def use_full_precision() -> Iterator[None]:
    """Disables TF32 and bfloat16 products, whichever of PyTorch's two APIs enabled them."""
    backends: Any = torch.backends
    operations = [
        backends.cuda.matmul,
        *(backends.cudnn.conv, backends.cudnn.rnn),
        *(backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),
    ]
    with contextlib.ExitStack() as stack:
        for operation in operations:
            if (precision := operation.fp32_precision) not in ("ieee", "none"):
                stack.callback(setattr, operation, "fp32_precision", precision)
                operation.fp32_precision = "ieee"
        yield


def _check_mode(module: torch.nn.Module, is_random: bool) -> None:
    """Refuses layers that a defence may have left in training mode on purpose."""
    for name, layer in module.named_modules():
        # A scripted layer keeps only the name of its class.
        kind = getattr(layer, "original_name", type(layer).__name__)
        has_statistics = getattr(layer, "running_mean", None) is not None
        drops = "Dropout" in kind and getattr(layer, "p", None) != 0
        if getattr(layer, "training", False) and (has_statistics or (drops and not is_random)):
            raise InputError(
                f"The layer {name or 'the model'} is in training mode. Call model.eval() first."
            )


@contextlib.contextmanager
def _use_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules() if hasattr(layer, "training")}
    if any(modes.values()):
        # The graph of torch.export has a fixed mode.
        with contextlib.suppress(NotImplementedError):
            module.eval()
    try:
        yield
    finally:
        # `train` is recursive, and `modules` lists parents before their children.
        for layer, was_training in modes.items():
            if layer.training != was_training:
                layer.train(was_training)


@contextlib.contextmanager
def _restore_tensors(module: torch.nn.Module) -> Iterator[None]:
    """Undoes what forward passes write to parameters and buffers, as counters and observers do."""
    snapshots = [
        (layer, name, tensor, tensor.detach().to("cpu", copy=True))
        for layer in module.modules()
        for name, tensor in itertools.chain(
            layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)
        )
        if not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    ]
    try:
        yield
    finally:
        for layer, name, tensor, snapshot in snapshots:
            if getattr(layer, name) is not tensor:
                setattr(layer, name, tensor)
            if not torch.equal(tensor.detach().cpu(), snapshot):
                tensor.data = snapshot.to(tensor.device)


@contextlib.contextmanager
def _seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
