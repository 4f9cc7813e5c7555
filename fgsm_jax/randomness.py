"""Random keys that depend on a name and an example, and never on devices or batch order."""

import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp

Draw = Callable[[tuple[int, ...]], jax.Array]
"""Takes a shape, and returns that many numbers on [0, 1) for each example."""


def stream(key: jax.Array, name: str) -> jax.Array:
    """The independent key that belongs to a named use."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)


def fold_in(keys: jax.Array, data: int | jax.Array) -> jax.Array:
    """`jax.random.fold_in` for a batch of keys, with one number for all or one for each."""
    return jax.vmap(jax.random.fold_in)(keys, jnp.broadcast_to(data, keys.shape))


def example_keys(key: jax.Array, indices: jax.Array) -> jax.Array:
    return fold_in(jnp.broadcast_to(key, indices.shape), indices)


def drawing(keys: jax.Array, dtype: jax.typing.DTypeLike = float) -> Draw:
    return lambda shape: jax.vmap(lambda key: jax.random.uniform(key, shape, dtype))(keys)


def normal(uniform: jax.Array) -> jax.Array:
    """Standard normal numbers from uniform ones."""
    return jax.scipy.special.ndtri(jnp.maximum(uniform, 1e-7))
