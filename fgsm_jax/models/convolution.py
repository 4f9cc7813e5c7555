"""Convolution with PyTorch's padding: XLA's own on accelerators, and the fastest form on a CPU.

XLA's CPU convolution runs near the processor's peak only in the forward layout, and with 32 output
channels or more. Training needs weight gradients, so it uses matrix products and Winograd's method.
Attacks need none, so their narrow and strided layers keep XLA's convolution, arranged to suit it.
Every form differentiates to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from fgsm_jax import devices
from fgsm_jax.models import winograd

_FULL_VECTOR = 32
_FEW_CHANNELS = 8
_MOST_PIXELS_AT_ONCE = 8

direct = jax.make_user_context(False)
"""Within `with direct(True)`, a trace holds plain convolutions on any device."""

inferring = jax.make_user_context(False)
"""Within `with inferring(True)`, a CPU gets the forms that are fastest without weight gradients."""

_xla = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def convolve(images: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """Cross-correlates NHWC `images` with a square HWIO `kernel`."""
    if direct.value or not devices.on_cpu():
        layout, edges = ("NHWC", "HWIO", "NHWC"), [(padding, padding)] * 2
        if not direct.value:
            # This is cuDNN's layout. Left alone, XLA would copy the kernel into it for every pass.
            layout, kernel = ("NHWC", "OHWI", "NHWC"), _gradient_apart(kernel).transpose(3, 0, 1, 2)
        return _xla(images, kernel, (stride, stride), edges, dimension_numbers=layout)
    if takes_winograd(images, kernel, stride, padding):
        return winograd.convolve(images, winograd.transform(kernel))
    # Patches of a few channels, as the first layer's are, take longer to gather than to multiply.
    is_sliding = (inferring.value or kernel.shape[2] < _FEW_CHANNELS) and len(kernel) > stride
    return (_sliding if is_sliding else _patches)(images, kernel, stride, padding)


@jax.custom_jvp
def _gradient_apart(kernel: jax.Array) -> jax.Array:
    """Keeps the gradient's transpose out of the optimiser, which could not then work in place."""
    return kernel


_gradient_apart.defjvps(lambda x, *_: jax.lax.optimization_barrier(x.ravel()).reshape(x.shape))


def takes_winograd(images: jax.Array, kernel: jax.Array, stride: int, padding: int) -> bool:
    size, _, channels, _ = kernel.shape
    return (
        devices.on_cpu()
        and not direct.value
        and (size, stride, padding) == (3, 1, 1)
        and channels >= (_FULL_VECTOR if inferring.value else _FEW_CHANNELS)
        and min(images.shape[1:3]) > 2
        # The transforms amplify rounding, which bfloat16 cannot afford.
        and images.dtype.itemsize >= 4
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _packed(images: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """Makes up for few output channels with a wider kernel that computes adjacent pixels."""
    size, _, channels, features = kernel.shape
    wanted = _FULL_VECTOR * (2 if channels < _FEW_CHANNELS else 1)
    pixels = min(max(wanted // features, 1), _MOST_PIXELS_AT_ONCE)
    width = (images.shape[2] + 2 * padding - size) // stride + 1
    shifted = [
        jnp.pad(kernel, ((0, 0), (at * stride, (pixels - 1 - at) * stride), (0, 0), (0, 0)))
        for at in range(pixels)
    ]
    edges = [(padding, padding), (padding, padding + -width % pixels * stride)]
    packed = _xla(images, jnp.concatenate(shifted, axis=-1), (stride, stride * pixels), edges)
    return packed.reshape(*packed.shape[:2], -1, features)[:, :, :width]


_sliding = jax.custom_jvp(_packed, nondiff_argnums=(2, 3))


@functools.partial(_sliding.defjvp, symbolic_zeros=True)
def _sliding_jvp(stride: int, padding: int, primals: Any, tangents: Any) -> Any:
    (images, kernel), (d_images, d_kernel) = primals, tangents
    output = _sliding(images, kernel, stride, padding)
    size, _, channels, _ = kernel.shape
    is_same_size = stride == 1 and 2 * padding + 1 == size

    def input_gradient(cotangent: jax.Array) -> jax.Array:
        if is_same_size:
            return _packed(cotangent, kernel[::-1, ::-1].swapaxes(2, 3), 1, padding)
        return _by_phase(cotangent, kernel, stride, padding, images.shape)

    terms = []
    if not isinstance(d_kernel, jax.custom_derivatives.SymbolicZero):
        terms.append(_patches(images, d_kernel, stride, padding))
    if isinstance(d_images, jax.custom_derivatives.SymbolicZero):
        return output, terms[0]
    if channels < _FEW_CHANNELS:
        return output, sum(terms, _patches(d_images, kernel, stride, padding))
    # The backward pass transposes this again, and so runs `input_gradient` as it is written.
    return output, sum(terms, jax.linear_transpose(input_gradient, output)(d_images)[0])


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _by_phase(
    cotangent: jax.Array, kernel: jax.Array, stride: int, padding: int, shape: tuple[int, ...]
) -> jax.Array:
    """The input gradient of a strided convolution, without spacing the cotangent with zeros.

    Pixels at one position modulo the stride meet the same taps. Each such phase of the rows is a
    convolution, in which the phases of the columns are output channels.
    """
    batch, height, width, channels = shape
    down, across = -(-height // stride), -(-width // stride)
    size, features = kernel.shape[0], kernel.shape[3]

    def edges(taps: int, lead: int, have: int, want: int) -> tuple[int, int]:
        return taps - 1 - lead, want - have + lead

    before = -padding % stride
    kernel = jnp.pad(kernel, ((0, 0), (before, -(size + before) % stride), (0, 0), (0, 0)))
    kernel = kernel.reshape(size, -1, stride * channels, features).swapaxes(2, 3)
    columns = edges(kernel.shape[1], (padding + before) // stride, cotangent.shape[2], across)
    phases = []
    for phase in range(stride):
        lead, first = divmod(phase + padding, stride)
        taps = kernel[first::stride][::-1, ::-1]
        rows = edges(len(taps), lead, cotangent.shape[1], down)
        phases.append(_xla(cotangent, taps, (1, 1), [rows, columns]))
    pixels = jnp.stack(phases, axis=2).reshape(batch, down * stride, across * stride, channels)
    return pixels[:, :height, :width]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _patches(images: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    size = kernel.shape[0]
    padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    batch, height, width, channels = padded.shape
    taps = [
        jax.lax.slice(
            padded,
            (0, row, column, 0),
            (batch, height - size + row + 1, width - size + column + 1, channels),
            (1, stride, stride, 1),
        )
        for row in range(size)
        for column in range(size)
    ]
    patches = jnp.concatenate(taps, axis=-1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
    return product.reshape(*patches.shape[:3], -1)
