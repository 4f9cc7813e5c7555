"""TRADES on WideResNet-34-10, with its authors' recipe and eps.

Published, at eps 0.031: 84.92% clean, 53.08% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    config = fgsm_jax.compose("wrn", "trades")
    config.eps = 0.031
    config.train.epochs = 76
    config.train.milestones = (74 / 76,)
    config.train.weight_decay = 2e-4
    return config
