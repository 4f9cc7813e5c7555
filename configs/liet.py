"""LIET on ResNet-18, with its authors' recipe.

Published: 80.61% clean, 50.01% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    config = fgsm_jax.compose("resnet18", "liet", "one_cycle", "ema")
    config.data.validation_size = 1000
    config.monitor.size = 1000
    config.eval.checkpoint = "best"
    return config
