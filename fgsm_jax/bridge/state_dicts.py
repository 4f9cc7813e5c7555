"""Finds the sets of weights in a PyTorch or safetensors file, and runs none of its code."""

import collections
import io
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from etils import epath

from fgsm_jax.errors import InputError, describe, import_extra

Tensors = dict[str, np.ndarray]

_USUAL_CONTAINERS = ("state_dict", "model_state_dict", "model", "net")
_MOST_UNKNOWN_CLASSES = 50
_DEEPEST_NESTING = 4
_FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_MIN_SAFE_TORCH = "2.10"

INSTALL_TORCH = "pip install '.[torch]' in the fgsm_jax checkout, or '.[cuda13,torch]' for a GPU"


class _Ignored:
    """Stands for an object of any class that is not plain data, such as a Namespace or an array."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AnyDict:
    """Stands for a dictionary of any class, since the weights may be inside it."""

    def __new__(cls, *arguments: Any) -> Any:
        return collections.OrderedDict()


def read(file: epath.Path) -> dict[str, Tensors]:
    """Each dictionary of tensors in the file, by the keys that lead to it. The usual ones lead."""
    if file.suffix.lower() == ".safetensors":
        return {"": read_safetensors(file)}
    found = dict(_dictionaries(_unpickle(file), ()))
    return dict(sorted(found.items(), key=lambda item: item[0] not in _USUAL_CONTAINERS))


def read_safetensors(file: epath.Path) -> Tensors:
    """Returns the floating-point tensors as float32. Integer ones are counters, not weights."""
    try:
        entries = dict(safetensors.deserialize(file.read_bytes()))
    except safetensors.SafetensorError as error:
        raise InputError(f"{file} is damaged, or is not a safetensors file: {error}.") from error
    return {
        key: np.frombuffer(entry["data"], _FLOAT_TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        .astype(np.float32)
        for key, entry in sorted(entries.items())
        if entry["dtype"] in _FLOAT_TYPES
    }


def _unpickle(file: epath.Path) -> Any:
    """PyTorch's restricted loader, with an inert stand-in for each class that it does not allow."""
    torch = import_extra("torch", INSTALL_TORCH)
    if torch.torch_version.TorchVersion(torch.__version__) < _MIN_SAFE_TORCH:
        raise InputError(
            f"PyTorch {torch.__version__} can run code from a checkpoint even with weights_only, "
            f"so {file} is not opened. Upgrade to {_MIN_SAFE_TORCH} or later: {INSTALL_TORCH}"
        )
    content = file.read_bytes()
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception as error:  # Unpickling fails in many ways.
            unknown = re.search(r"GLOBAL (\S+) was not an allowed global", str(error))
            if not unknown or len(stand_ins) == _MOST_UNKNOWN_CLASSES:
                is_refused = isinstance(error, pickle.UnpicklingError)
                cause = (
                    re.findall(r"WeightsUnpickler error:\s*(.*)", str(error)) if is_refused else []
                )
                raise InputError(
                    f"{file} is damaged, or holds code, which is not unpickled "
                    f"({(cause or [describe(error)])[0][:200]}). Save the weights with "
                    "torch.save(model.state_dict(), ...)."
                ) from error
            is_dict = re.search(r"dict|cfgnode|munch|box", unknown[1].rpartition(".")[2].lower())
            stand_in = _AnyDict if is_dict else _Ignored
            name = unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}"
            stand_ins.append((type("StandIn", (stand_in,), {}), name))


def _dictionaries(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Tensors]]:
    import torch

    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or len(path) > _DEEPEST_NESTING:
        return
    tensors = {str(key): each for key, each in value.items() if torch.is_tensor(each)}
    if any(key.endswith("weight") for key in tensors):
        yield ".".join(path), {key: each.detach().float().numpy() for key, each in tensors.items()}
    for key, each in value.items():
        yield from _dictionaries(each, (*path, str(key)))
