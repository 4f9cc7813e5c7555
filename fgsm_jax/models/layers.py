"""Layers with PyTorch's conventions. Each computes in the precision of its input."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from fgsm_jax.models import batch_norm, convolution, winograd
from fgsm_jax.models.batch_norm import Activation, widened

PREPARED = "prepared"
"""The collection of what an evaluation computes from the weights once, and not in every pass."""

_NORM_MOMENTUM = 0.9

fan_in_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def uniform_bias(fan_in: int) -> nn.initializers.Initializer:
    """PyTorch's default for a bias."""
    bound = 1 / math.sqrt(fan_in)
    return lambda key, shape, dtype=float, *_: jax.random.uniform(key, shape, dtype, -bound, bound)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softplus(inputs: jax.Array, alpha: float) -> jax.Array:
    """Eq. 7 of the paper, log(1 + exp(alpha x)) / alpha, in a form that cannot overflow."""
    x = widened(inputs)
    # log(1 + t) is off by under 1e-7 and much cheaper than log1p.
    return (jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-alpha * jnp.abs(x))) / alpha).astype(
        inputs.dtype
    )


@softplus.defjvp
def _softplus_jvp(
    alpha: float, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (inputs,), (tangent,) = primals, tangents
    slope = jax.nn.sigmoid(alpha * widened(inputs)).astype(inputs.dtype)
    return softplus(inputs, alpha), tangent * slope


def activation(name: str, softplus_alpha: float = 2.0) -> Activation:
    activations: dict[str, Activation] = {
        "relu": jax.nn.relu,
        "softplus": lambda inputs: softplus(inputs, softplus_alpha),
        "silu": jax.nn.silu,
        "elu": jax.nn.elu,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
    }
    return activations[name]


def max_pool(inputs: jax.Array, size: int) -> jax.Array:
    """Halves the sides. A window of 3 is padded by 1, as in ImageNet ResNets."""
    return nn.max_pool(inputs, (size, size), (2, 2), [((size - 1) // 2,) * 2] * 2)


def standardize(images: jax.Array) -> jax.Array:
    """Gives each image a mean of 0 and a variance of 1, with TensorFlow's floor for flat ones."""
    centred = widened(images) - widened(images).mean(axis=(1, 2, 3), keepdims=True)
    variance = jnp.square(centred).mean(axis=(1, 2, 3), keepdims=True)
    return (centred * jax.lax.rsqrt(jnp.maximum(variance, 1 / images[0].size))).astype(images.dtype)


class Conv(nn.Module):
    """A square convolution without bias, by default padded by half its size.

    `padding="same"` is TensorFlow's rule, which pads a strided kernel more at the end.
    """

    features: int
    size: int = 3
    stride: int = 1
    padding: int | str | None = None
    kernel_init: nn.initializers.Initializer = fan_in_uniform

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        shape = (self.size, self.size, inputs.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        padding = self.size // 2 if self.padding is None else self.padding
        if isinstance(padding, str):
            window, strides = (self.size,) * 2, (self.stride,) * 2
            edges = jax.lax.padtype_to_pads(inputs.shape[1:3], window, strides, padding.upper())
            inputs, padding = jnp.pad(inputs, [(0, 0), *edges, (0, 0)]), 0
        layer = inputs, kernel.astype(inputs.dtype), self.stride, padding
        is_kept = self.is_mutable_collection(PREPARED) and not self.is_initializing()
        if (is_kept or self.has_variable(PREPARED, "kernel")) and convolution.takes_winograd(
            *layer
        ):
            weights = self.variable(PREPARED, "kernel", winograd.transform, layer[1])
            return winograd.convolve(inputs, weights.value)
        return convolution.convolve(*layer)


class BatchNorm(nn.Module):
    """Batch normalisation that gives the same result on any number of devices, and then `act`."""

    @nn.compact
    def __call__(self, inputs: jax.Array, train: bool, act: Activation = lambda x: x) -> jax.Array:
        channels = inputs.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, channels, float)
        bias = self.param("bias", nn.initializers.zeros, channels, float)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        if not train:
            return act(
                batch_norm.normalize(inputs, running_mean.value, running_var.value, scale, bias)
            )
        output, mean, var = batch_norm.in_training(inputs, scale, bias, act)
        running_mean.value += (1 - _NORM_MOMENTUM) * (mean - running_mean.value)
        running_var.value += (1 - _NORM_MOMENTUM) * (var - running_var.value)
        return output
