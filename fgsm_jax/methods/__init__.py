"""Training methods, as parts: functions of a `Step`.

A module here lists its parts in tables named as those below. To add one, add it to `_MODULES`.
"""

import importlib
from typing import Any

from fgsm_jax.methods.base import Method
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Stateful

_MODULES = (
    *("starts", "attacks", "losses"),
    *("nuat", "pgi", "liet", "elle", "aaer", "trades", "awp"),
    *("crop_flip", "cutout", "cutmix", "idbh"),
)


def _gathered(table: str) -> dict[str, Any]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in _MODULES)
    return {name: part for module in modules for name, part in getattr(module, table, {}).items()}


AUGMENTATIONS = _gathered("AUGMENTATIONS")
STARTS = _gathered("STARTS")
ATTACKS = _gathered("ATTACKS")
WEIGHT_PERTURBATIONS = _gathered("WEIGHT_PERTURBATIONS")
LOSSES = _gathered("LOSSES")
PRESETS = _gathered("PRESETS")

__all__ = ["Method", "Stateful", "Step"]
