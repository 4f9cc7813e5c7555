"""Tables with a row for each training example, split across the devices in order."""

from typing import Any

import jax
import jax.numpy as jnp

from fgsm_jax import arrays
from fgsm_jax.devices import BATCH_AXIS


def table(row: Any, num_examples: int, batch_size: int) -> Any:
    """Repeats `row`, padded to whole batches so that any usable device count divides it."""
    count = -(-num_examples // batch_size) * batch_size
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), row)


def read(tables: Any, indices: jax.Array) -> Any:
    """The rows of this device's examples, from whichever devices hold them."""

    def rows(shard: jax.Array) -> jax.Array:
        local, is_mine = _locate(shard, indices)
        found = shard[jnp.where(is_mine, local, 0)]
        mine = jnp.where(arrays.per_image(is_mine, found), found, 0)
        return jax.lax.psum_scatter(mine, BATCH_AXIS, tiled=True).astype(shard.dtype)

    return jax.tree.map(rows, tables)


def write(tables: Any, indices: jax.Array, rows: Any) -> Any:
    def updated(shard: jax.Array, new: jax.Array) -> jax.Array:
        local, is_mine = _locate(shard, indices)
        everyones = jax.lax.all_gather(new, BATCH_AXIS, tiled=True)
        return shard.at[jnp.where(is_mine, local, len(shard))].set(everyones, mode="drop")

    return jax.tree.map(updated, tables, rows)


def _locate(shard: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    wanted = jax.lax.all_gather(indices, BATCH_AXIS, tiled=True)
    local = wanted - jax.lax.axis_index(BATCH_AXIS) * len(shard)
    return local, (local >= 0) & (local < len(shard))
