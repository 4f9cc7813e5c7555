"""PreActResNet-18, Mask. Table 1 of the paper.

Published: 82.4% clean, 48.5% PGD-50-10, 44.2% AutoAttack.
"""

import ml_collections

import fgsm_jax


def get_config() -> ml_collections.ConfigDict:
    return fgsm_jax.compose("mask")
