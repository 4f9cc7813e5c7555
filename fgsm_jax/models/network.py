"""A Flax module with its input normalisation, and the classifier that weights make of it."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, devices, files
from fgsm_jax.errors import InputError
from fgsm_jax.models import batch_norm, convolution, layers
from fgsm_jax.models.architecture import MOST_PARAMETERS, Architecture
from fgsm_jax.models.cvt import CVT
from fgsm_jax.models.origin import Origin
from fgsm_jax.models.resnet import ResNet

Variables = dict[str, Any]
"""Flax's collections: `params` and `batch_stats`."""

_HOW_TO_STATE = {
    "normalization": "State the normalization (--normalization) that the checkpoint was trained "
    "with, such as 'cifar10', 'none' or (mean, std).",
    "shortcut": "State shortcut (--shortcut): 'raw' if the PreActResNet's block calls "
    "self.shortcut(x), or 'activated' if it calls self.shortcut(out).",
}


def build(architecture: Architecture) -> nn.Module:
    if (count := architecture.least_parameters()) > MOST_PARAMETERS:
        raise InputError(
            f"This network has over {count:,} parameters, and the limit is {MOST_PARAMETERS:,}. "
            "Lower model.width or model.blocks."
        )
    return CVT(architecture) if architecture.name == "cvt" else ResNet(architecture)


@dataclasses.dataclass(frozen=True)
class Network:
    """Everything about a model but its weights. Its inputs are images in [0, 1].

    Attributes:
        module: A Linen module, or the adapter of an NNX one. It is called as
            `module(normalised_images, train)`. In training it can draw on the
            `dropout` stream, or on one key per example: `get_variable("example", "keys")`.
        image_shape: `(height, width, channels)`.
        mean: Subtracted from each channel.
        std: Divides each channel.
        precision: What training passes compute in. A classifier always uses float32.
        norm_group: How many examples share batch statistics in training, if not the whole batch.
    """

    # A module that holds a list, as nn.Sequential does, has no hash.
    module: Any = dataclasses.field(hash=False)
    image_shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    precision: str = "float32"
    norm_group: int | None = None

    def init(self, key: jax.Array) -> Variables:
        variables = self.module.init(key, jnp.zeros((1, *self.image_shape)), train=False)
        return {name: variables.get(name, {}) for name in ("params", "batch_stats")}

    @functools.cached_property
    def shapes(self) -> Variables:
        """The variables as shapes and types."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @property
    def architecture(self) -> Architecture | None:
        """None for a plug-in model."""
        return self.module.architecture if type(self.module) in (ResNet, CVT) else None

    @functools.cached_property
    def num_classes(self) -> int:
        if self.architecture:
            return self.architecture.num_classes
        image = jax.ShapeDtypeStruct((1, *self.image_shape), jnp.float32)
        return jax.eval_shape(self.infer, self.shapes, image).shape[-1]

    def infer(self, variables: Variables, images: jax.Array) -> jax.Array:
        """Logits from the running statistics."""
        with convolution.inferring(True):
            output = self.module.apply(variables, self._normalized(images), train=False)
        return layers.widened(arrays.logits_in(output, len(images)))

    def train(
        self, variables: Variables, images: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, Any]:
        """Logits from the batch's statistics, and the running statistics moved toward them."""
        with batch_norm.group_size(self.norm_group):
            output, updated = self.module.apply(
                {**variables, "example": {"keys": keys}},
                self._normalized(images),
                train=True,
                mutable=["batch_stats"],
                rngs={"dropout": keys[0]},
            )
        logits = arrays.logits_in(output, len(images))
        return layers.widened(logits), updated.get("batch_stats", {})

    def first_layer_change(self, variables: Variables, delta: jax.Array) -> jax.Array:
        """How far `delta` moves the output of the first layer, which is affine."""
        if not hasattr(self.module, "first_layer"):
            raise InputError(
                f"{type(self.module).__name__} needs a first_layer method for WeightNorm."
            )
        scaled = self._normalized(delta, centred=True)
        moved, still = (
            layers.widened(self.module.apply(variables, x, method="first_layer"))  # type: ignore[arg-type]
            for x in (scaled, jnp.zeros_like(scaled[:1]))
        )
        return moved - still

    def _normalized(self, images: jax.Array, centred: bool = False) -> jax.Array:
        mean, std = (np.asarray(values, images.dtype) for values in (self.mean, self.std))
        normalized = (images if centred else images - mean) / std
        return normalized.astype(jnp.bfloat16) if self.precision == "bfloat16" else normalized


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["variables"], meta_fields=["network", "origin"]
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """A function from images `[batch, height, width, channels]` in [0, 1] to logits.

    It is a pytree, so under `jax.jit` its weights can be arguments rather than constants.
    """

    network: Network
    variables: Variables
    origin: Origin = dataclasses.field(default_factory=Origin)

    def __call__(self, images: Any) -> jax.Array:
        self.check_shape(tuple(images.shape))
        self.check_reading()
        if jax.default_matmul_precision.value is not None:
            return _logits(self.network, self.variables, images)
        # Left alone, a TPU would round the products to bfloat16.
        with devices.search_precision():
            return _logits(self.network, self.variables, images)

    def prepared(self) -> "Classifier":
        """The same function, with the work that depends on the weights alone done beforehand."""
        if not (self.network.architecture and devices.on_cpu()):
            return self
        return dataclasses.replace(
            self, variables=self.variables | _prepared(self.network, self.variables)
        )

    def check_reading(self) -> None:
        """Refuses to use an imported checkpoint while a choice with no usual answer is open."""
        if lacking := self.origin.reading and self.origin.reading.lacking:
            raise InputError(
                f"{' '.join(_HOW_TO_STATE[name] for name in lacking)} Or give images, so that "
                "the checkpoint's batch-norm statistics can tell: name data.name, or pass "
                "images= to import_checkpoint."
            )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        expected = (shape[0], *self.network.image_shape)
        if shape != expected:
            raise InputError(
                f"This model takes images of the shape {expected}, with channels last, not {shape}."
            )

    @property
    def precision(self) -> str:
        """What the model was trained in."""
        return self.network.precision

    @property
    def num_parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.variables["params"]))

    def digest(self) -> str:
        return files.digest(*jax.tree.leaves(self.variables))

    def __repr__(self) -> str:
        name = type(self.network.module).__name__
        return f"Classifier({name}, {self.num_parameters:,} parameters, {self.network.image_shape})"


@functools.partial(jax.jit, static_argnums=0)
def _logits(network: Network, variables: Variables, images: jax.Array) -> jax.Array:
    exact = dataclasses.replace(network, precision="float32")
    return exact.infer(variables, layers.widened(arrays.unit_pixels(images)))


@functools.partial(jax.jit, static_argnums=0)
def _prepared(network: Network, variables: Variables) -> Variables:
    image = jnp.zeros((1, *network.image_shape), jnp.float32)
    with convolution.inferring(True):
        return network.module.apply(variables, image, train=False, mutable=layers.PREPARED)[1]
