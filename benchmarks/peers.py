"""The official AutoAttack's code, from its PyPI repack, behind the authors' interface."""

import logging
import sys
import types
from typing import Any

import pyautoattack


class AutoAttack(pyautoattack.AutoAttack):
    def __init__(self, model: Any, verbose: bool = False, **options: Any) -> None:
        logging.getLogger("auto-attack").setLevel(logging.ERROR)
        super().__init__(model, **options)

    def run_standard_evaluation(self, x: Any, y: Any, bs: int = 250) -> Any:
        return super().run_standard_evaluation(x, y, batch_size=bs)[0]


def install_as_autoattack() -> None:
    """Lets `fgsm_jax.official_autoattack` run without the authors' git package."""
    module = sys.modules["autoattack"] = types.ModuleType("autoattack")
    module.AutoAttack = AutoAttack
