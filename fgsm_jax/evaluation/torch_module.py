"""A `torch.nn.Module` under attack, as it is and on whichever device it lives."""

import contextlib
import itertools
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh

from fgsm_jax import arrays, devices, files
from fgsm_jax.errors import RunError, blaming
from fgsm_jax.evaluation import losses, torch_state
from fgsm_jax.evaluation.model import AttackedModel


class TorchModule(AttackedModel):
    """The attacks' own arithmetic stays on the CPU, so that JAX takes none of the GPU's memory."""

    def __init__(
        self,
        module: torch.nn.Module,
        images: np.ndarray,
        labels: np.ndarray,
        mesh: Mesh | None = None,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        is_random: bool = False,
    ) -> None:
        self._like = torch_state.example_tensor(module)
        super().__init__(
            module,
            images,
            mesh or devices.mesh_of(jax.local_devices(backend="cpu")[:1]),
            on_cpu=self._like.device.type == "cpu",
            batch_size=batch_size,
            is_random=is_random,
        )
        self._fewest_classes = int(labels.max()) + 1
        self._with_slope = jax.jit(losses.with_slope, static_argnums=0)
        sample = self._inputs(images[[0, 0]])
        advice = f"It was given images in [0, 1] of the shape {tuple(sample.shape)}."
        with blaming("The model", advice), torch.no_grad():
            output = self._logits(sample)
        self.num_classes = output.shape[1]
        # A module can apply autocast in its own forward method.
        narrowest = min(self._like, output, key=torch.Tensor.element_size)
        self.precision = str(narrowest.dtype).removeprefix("torch.")
        self.passes += len(sample)

    def describe_devices(self) -> str:
        return f"PyTorch on {self._like.device}"

    def digest(self) -> str:
        tensors = itertools.chain(self.function.parameters(), self.function.buffers())
        return files.digest(*(arrays.on_host(tensor) for tensor in tensors))

    def _forward(self, points: jax.Array, exact: bool) -> jax.Array:
        with self._running(exact), torch.no_grad():
            return self.put(_floats(self._logits(self._inputs(points))))

    def _gradient(self, loss: losses.Loss, points: jax.Array, labels: Any, targets: Any) -> Any:
        with self._running(False), torch.inference_mode(False), torch.enable_grad():
            inputs = self._inputs(points).requires_grad_()
            output = self._logits(inputs)
            logits = self.put(_floats(output))
            values, slope = self._with_slope(loss, logits, labels, targets)
            gradient = torch.zeros_like(inputs)
            if output.requires_grad:
                cotangent = torch.tensor(np.asarray(slope)).to(output)
                (gradient,) = torch.autograd.grad(output, inputs, cotangent, materialize_grads=True)
        return self.put((logits, values, _floats(gradient.permute(0, 2, 3, 1))))

    def _inputs(self, points: Any) -> torch.Tensor:
        # Many models call `view`, which needs the usual memory layout.
        return torch.tensor(np.asarray(points)).to(self._like).permute(0, 3, 1, 2).contiguous()

    def _logits(self, inputs: torch.Tensor) -> torch.Tensor:
        # A model may normalise its input in place, which autograd forbids on a leaf.
        output = self.function(inputs.clone())
        output = arrays.find_logits(output, len(inputs), self._fewest_classes)
        return output.float().clamp(self.min_probability).log() if self.min_probability else output

    @contextlib.contextmanager
    def _running(self, exact: bool) -> Any:
        try:
            with torch_state.use_full_precision() if exact else contextlib.nullcontext():
                yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The device ran out of memory. Lower eval.batch_size (batch_size in Python)."
            ) from error


def _floats(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().cpu().numpy()
