"""Configs from files and from preset names."""

import os
import pathlib
import runpy
import sys
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from fgsm_jax import files
from fgsm_jax.config import presets
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.config.resolve import resolve
from fgsm_jax.errors import InputError, blaming


def load_config(source: str | os.PathLike[str]) -> ConfigDict:
    """Reads a Python file's `get_config()`, a run's config.json, or presets as `wrn+str2`."""
    if os.fspath(source).lower().endswith(".json"):
        return _read_stored(pathlib.Path(source))
    if not _is_file(source):
        return presets.compose(*os.fspath(source).split("+"))
    config = call_file(pathlib.Path(source), "get_config")
    if not isinstance(config, ConfigDict):
        raise InputError(
            f"get_config() in {source} must return fgsm_jax.compose(...), not {config!r}."
        )
    return config


def name_of(source: str) -> str:
    if pathlib.Path(source).name == "config.json":
        return pathlib.Path(source).absolute().parent.name
    return pathlib.Path(source).stem if _is_file(source) else source


def call_file(path: pathlib.Path, function: str) -> Any:
    """Calls a function of a Python file, beside which its plug-ins may lie."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in (".yaml", ".yml", ".toml", ".json", ".ipynb"):
        raise InputError(f"{path} must be a Python file that defines {function}().")
    if (folder := os.fspath(path.absolute().parent)) not in sys.path:
        sys.path.append(folder)
    with blaming(os.fspath(path)):
        names = runpy.run_path(os.fspath(path), run_name=path.stem)
        if not callable(names.get(function)):
            raise InputError(f"{path} must define {function}().")
        return names[function]()


def from_format_1(sections: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config of format 1, with what that release did in the fields that it lacked."""
    data, method = sections["data"] | {"interleave": False}, sections["method"]
    if method["start"] == "mask":
        method = method | {"mask_fill": "black"}
    return {**sections, "data": data, "method": method}


def _read_stored(path: pathlib.Path) -> ConfigDict:
    stored = files.read_versioned(files.absolute(path))
    if "config" not in stored:
        raise InputError(f"{path} is not the config.json of a workdir.")
    is_first_format = stored["format_version"] == 1
    values = presets.to_flat(
        from_format_1(stored["config"]) if is_first_format else stored["config"]
    )
    if unnamed := stored.get("given_as_objects", stored.get("plugins") and ["a plug-in"]):
        raise InputError(
            f"{path} cannot repeat its run, since the name of {unnamed[0]} does not say all that "
            "it was. Use the script or config file that began the run."
        )
    paths = stored.get("data", {}).get("location", {})
    values |= {name: place for name, place in paths.items() if os.path.exists(place)}
    config = presets.override(presets.compose(), values)
    # A value that followed other fields then should follow them again if they are changed.
    for name, field in FIELDS.items():
        if field.derive and values.get(name) is not None:
            reopened = presets.override(config, {name: None})
            if presets.to_flat(resolve(reopened))[name] == presets.to_flat(config)[name]:
                config = reopened
    return config


def _is_file(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).lower().endswith((".py", ".json")) or os.sep in os.fspath(source)
