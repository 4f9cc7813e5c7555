"""The networks, in Flax. Their layers are exported here for users' own models."""

from fgsm_jax.models.layers import BatchNorm, Conv

__all__ = ["BatchNorm", "Conv"]
