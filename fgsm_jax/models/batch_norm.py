"""Batch normalisation and the activation after it, in as few passes over memory as XLA can make."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import devices
from fgsm_jax.devices import BATCH_AXIS
from fgsm_jax.errors import InputError
from fgsm_jax.models import convolution

Activation = Callable[[jax.Array], jax.Array]

EPSILON = 1e-5

group_size = jax.make_user_context(None)
"""Within `with group_size(n)`, each n consecutive examples of a batch have their own statistics."""


def widened(values: jax.Array) -> jax.Array:
    """`values` in at least float32."""
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def check_groups(size: int, batch_size: int, device_count: int) -> None:
    here = batch_size // device_count
    if batch_size % size or (here % size and size % here):
        raise InputError(
            f"train.norm_group={size} must divide the batch of {batch_size}. It must also divide, "
            f"or be a multiple of, the {here} examples on each device."
        )


def in_training(
    inputs: jax.Array, scale: jax.Array, bias: jax.Array, act: Activation
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The activated output, and the mean and unbiased variance of this device's groups."""
    here, count = len(inputs), jax.lax.axis_size(BATCH_AXIS)
    size = group_size.value or here * count
    check_groups(size, here * count, count)
    form = _fused if _is_for_accelerator() else _plain
    if size < here:
        groups = inputs.reshape(-1, size, *inputs.shape[1:])
        output, means, variances = jax.vmap(lambda x: form(x, scale, bias, act, 1))(groups)
        output, mean, var = output.reshape(inputs.shape), means.mean(0), variances.mean(0)
    else:
        output, mean, var = form(inputs, scale, bias, act, size // here)
    values = size * math.prod(inputs.shape[1:-1])
    return output, mean, var * (values / max(values - 1, 1))


@jax.jit
def normalize(
    inputs: jax.Array, mean: jax.Array, var: jax.Array, scale: jax.Array, bias: jax.Array
) -> jax.Array:
    return _affine(inputs, *_coefficients(mean, var, scale, bias))


def _coefficients(
    mean: jax.Array, var: jax.Array, scale: jax.Array, bias: jax.Array
) -> tuple[jax.Array, jax.Array]:
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    return gain, bias - mean * gain


def _affine(inputs: jax.Array, gain: jax.Array, offset: jax.Array) -> jax.Array:
    return (widened(inputs) * gain + offset).astype(inputs.dtype)


def _is_for_accelerator() -> bool:
    return not (devices.on_cpu() or convolution.direct.value)


def _means(first: jax.Array, second: jax.Array) -> jax.Array:
    """Of each channel of two arrays, stacked."""
    if _is_for_accelerator():  # There, one reduction is one launch.
        return jnp.stack([first, second]).mean(range(1, first.ndim))
    return jnp.stack([each.mean(range(each.ndim - 1)) for each in (first, second)])


def _shared(means: jax.Array, sharers: int) -> jax.Array:
    """Averages over the `sharers` neighbouring devices that hold one group."""
    groups = np.arange(jax.lax.axis_size(BATCH_AXIS)).reshape(-1, sharers).tolist()
    if len(groups) == 1:
        return jax.lax.pmean(means, BATCH_AXIS)
    if sharers == 1:
        return means
    return jax.lax.all_gather(means, BATCH_AXIS, axis_index_groups=groups).mean(0)


def _plain(
    inputs: jax.Array, scale: jax.Array, bias: jax.Array, act: Activation, sharers: int
) -> Any:
    mean, var = _moments(inputs, sharers)
    return act(normalize(inputs, mean, var, scale, bias)), mean, var


# Jitted so that each shape is traced and differentiated once, not once a layer.
@functools.partial(jax.jit, static_argnums=1)
def _moments(inputs: jax.Array, sharers: int) -> tuple[jax.Array, jax.Array]:
    x = widened(inputs)
    mean, square = _shared(_means(x, x * x), sharers)
    return mean, jnp.maximum(square - mean * mean, 0)


_fused = jax.custom_jvp(_plain, nondiff_argnums=(3, 4))


@_fused.defjvp
def _fused_jvp(act: Activation, sharers: int, primals: Any, tangents: Any) -> Any:
    """The textbook backward pass: one read for two sums, and one for the gradient."""
    inputs, scale, bias = primals
    output, mean, var = _fused(*primals, act, sharers)
    inverse = jax.lax.rsqrt(var + EPSILON)
    gain, offset = _coefficients(mean, var, scale, bias)

    def slope(cotangent: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        pull = jax.vjp(act, _affine(inputs, gain, offset))[1]
        return widened(pull(cotangent)[0]), (widened(inputs) - mean) * inverse

    def backward(cotangent: jax.Array) -> Any:
        # The barriers make each use compute the activation's slope again, or XLA would store it.
        change, unit = slope(cotangent, jax.lax.optimization_barrier(offset))
        own = _means(change, change * unit)
        shift, stretch = _shared(own, sharers)
        change, unit = slope(cotangent, jax.lax.optimization_barrier((offset, gain))[0])
        gradient = gain * (change - shift - unit * stretch)
        d_bias, d_scale = own * math.prod(inputs.shape[:-1])
        return gradient.astype(inputs.dtype), d_scale, d_bias

    # The backward pass transposes this again, and so runs `backward` as it is written.
    (d_output,) = jax.linear_transpose(backward, output)(tuple(tangents))
    return (output, mean, var), (
        d_output,
        *jax.jvp(lambda x: _moments(x, sharers), (inputs,), tangents[:1])[1],
    )
