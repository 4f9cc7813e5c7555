"""Flax variables as a PyTorch state dict, and back."""

import re
from collections.abc import Mapping

import jax
import numpy as np
from flax import traverse_util

from fgsm_jax.errors import InputError
from fgsm_jax.models.network import Network, Variables

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_MOST_NAMED = 6


def to_state_dict(variables: Variables) -> dict[str, np.ndarray]:
    return {
        _key(path): np.ascontiguousarray(
            np.transpose(np.asarray(leaf), _torch_axes(path, leaf.ndim))
        )
        for path, leaf in traverse_util.flatten_dict(variables).items()
    }


def keys(network: Network) -> set[str]:
    return set(map(_key, traverse_util.flatten_dict(network.shapes)))


def from_state_dict(
    network: Network, tensors: Mapping[str, np.ndarray], file_names: Mapping[str, str] | None = None
) -> Variables:
    """Refuses missing, extra and misshapen keys, by their `file_names` where those differ."""
    expected = traverse_util.flatten_dict(network.shapes)
    paths = {_key(path): path for path in expected}
    axes = {key: _torch_axes(path, expected[path].ndim) for key, path in paths.items()}
    shapes = {
        key: tuple(expected[path].shape[axis] for axis in axes[key]) for key, path in paths.items()
    }
    names = {key: key for key in tensors} | dict(file_names or {})
    faults = {
        "Missing": [key for key in paths if key not in tensors],
        "Unexpected": [names[key] for key in tensors if key not in paths],
        "Misshapen": [
            f"{names[key]} is {tensors[key].shape}, not {shape}"
            for key, shape in shapes.items()
            if key in tensors and tensors[key].shape != shape
        ],
    }
    if listed := [
        f"{fault}: {'; '.join(keys[:_MOST_NAMED])}{'; and more' * (len(keys) > _MOST_NAMED)}."
        for fault, keys in faults.items()
        if keys
    ]:
        raise InputError(f"The weights do not fit the network. {' '.join(listed)}")
    leaves = {
        path: tensors[key].transpose(np.argsort(axes[key])).astype(expected[path].dtype)
        for key, path in paths.items()
    }
    return jax.device_put({"batch_stats": {}, **traverse_util.unflatten_dict(leaves)})


def _key(path: tuple[str, ...]) -> str:
    _, *modules, leaf = path
    return ".".join(
        [*(re.sub(r"_(\d+)$", r".\1", name) for name in modules), _TORCH_NAMES.get(leaf, leaf)]
    )


def _torch_axes(path: tuple[str, ...], rank: int) -> tuple[int, ...]:
    """Kernels go from (..., in, out) to (out, in, ...)."""
    return (rank - 1, rank - 2, *range(rank - 2)) if path[-1] == "kernel" else tuple(range(rank))
